"""Compares two models op by op, and writes down what the search finds."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch.fx import Node

from poros_py.errors import first_line
from poros_py.graph.types import dtype_name, is_random
from poros_py.inspection.describing import printable
from poros_py.inspection.divergence import measures
from poros_py.inspection.divergence.blame import Fault
from poros_py.inspection.divergence.hints import hint_for
from poros_py.inspection.divergence.latent import latent_differences
from poros_py.inspection.divergence.pairing import Match, Pairing
from poros_py.inspection.divergence.records import (
    Divergence,
    Site,
    ValueRow,
    Values,
)
from poros_py.inspection.divergence.rounding import why_rounding_hurts
from poros_py.inspection.divergence.search import FaultSearch
from poros_py.inspection.divergence.sites import (
    SourceAttributes,
    gap_between,
    place_of,
    site_of,
)
from poros_py.inspection.divergence.steps import Run, Step
from poros_py.inspection.divergence.trace import Trace

_MAX_NAMED = 4
_UNSTABLE = 1e-4
"""An error of rounding that by itself makes two results differ."""


class Side(NamedTuple):
    trace: Trace
    attributes: SourceAttributes
    computed: Sequence[bool]
    """For each leaf of the result, whether it is an output of the trace, and not a constant."""


class Compared(NamedTuple):
    values: Values
    at_fault: set[Node]
    """The captured nodes, of either model, that the divergences are about."""


def compare_models(a: Side, b: Side, differences: Sequence[str | None]) -> Compared:
    """Finds the divergences. `differences` says how each of the sources' outputs differs."""
    pairing, own = Pairing(a.trace, b.trace), Run(is_wide=False)
    for step in b.trace.live:
        own[step]
    if failures := {**pairing.a.failures, **own.failures}:
        step, error = next(iter(failures.items()))
        cause = printable(
            f"{step.node.target} does not run by itself on the CPU ({first_line(error)})"
        )
        found = of_outputs(a, b, differences, f"unknown, since {cause}")
        return Compared(
            Values([], found, 0.0, [f"Only the outputs were compared: {cause}."]), set()
        )
    search = FaultSearch(pairing)
    faults = search.faults or [*_of_rounding(pairing, own)][: any(differences)]
    divergences = [divergence_of(fault, a, b) for fault in faults]
    divergences = divergences or of_outputs(a, b, differences, _why_else(a.trace, b.trace))
    notes = [] if search.is_complete else ["The search stopped early, so there may be more."]
    if search.has_other_weights:
        notes.append("Many weights differ. Copy them with poros.copy_weights or --copy-weights.")
    if not divergences and not any(each.is_telling for each in _computed(pairing)):
        notes.append("Every paired value is constant or nearly so; try more varied inputs.")
    notes += itertools.islice(latent_differences(pairing), _MAX_NAMED)
    rows = _rows(pairing, own, search.linked, list(zip(faults, divergences, strict=False)))
    at_fault = {step.node for each in faults for side in each.steps for step in side}
    return Compared(Values(rows, divergences, pairing.rounding, notes), at_fault)


def _computed(pairing: Pairing) -> list[Match]:
    return [x for step, x in pairing.matches.items() if step.name not in ("input", "output")]


def divergence_of(fault: Fault, a: Side, b: Side) -> Divergence:
    constants = Run(is_wide=False)
    sites = site_of(fault.a, a.attributes, constants), site_of(fault.b, b.attributes, constants)
    size, error = gap_between(fault.ours, fault.theirs)
    return Divergence(*sites, printable(fault.cause), size, error, hint_for(*sites, fault.cause))


def of_outputs(a: Side, b: Side, differences: Sequence[str | None], cause: str) -> list[Divergence]:
    """A divergence at each output that differs, for when no op is found to."""
    found = []
    for index, difference in enumerate(differences):
        if difference:
            sites = [
                site_of(ends[-1], side.attributes, Run()) if ends else Site("output", "", "")
                for side in (a, b)
                for ends in [side.trace.outputs[: sum(side.computed[: index + 1])]]
            ]
            is_plain = not difference.startswith(("differs", "has a relative"))
            size = f"at output {index}, B {difference}"
            why = "the outputs differ in number, type or a constant" if is_plain else cause
            found.append(Divergence(sites[0], sites[1], why, size, None))
    return found


def _why_else(*traces: Trace) -> str:
    if any(is_random(step.node) for trace in traces for step in trace.steps):
        return "the models draw random numbers; call eval() on one that is training"
    return (
        "the captured graphs agree, so one source model does something that its graph does not "
        "show, or rounds differently on its own device; run `poros check` on each"
    )


def _of_rounding(pairing: Pairing, own: Run) -> Iterator[Fault]:
    """Where one of two equal formulas first strays from its float64 value, in its own dtypes."""
    ours = Run(is_wide=False)
    for step, match in sorted(pairing.matches.items(), key=lambda each: each[0].index):
        for name, run, end, exact in (
            ("B", own, step, match.value),
            ("A", ours, match.a, pairing.a[match.a]),
        ):
            if measures.error(run[end], exact) > max(_UNSTABLE, pairing.rounding):
                work = pairing.work(end, True) or [end]
                overflows = [x for x in work if measures.is_dense(run[x]) and run[x].isinf().any()]
                culprit = next(iter(overflows), work[-1])
                wide = pairing.b if name == "B" else pairing.a
                why = why_rounding_hurts(wide[culprit], run[culprit], culprit.dtype)
                dtype = dtype_name(culprit.dtype) if culprit.dtype else "its own dtype"
                cause = f"the formulas agree, but {name} is not accurate in {dtype}: {why}"
                if name == "B":
                    yield Fault(match.a, culprit, cause, exact, run[end])
                else:
                    yield Fault(culprit, step, cause, run[end], exact)
                return


def _rows(
    pairing: Pairing, own: Run, linked: set[Step], found: Sequence[tuple[Fault, Divergence]]
) -> list[ValueRow]:
    at_fault = {fault.b for fault, _ in found if not fault.lone}
    rows, accumulated = [], dict[Step, float | None]()
    for step, match in pairing.matches.items():
        ours, theirs = pairing.work(match.a, True), pairing.work(step, True)
        drift = finite(measures.error(own[step], match.value))
        accumulated.update(dict.fromkeys(theirs, drift))
        if theirs and step not in linked and at_fault.isdisjoint(theirs):
            is_same = [each.name for each in ours] == [each.name for each in theirs]
            row = ValueRow(
                names(ours),
                names(theirs),
                place_of(theirs[-1]),
                "same" if is_same else "spelling",
                finite(match.error),
                drift,
            )
            rows.append((step.index, row))
    for fault, divergence in found:
        row = ValueRow(
            names(fault.steps[0]),
            names(fault.steps[1]),
            place_of(fault.b),
            "differs",
            divergence.error,
            divergence.error if fault.lone else accumulated.get(fault.b, divergence.error),
        )
        rows.append((fault.b.index, row))
    return [row for _, row in sorted(rows, key=lambda each: each[0])]


def names(steps: Sequence[Step]) -> str:
    listed = [printable(x.maker.name if x.name == "getitem" else x.name) for x in steps]
    if len(listed) > _MAX_NAMED + 1:
        listed[_MAX_NAMED:] = [f"and {len(listed) - _MAX_NAMED} more"]
    return ", ".join(listed)


def finite(error: float) -> float | None:
    return float(error) if math.isfinite(error) else None
