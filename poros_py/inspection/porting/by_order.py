"""Pairs two models' weights by the order of their use, their roles and their shapes.

A saved Paddle program calls its weights `conv2d_10.w_0` and the like, so names are of no help.
"""

import difflib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from poros_py.inspection.porting.slots import Slot

_MAX_FUSED = 4
_AKIN = {"norm scale": "scale", "norm shift": "bias"}


class Transfer(NamedTuple):
    """Several weights on one side are the parts of one on the other, as with a fused QKV."""

    sources: Sequence[Slot]
    targets: Sequence[Slot]


class _Layer(NamedTuple):
    kernel: Slot | None
    rest: list[Slot]
    """The weights between this kernel and the next."""


def pair_by_order(ours: Sequence[Slot], theirs: Sequence[Slot]) -> list[Transfer]:
    (first_a, *a), (first_b, *b) = _layers(ours), _layers(theirs)
    transfers = list(_pair_small(first_a.rest, first_b.rest))
    for sources, targets in _pair_layers(a, b):
        kernels = [[each.kernel for each in side if each.kernel] for side in (sources, targets)]
        transfers.append(Transfer(*kernels))
        rest = [[slot for each in side for slot in each.rest] for side in (sources, targets)]
        if len(sources) != len(targets):
            biases = [[x for each in side for x in each.rest[:1]] for side in (sources, targets)]
            if all(x.role == "bias" for x in (*biases[0], *biases[1])) and _add_up(*biases):
                transfers.append(Transfer(*biases))
                rest = [[x for each in side for x in each.rest[1:]] for side in (sources, targets)]
        transfers += _pair_small(*rest)
    taken = [{x.name for each in transfers for x in each[side]} for side in (0, 1)]
    left = [
        [x for x in side if x.name not in names]
        for side, names in zip((ours, theirs), taken, strict=True)
    ]
    return [*transfers, *_pair_unique(*left)]


def _layers(slots: Sequence[Slot]) -> list[_Layer]:
    layers = [_Layer(None, [])]
    for slot in slots:
        if slot.is_kernel:
            layers.append(_Layer(slot, []))
        else:
            layers[-1].rest.append(slot)
    return layers


def _pair_layers(
    ours: Sequence[_Layer], theirs: Sequence[_Layer]
) -> Iterator[tuple[Sequence[_Layer], Sequence[_Layer]]]:
    """The alignment that pairs the most kernels."""
    a, b = ([each.kernel.shape for each in side if each.kernel] for side in (ours, theirs))
    if a == b:
        yield from (([x], [y]) for x, y in zip(ours, theirs, strict=True))
        return
    fused = [step for n in range(2, _MAX_FUSED + 1) for step in ((1, n), (n, 1))]
    best: dict[tuple[int, int], tuple[int, int, int]] = {}
    for i in reversed(range(len(a))):
        for j in reversed(range(len(b))):
            steps = [
                (m, n) for m, n in ((1, 1), *fused) if _stack_up(a[i : i + m], b[j : j + n], m, n)
            ]
            options = [
                (best.get((i + m, j + n), (0,))[0] + (m + n) * bool(m and n), m, n)
                for m, n in (*steps, (1, 0), (0, 1))
            ]
            best[i, j] = max(options, key=lambda each: each[0])
    i = j = 0
    while (i, j) in best:
        _, m, n = best[i, j]
        if m and n:
            yield ours[i : i + m], theirs[j : j + n]
        i, j = i + m, j + n


def _stack_up(a: Sequence[tuple[int, ...]], b: Sequence[tuple[int, ...]], m: int, n: int) -> bool:
    if m == n:
        return a == b
    if a[0][1:] != b[0][1:] or (len(a), len(b)) != (m, n) or len(a[0]) < 2:
        return False
    same_inputs = all(each[1:] == a[0][1:] for each in (*a, *b))
    return same_inputs and sum(each[0] for each in a) == sum(each[0] for each in b)


def _add_up(ours: Sequence[Slot], theirs: Sequence[Slot]) -> bool:
    sizes = [sum(each.value.numel() for each in side) for side in (ours, theirs)]
    return sizes[0] == sizes[1] > 0


def _pair_small(ours: Sequence[Slot], theirs: Sequence[Slot]) -> Iterator[Transfer]:
    """Pairs the weights between two kernels by role and shape.

    A norm that is written out has a plain scale and bias. So may a convolution that has a norm
    folded in, so those stand for a norm's only if nothing is then left over.
    """
    loose = [Counter((_AKIN.get(x.role, x.role), x.shape) for x in side) for side in (ours, theirs)]
    akin = _AKIN if loose[0] == loose[1] else {}
    for role in dict.fromkeys(akin.get(each.role, each.role) for each in ours):
        a, b = ([x for x in side if akin.get(x.role, x.role) == role] for side in (ours, theirs))
        shapes = [each.shape for each in a], [each.shape for each in b]
        for i, j, count in difflib.SequenceMatcher(None, *shapes, False).get_matching_blocks():
            yield from (Transfer([a[i + n]], [b[j + n]]) for n in range(count))


def _pair_unique(ours: Sequence[Slot], theirs: Sequence[Slot]) -> Iterator[Transfer]:
    """Pairs weights that are out of order, and the only ones left of their role and shape."""
    for slot in ours:
        a, b = (
            [x for x in side if (x.role, x.shape) == (slot.role, slot.shape)]
            for side in (ours, theirs)
        )
        if len(a) == len(b) == 1:
            yield Transfer(a, b)
