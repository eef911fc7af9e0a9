"""Compares a model with itself in fp16 or bf16, by running its lowered graph in PyTorch.

Each op computes in float64 and rounds its result to the dtype that lowering gave it. That is what
an engine does that accumulates in float32 and fuses nothing.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from poros_py.errors import PorosError, first_line
from poros_py.graph.metadata import metadata
from poros_py.graph.types import dtype_name
from poros_py.inspection.divergence import measures
from poros_py.inspection.divergence.blame import Fault
from poros_py.inspection.divergence.models import (
    Compared,
    Side,
    divergence_of,
    finite,
    names,
    of_outputs,
)
from poros_py.inspection.divergence.records import ValueRow, Values
from poros_py.inspection.divergence.rounding import why_rounding_hurts
from poros_py.inspection.divergence.sites import place_of
from poros_py.inspection.divergence.steps import CASTS, Run, Step, narrowed, widened
from poros_py.verification.comparison import Tolerance

_SAME_VALUE = 5e-2
"""What the rounding of weights alone may do to one op."""
_GROWTHS_NOTED = 3


class _Rounding(Run):
    def compute(self, step: Step, replaced: dict[Step, Any]) -> Any:
        return widened(narrowed(super().compute(step, replaced), step.dtype))


class _NotRounding(Run):
    def compute(self, step: Step, replaced: dict[Step, Any]) -> Any:
        is_idle = step.name in CASTS and step.is_live and _is_float(step.operands[0])
        return (
            self[step.operands[0]]
            if is_idle and _is_float(step)
            else super().compute(step, replaced)
        )


class _Measured(NamedTuple):
    ours: list[Step]
    """The captured ops that the lowered one stands for."""
    theirs: Step
    value: Any
    """From the exact input."""
    error: float
    accumulated: float
    growth: float
    """What the op adds to the accumulated error."""


class PrecisionView:
    """The captured graph `a` against its lowered graph `b`."""

    def __init__(self, a: Side, b: Side, precision: str, tolerance: Tolerance) -> None:
        self._a, self._b = a, b
        self._precision, self._tolerance = precision, tolerance
        self._exact, self._free = Run(), _Rounding()
        self.results = [narrowed(self._free[each], each.dtype) for each in b.trace.outputs]
        self._measured = list(self._measure())
        for step, error in {**self._exact.failures, **self._free.failures}.items():
            raise PorosError(
                f"{step.node.target} does not run by itself on the CPU ({first_line(error)}); "
                f"measure the whole model with `poros check --precision {precision}`"
            )

    def compared(self, differences: Sequence[str | None]) -> Compared:
        """The findings. `differences` says how each of `results` differs from the source's."""
        faults = {
            each.theirs: self._fault(each, each.value, why)
            for each in self._measured
            if self._is_fault(each.error, each.theirs)
            for why in [
                why_rounding_hurts(self._exact[each.ours[-1]], each.value, each.theirs.dtype)
            ]
        }
        growing = sorted(self._measured, key=lambda each: -each.growth)[:_GROWTHS_NOTED]
        if any(differences) and not faults and growing:
            why = "no op is far off by itself, but the error of those before grows most in this one"
            worst = growing[0]
            faults[worst.theirs] = self._fault(worst, self._free[worst.theirs], why)
        found = [divergence_of(each, self._a, self._b) for each in faults.values()]
        found = found or of_outputs(self._a, self._b, differences, "rounding")
        rows = [
            ValueRow(
                names(each.ours),
                f"{each.theirs.maker.name} in {_dtype_of(each.theirs)}",
                place_of(each.ours[0]),
                "differs" if each.theirs in faults else "same",
                finite(each.error),
                finite(each.accumulated),
            )
            for each in self._measured
        ]
        notes = [
            f"The accumulated error grows by {each.growth:.1e} at {each.ours[0].name} "
            f"{place_of(each.ours[0])}."
            for each in growing
            if 0 < each.growth < float("inf")
        ]
        values = Values(rows, found, self._tolerance.relative_l2, notes, self._precision)
        return Compared(values, {each.a.node for each in faults.values()})

    def _fault(self, measured: _Measured, value: Any, why: str) -> Fault:
        cause = f"in {_dtype_of(measured.theirs)}, {why}"
        return Fault(
            measured.ours[0], measured.theirs, cause, self._exact[measured.ours[-1]], value
        )

    def _is_fault(self, error: float, step: Step) -> bool:
        return error > (self._tolerance.relative_l2 if _is_float(step) else self._tolerance.strays)

    def _measure(self) -> Iterator[_Measured]:
        forced, ideal = _Rounding(), _NotRounding()
        partners, before = dict(self._partners()), dict[Step, float]()
        for step in self._b.trace.live:
            before[step] = max((before[each] for each in step.live_operands), default=0.0)
            ours = partners.get(step, [])
            while ours and _error(ideal[step], self._exact[ours[-1]]) > _SAME_VALUE:
                ours = ours[:-1]
            if not ours:
                continue
            exact, value = self._exact[ours[-1]], forced[step]
            error, accumulated = _error(value, exact), _error(self._free[step], exact)
            if not ours[0].is_view:
                growth = accumulated - before[step] if accumulated > before[step] else 0.0
                yield _Measured(ours, step, value, error, accumulated, growth)
            before[step], ideal.values[step] = accumulated, exact
            # The ops after one that overflows are not to be blamed for it.
            is_at_fault = self._is_fault(error, step)
            forced.values[step] = exact if is_at_fault else widened(narrowed(exact, step.dtype))

    def _partners(self) -> Iterator[tuple[Step, list[Step]]]:
        """The last step that each captured op became, with it and the ops folded into it."""
        captured: dict[int | None, list[Step]] = defaultdict(list)
        for step in self._a.trace.live:
            captured[_key(step)].append(step)
        ops = [x for x in self._b.trace.live if x.name not in CASTS and _key(x) is not None]
        last = {_key(step): step.node for step in ops if step.name not in ("input", "output")}
        turns: Counter[Node] = Counter()
        for step in ops:
            if last.get(_key(step)) is step.node:
                ours = captured[_key(step)][turns[step.node] :][:1]
                turns[step.node] += 1
                while ours and len(ours[-1].users) == 1 and _key(ours[-1].users[0]) not in last:
                    if ours[-1].users[0].name == "output":
                        break
                    ours.append(ours[-1].users[0])
                yield step, ours


def _key(step: Step) -> int | None:
    return metadata(step.node).get("key")


def _is_float(step: Step) -> bool:
    return step.dtype is not None and step.dtype.is_floating_point


def _dtype_of(step: Step) -> str:
    return dtype_name(step.dtype or torch.float32)


def _error(actual: Any, expected: Any) -> float:
    """The relative error; for integers, which near ties change, the share that differ."""
    if measures.is_dense(expected) and measures.is_dense(actual) and expected.numel():
        is_whole = not expected.is_floating_point() and not expected.is_complex()
        if is_whole and actual.shape == expected.shape:
            return float((actual != expected).double().mean())
    return measures.error(actual, expected)
