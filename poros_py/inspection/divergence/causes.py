"""Compares two stretches of ops that should do the same, for what would make them differ."""

import difflib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from poros_py.graph.types import dtype_name, tensor_types
from poros_py.inspection.describing import printable, value_text
from poros_py.inspection.divergence.measures import is_dense, is_telling
from poros_py.inspection.divergence.operands import SELECTING, adds_a_bias, family
from poros_py.inspection.divergence.pairing import Pairing
from poros_py.inspection.divergence.steps import CASTS, Run, Step, ancestors
from poros_py.inspection.divergence.weights import FOLDED, UNRELATED, Weight, WeightComparer

MAX_EPSILON = 2e-3
OTHER_OPS = "A computes"
_MAX_LISTED, _MAX_CAUSES = 6, 3
_ARITHMETIC = ("add", "sub", "rsub", "mul", "pow", "clamp")
# fmt: off
_WITHOUT_EFFECT = frozenset({
    "allow_tf32", "benchmark", "copy", "cudnn_enable", "cudnn_enabled", "deterministic", "device",
    "layout", "memory_format", "momentum", "non_blocking", "padding_idx", "path", "pin_memory",
    "scale_grad_by_freq", "sparse",
})
# fmt: on
_RESIZING = ("output_size", "scale_factors", "scales", "scales_d", "scales_h", "scales_w")
_TENSOR = object()


class Finding(NamedTuple):
    a: Step
    b: Step
    cause: str


