"""Says how the weights of two stretches of ops differ."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from poros_py.inspection.describing import printable, value_text
from poros_py.inspection.divergence import measures
from poros_py.inspection.divergence.operands import Use, uses
from poros_py.inspection.divergence.pairing import Pairing
from poros_py.inspection.divergence.steps import Run, Step

UNRELATED = "differs from"
"""The words for a weight that is no rearrangement of its partner."""
FOLDED = "a batch norm is folded in"
_MAX_BLOCKS = 8
_AKIN = {"norm scale": "scale", "norm shift": "bias"}


class Weight:
    """A constant operand as its op takes it, with a matrix turned to [out, in]."""

    def __init__(self, use: Use, run: Run) -> None:
        self.user, self.operand, self.role = use.user, use.operand, use.role
        self.names = use.operand.weight_names
        value: Tensor = run[use.operand]
        self.shape = list(value.shape)
        self._value = value.mT if use.is_input_first and value.ndim > 1 else value

    @cached_property
    def value(self) -> Tensor:
        return measures.as_real(self._value).squeeze()

    def __str__(self) -> str:
        buffer = self.operand.base.node.name.partition("b_model_")[2]  # If it is not persistent.
        return printable(" and ".join(self.names[:2]) or buffer or f"of shape {self.shape}")


def weights_of(steps: Sequence[Step], run: Run) -> list[Weight]:
    """The ops' weights, each once. A lone number without a name is an attribute instead."""
    found = {use.operand: use for step in reversed(steps) for use in reversed([*uses(step)])}
    return [
        Weight(use, run)
        for use in reversed(found.values())
        if measures.is_dense(value := run[use.operand])
        if value.numel() > 1 or use.operand.weight_names
    ]