class Comparer:
    def __init__(self, pairing: Pairing) -> None:
        self._a, self._b = pairing.a, pairing.b
        self._weights = WeightComparer(pairing)

    def findings(self, ours: Sequence[Step], theirs: Sequence[Step]) -> list[Finding]:
        """What differs between the stretches, of which neither may be empty."""
        kinds = list(map(family, ours)), list(map(family, theirs))
        opcodes = difflib.SequenceMatcher(None, *kinds, False).get_opcodes()
        twins = [
            pair
            for tag, i, i_end, j, j_end in opcodes
            if tag == "equal"
            for pair in zip(ours[i:i_end], theirs[j:j_end], strict=True)
        ]
        odd = [
            [step for step in side if step not in paired and not adds_a_bias(step)]
            for side, paired in ((ours, dict(twins)), (theirs, {b for _, b in twins}))
        ]
        found = [
            Finding(a, b, text)
            for a, b in twins
            if not any(odd) or family(a) not in _ARITHMETIC
            for text in self._attributes(a, b)
        ]
        if any(odd) and sorted(kinds[0]) == sorted(kinds[1]):  # The same ops in another order.
            twins = list(zip(sorted(ours, key=family), sorted(theirs, key=family), strict=True))
            found = [Finding(a, b, text) for a, b in twins for text in self._attributes(a, b)]
            odd = [[], []] if found else odd
        in_a, in_b = {b: a for a, b in twins}, dict(twins)
        for x, y, text in self._weights.differences(ours, theirs):
            a = x.user if x else in_a.get(y.user if y else theirs[-1], ours[-1])
            b = y.user if y else in_b.get(a, theirs[-1])
            if x and y and (computed := self._of_constants(x, y, Finding(a, b, text))):
                found += computed
            else:
                found.append(Finding(a, b, text))
        if any(odd):
            a = found[0].a if found else main_op(odd[0], self._a) or ours[0]
            b = found[0].b if found else main_op(odd[1], self._b) or theirs[0]
            if epsilons := self.epsilons(ours, theirs):
                found += [] if any("eps" in each.cause for each in found) else [epsilons]
            elif not found:
                found.append(Finding(a, b, self._other_ops(ours, theirs)))
            else:
                found += [
                    Finding(a, b, f"only {name} has {self.spelled(steps, name == 'B')}")
                    for name, steps in zip("AB", odd, strict=True)
                    if any(each.name not in SELECTING for each in steps)
                ]
        return found

    def _of_constants(self, x: Weight, y: Weight, plain: Finding) -> list[Finding]:
        """What differs in the ops that compute two constants, such as masks or positions."""
        chains = [
            [x for x in ancestors([each.operand], lambda x: x.operands) if _computes(x)]
            for each in (x, y)
        ]
        if not any(chains) or UNRELATED not in plain.cause:
            return []
        a, b = (chain[-1] if chain else step for chain, step in zip(chains, plain[:2], strict=True))
        if all(chains) and family(a) == family(b) and (found := self.findings([a], [b])):
            return found
        ways = [
            f"computes it by {self.spelled(chain, is_b)}" if chain else f"holds it as {weight}"
            for chain, weight, is_b in zip(chains, (x, y), (False, True), strict=True)
        ]
        return [Finding(a, b, f"a constant differs: A {ways[0]}, and B {ways[1]}")]

    def epsilons(self, ours: Sequence[Step], theirs: Sequence[Step]) -> Finding | None:
        """Small numbers that differ, however the norms around them are spelled."""
        small = [
            {x: at for x, at in _numbers(side, run).items() if 0 < x <= MAX_EPSILON}
            for side, run in ((ours, self._a), (theirs, self._b))
        ]
        only_a, only_b = _unshared(*small), _unshared(*reversed(small))
        if not only_a or not only_b:
            return None
        text = f"eps is {value_text(only_a[0])} in A and {value_text(only_b[0])} in B"
        return Finding(small[0][only_a[0]], small[1][only_b[0]], text)

    def _attributes(self, a: Step, b: Step) -> Iterator[str]:
        ours, theirs = attributes(a, self._a), attributes(b, self._b)
        if a.name != b.name and family(a) in _ARITHMETIC:
            numbers = _numbers([a], self._a), _numbers([b], self._b)
            if _unshared(*numbers) or _unshared(*reversed(numbers)) or not all(numbers):
                yield f"A computes {self.spelled([a], False)} and B {self.spelled([b], True)}"
            return
        for name in ours:
            if name in _RESIZING and None in (ours[name], theirs.get(name)):
                continue  # One gives a size and the other a scale.
            if name in theirs and not _equal(ours[name], theirs[name]):
                label = "the number" if name in ("other", "self") else name
                sizes = [x for x in (ours[name], theirs[name]) if type(x) is float and x > 0]
                if a.name == "add" and len(sizes) == 2 and max(sizes) <= MAX_EPSILON:
                    label = "eps"
                x, y = value_text(ours[name]), value_text(theirs[name])
                yield f"{label} is {x} in A and {y} in B"
        if is_training(a) != is_training(b) and "training" not in ours.keys() & theirs.keys():
            yield f"training is {is_training(a)} in A and {is_training(b)} in B"

    def _other_ops(self, ours: Sequence[Step], theirs: Sequence[Step]) -> str:
        a, b = self.spelled(ours, False), self.spelled(theirs, True)
        return f"{OTHER_OPS} {a}, where B computes {b}"

    def spelled(self, steps: Sequence[Step], is_b: bool) -> str:
        """The ops, with the attributes that are not at their defaults."""
        texts = list(dict.fromkeys(_call_text(x, self._b if is_b else self._a) for x in steps))
        if len(texts) > _MAX_LISTED:
            texts[_MAX_LISTED:] = [f"and {len(texts) - _MAX_LISTED} more"]
        return ", ".join(texts)


def main_op(steps: Sequence[Step], run: Run) -> Step | None:
    """The first of the ops, passing over those that only make a mask."""
    telling = (x for x in steps if is_dense(value := run[x]) and is_telling(value))
    return next(itertools.chain(telling, steps), None)


def joined(found: Sequence[Finding]) -> str:
    """The causes as one text. Where a norm is folded in, its missing weights go without saying."""
    causes = [each.cause for each in found]
    if any(FOLDED in each for each in causes):
        causes = [each for each in causes if FOLDED in each or each.startswith("only")]
    if len(causes) > _MAX_CAUSES + 1:
        causes[_MAX_CAUSES:] = [f"and {len(causes) - _MAX_CAUSES} more differences"]
    return "; ".join(causes)


def attributes(step: Step, run: Run) -> dict[str, Any]:
    """The arguments that are not tensors, spelled one way. A lone unnamed constant counts."""

    def plain(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            items = list(map(plain, argument))
            return _TENSOR if any(each is _TENSOR for each in items) else items
        if type(argument) is not Step:
            return argument
        if argument.is_live or argument.weight_names or not is_dense(value := run[argument]):
            return _TENSOR
        return value.item() if value.numel() == 1 else _TENSOR

    given = {name: plain(argument) for name, argument in step.arguments.items()}
    if given.get("stride") == []:
        given["stride"] = given.get("kernel_size")
    if isinstance(padding := given.get("padding"), str):
        kernel = tensor_types(step.arguments["weight"].node)[0].shape[2:]
        spans = zip(kernel, itertools.cycle(given["dilation"]))
        halves = [(size - 1) * dilation / 2 * (padding == "same") for size, dilation in spans]
        given["padding"] = list(map(int, halves)) if all(x % 1 == 0 for x in halves) else padding
    if "count_include_pad" in given and _equal(given["padding"], 0):
        del given["count_include_pad"]
    rank = max(
        (len(each.shape) for x in step.operands[:1] for each in tensor_types(x.node)), default=0
    )
    if rank and isinstance(axes := given.get("dim"), int | list):
        rank += step.name == "stack"
        given["dim"] = axes % rank if isinstance(axes, int) else sorted(x % rank for x in axes)
    if family(step) == "mul" and isinstance(given.get("self"), int | float) and step.name == "mul":
        given["self"], given["other"] = given["other"], given["self"]
    tensors = ("weight", "bias", "running_mean", "running_var")
    return {
        name: value
        for name, value in given.items()
        if value is not _TENSOR and name not in _WITHOUT_EFFECT and name not in tensors
    }


def is_default(step: Step, name: str, value: Any) -> bool:
    return name in step.defaults and _equal(value, step.defaults[name])


def is_training(step: Step) -> bool:
    return bool(step.arguments.get("training") or step.arguments.get("train"))


def _call_text(step: Step, run: Run) -> str:
    if step.name in CASTS and step.dtype is not None:
        return f"a cast to {dtype_name(step.dtype)}"
    shown = [
        value_text(value) if name in ("other", "self") else f"{name}={value_text(value)}"
        for name, value in attributes(step, run).items()
        if not is_default(step, name, value)
    ]
    shown += [printable(name) for name in step.weight_names[:1]]
    return f"{step.name}({', '.join(shown)})" if shown else step.name


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, list) or isinstance(b, list):
        ours, theirs = (x if isinstance(x, list) else [x] for x in (a, b))
        if 1 in (len(ours), len(theirs)) and ours and theirs:  # One number serves every axis.
            return all(itertools.starmap(_equal, itertools.product(ours, theirs)))
        return len(ours) == len(theirs) and all(map(_equal, ours, theirs))
    if isinstance(a, int | float) and isinstance(b, int | float):
        return math.isclose(a, b, rel_tol=1e-6) or (math.isnan(a) and math.isnan(b))
    return bool(a == b)


def _numbers(steps: Sequence[Step], run: Run) -> dict[float, Step]:
    """The numbers that the ops compute with; a divisor as the factor that it amounts to."""
    return {
        1 / value if step.name == "div" and value else float(value): step
        for step in steps
        for name, value in attributes(step, run).items()
        if type(value) is float or (type(value) is int and name in ("other", "min", "max"))
    }


def _unshared(ours: dict[float, Step], theirs: dict[float, Step]) -> list[float]:
    return [x for x in ours if not any(_equal(x, y) for y in theirs)]


def _computes(step: Step) -> bool:
    return not step.is_view and step.name not in ("weight", "getitem", "expand", *CASTS)