class WeightComparer:
    def __init__(self, pairing: Pairing) -> None:
        self._pairing = pairing
        self._tolerance = max(1e-5, pairing.rounding)

    def differences(
        self, ours: Sequence[Step], theirs: Sequence[Step]
    ) -> Iterator[tuple[Weight | None, Weight | None, str]]:
        """Each difference, after the weight of either side that it is about."""
        all_a, all_b = weights_of(ours, self._pairing.a), weights_of(theirs, self._pairing.b)
        left_a, left_b = list(all_a), list(all_b)
        for is_partner in (self._is_same, _fits_in_role, _fits, _is_part):
            for a, b in itertools.product(list(left_a), list(left_b)):
                if a in left_a and b in left_b and is_partner(a, b):
                    left_a.remove(a)
                    left_b.remove(b)
                    if text := self._difference(a, b):
                        yield a, b, text
        # Masks and index tables have no names, and belong to how an op is spelled.
        for a in filter(_matters, left_a):
            if not any(
                self._holds(a.value, b.value) or self._holds(b.value, a.value) for b in all_b
            ):
                yield a, None, f"B has nothing in place of A's {a.role or 'weight'} {a}"
        for b in filter(_matters, left_b):
            if not any(
                self._holds(a.value, b.value) or self._holds(b.value, a.value) for a in all_a
            ):
                yield None, b, f"A has nothing in place of B's {b.role or 'weight'} {b}"

    def _equal(self, a: Tensor, b: Tensor) -> bool:
        if a.shape != b.shape or not a.numel():
            return a.shape == b.shape
        largest = float(a.nan_to_num(0, 0, 0).abs().max())
        floor = self._tolerance * largest if largest < measures.MASK_MAGNITUDE else 0
        return bool(torch.isclose(b, a, self._tolerance, floor, equal_nan=True).all())

    def _is_same(self, a: Weight, b: Weight) -> bool:
        return _fits_in_role(a, b) and self._equal(a.value, b.value)

    def _holds(self, whole: Tensor, part: Tensor) -> bool:
        return any(self._equal(block, part) for block in _blocks(whole, part))

    def _difference(self, a: Weight, b: Weight) -> str | None:
        x, y = a.value, b.value
        if self._equal(x, y) or self._holds(x, y) or self._holds(y, x):
            return None
        if x.numel() == y.numel() == 1:
            return f"the weight {a} is {value_text(x)} in A, and {b} is {value_text(y)} in B"
        if y.ndim > 1 and (self._holds(x, y.transpose(0, 1)) or self._holds(y, x.transpose(0, 1))):
            return f"the weight {b} of B is {a} of A transposed"
        if x.numel() != y.numel():
            return f"the weight {b} of B {UNRELATED} every part of {a} of A"
        if how := self._rearrangement(x, y):
            return f"the weight {b} of B is {a} of A {how}"
        if other := self._elsewhere(y):
            return f"the weight {b} of B holds {other} of A, where A uses {a}"
        return f"the weight {b} of B {UNRELATED} {a} of A{self._in_value(x, y)}"

    def _rearrangement(self, x: Tensor, y: Tensor) -> str | None:
        if not measures.same_elements(x, y, self._tolerance):
            return None
        if x.ndim == 2 and self._equal(x.T.reshape(y.shape), y):
            return "reshaped where it should be transposed"
        if x.shape != y.shape:
            return f"in another shape, {list(y.shape)} for {list(x.shape)}"
        if x.ndim > 2 and self._equal(x.mT, y):
            return "with its last two axes transposed"
        if x.ndim > 2 and self._equal(x.flip(-1, -2), y):
            return "with its kernel flipped"
        for axis, count in itertools.product(range(min(x.ndim, 2)), range(2, _MAX_BLOCKS + 1)):
            if x.shape[axis] % count == 0:
                ours, theirs = x.chunk(count, axis), y.chunk(count, axis)
                order = [i for b in theirs for i, a in enumerate(ours) if self._equal(a, b)]
                if sorted(order) == list(range(count)):
                    kind = ("output", "input")[axis]
                    return (
                        f"with its {count} blocks of {kind}s, such as gates, in the order {order}"
                    )
        return "with its elements in another order"

    def _elsewhere(self, value: Tensor) -> str | None:
        """The name of a weight of A that has this value."""
        for step in self._pairing.traces[0].steps if measures.is_telling(value) else ():
            held = step.value
            if step.weight_names and measures.is_dense(held) and held.numel() == value.numel():
                held = measures.as_real(held).squeeze()
                if self._equal(held, value) or (held.ndim == 2 and self._equal(held.T, value)):
                    return printable(step.weight_names[0])
        return None

    def _in_value(self, x: Tensor, y: Tensor) -> str:
        if x.shape != y.shape:
            return f": it has shape {list(y.shape)}, not {list(x.shape)}"
        if (y == y.flatten()[0]).all():
            return f": it is {value_text(y.flatten()[0])} throughout, as if it was never loaded"
        if self._equal(x.half().double(), y) or self._equal(y.half().double(), x):
            return ": one of them was rounded to float16"
        rows = x.reshape(len(x), -1), y.reshape(len(y), -1)
        factors = (rows[0] * rows[1]).sum(1, True) / rows[0].square().sum(1, True)
        if self._equal(x * factors.nanmedian(), y):
            return f" by a factor of {float(factors.nanmedian()):.6g}"
        if x.ndim > 1 and self._equal(rows[0] * factors.nan_to_num(), rows[1]):
            return f" by a factor for each output channel, as where {FOLDED}"
        wrong = int((~torch.isclose(y, x, self._tolerance, 0, equal_nan=True)).sum())
        return f" in {wrong} of {x.numel()} elements, by a relative {measures.error(y, x):.1e}"


def _matters(weight: Weight) -> bool:
    is_neutral = {"bias": 0, "norm shift": 0, "scale": 1, "norm scale": 1}.get(weight.role)
    return bool(weight.names) and (is_neutral is None or bool((weight.value != is_neutral).any()))


def _same_role(a: Weight, b: Weight) -> bool:
    return _AKIN.get(a.role, a.role) == _AKIN.get(b.role, b.role)


def _fits_in_role(a: Weight, b: Weight) -> bool:
    return _same_role(a, b) and a.value.numel() == b.value.numel()


def _fits(a: Weight, b: Weight) -> bool:
    return bool(a.names and b.names) and a.value.numel() == b.value.numel()


def _is_part(a: Weight, b: Weight) -> bool:
    """Whether one may be a part of the other, as a query's projection is of a fused one."""
    return bool(a.names and b.names) and _same_role(a, b)


def _blocks(whole: Tensor, part: Tensor) -> Sequence[Tensor]:
    if not part.ndim or whole.shape[1:] != part.shape[1:] or whole.ndim != part.ndim:
        return ()
    return whole.split(len(part)) if len(part) and len(whole) <= _MAX_BLOCKS * len(part) else ()
