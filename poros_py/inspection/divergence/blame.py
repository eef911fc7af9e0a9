"""From two values that should be equal and are not, back to the ops at fault."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from poros_py.inspection.divergence import measures
from poros_py.inspection.divergence.causes import OTHER_OPS, Comparer, Finding, joined, main_op
from poros_py.inspection.divergence.links import Link
from poros_py.inspection.divergence.measures import is_dense
from poros_py.inspection.divergence.operands import family
from poros_py.inspection.divergence.pairing import Match, Pairing
from poros_py.inspection.divergence.steps import Step
from poros_py.inspection.divergence.wiring import Wiring, live, miswired, units_of

EXACT = 1e-12
"""What float64 leaves of two spellings of one formula."""
MAX_DEPTH = 24
_MONOTONIC = frozenset({"exp", "log", "log_softmax", "mul", "sigmoid", "softmax", "sqrt", "tanh"})
_SATURATING = ("relu", "clamp", "clamp_min", "hardswish", "hardsigmoid")


class Fault(NamedTuple):
    a: Step
    b: Step
    cause: str
    ours: Any
    theirs: Any
    """The two values that show it, from the same inputs and in one layout."""
    lone: Sequence[Step] = ()
    """The ops that one side has and the other lacks, if that is the fault."""
    stretches: tuple[Sequence[Step], Sequence[Step]] | None = None
    """Each side's ops, if the fault is that they are other ops."""

    @property
    def steps(self) -> tuple[Sequence[Step], Sequence[Step]]:
        """The ops at fault in A and in B."""
        if self.lone:
            return (self.lone, ()) if self.a in self.lone else ((), self.lone)
        return self.stretches or ([self.a], [self.b])


class Blamer:
    def __init__(self, pairing: Pairing) -> None:
        self._pairing = pairing
        self._comparer = Comparer(pairing)
        self._wiring = Wiring(pairing, self._comparer)

    def of_link(self, link: Link) -> list[Fault]:
        """The faults behind a link, found before B is given its value."""
        theirs = self._pairing.b[link.b]
        if theirs is None:  # The op has a size built in that an earlier fault had changed.
            return []
        users = self._user_of(link.a), link.user or self._user_of(link.b)
        return self._faults(link.a, link.b, users, (link.value, theirs), MAX_DEPTH)

    def of_match(self, b: Step, match: Match) -> list[Fault]:
        """The faults that a match hides: too small to pass rounding, or cut off by its last op."""
        pairing, a = self._pairing, match.a
        work = pairing.work(a, True), pairing.work(b, True)
        if not all(work):
            return []
        if match.error > EXACT and (found := self._comparer.epsilons(*work)):
            return [Fault(*found, match.value, pairing.b.compute(b, {}))]
        loses = is_lossy(b, match)
        a, b = a.maker, b.maker
        operands = self._wiring.operands(a, b)
        differing = [(x, y) for x, y in operands or () if not self._wiring.agree(x, y)]
        if operands is None or len(differing) != 1:
            return []
        ((x, y),) = differing
        values = pairing.a[x], pairing.b[y]
        kinds = [list(map(family, side)) for side in self._works(x, y)]
        keep_the_order = kinds[0] != kinds[1] and _MONOTONIC.issuperset([*kinds[0], *kinds[1]])
        if not any(kinds) or (loses and keep_the_order) or self._comparer.findings([a], [b]):
            return []
        if not all(map(is_dense, values)) or values[0].shape != values[1].shape:
            return []
        # A softmax or a norm makes some differences harmless, such as the size of a mask.
        is_damped = match.error > EXACT and (
            a.name in ("add", "sub") or measures.error(values[1], values[0]) <= 1e-2
        )
        if is_damped or loses or family(a) in _SATURATING:
            return self._faults(x, y, (a, b), values, MAX_DEPTH)
        return []

    def of_outputs(self, a: Step, b: Step) -> list[Fault]:
        values = self._pairing.a[a], self._pairing.b[b]
        if values[1] is None:
            return []
        if not (live(a) and live(b)):
            return [Fault(a, b, "the output is a constant, and differs", *values)]
        return self._faults(a.operands[0], b.operands[0], (a, b), values, MAX_DEPTH)

    def of_conditions(self, a: Step, b: Step) -> list[Fault]:
        values = self._pairing.a[a], self._pairing.b[b]
        return self._faults(a, b, (a, b), values, MAX_DEPTH)

    def _faults(
        self, a: Step, b: Step, users: tuple[Step, Step], values: tuple[Any, Any], depth: int
    ) -> list[Fault]:
        pairing = self._pairing
        if pairing.was_given(a, b):
            return []
        ours, theirs = self._works(a, b)
        if not a.is_live or not b.is_live:
            return [Fault(*users, "one takes a constant, which the other does not", *values)]
        if not ours and not theirs:
            finding = self._wiring.traced_back(a, b, MAX_DEPTH) or miswired(a, b, users)
            return [Fault(*finding, *values)]
        if not ours or not theirs:
            return [self._one_sided(a, b, users, values)]
        bases = pairing.a[a.base], pairing.b[b.base]
        nearest = min(values, bases, key=lambda pair: measures.error(pair[1], pair[0]))
        if depth and (faults := self._by_operand(a.maker, b.maker, nearest, depth)) is not None:
            return faults
        found = self._comparer.findings(ours, theirs)
        if not found and measures.error(values[1], values[0]) <= 20 * pairing.rounding:
            return []  # Only their constants were rounded differently.
        found = self._wiring.regrouped(ours, theirs) or found
        if not found and (fault := self._first_twins(ours, theirs, values)):
            return fault
        spelled = self._comparer.spelled(ours, False)
        unexplained = f"both compute {spelled}, but on other operands or in another layout"
        if len(found) == 1 and found[0].cause.startswith(OTHER_OPS):
            return [Fault(*found[0], *values, stretches=(ours, theirs))]
        return _by_op(found or [Finding(a.maker, b.maker, unexplained)], values)

    def _by_operand(
        self, a: Step, b: Step, values: tuple[Any, Any], depth: int
    ) -> list[Fault] | None:
        """The faults of two ops of one kind and of their operands, if those correspond."""
        pairing = self._pairing
        units = units_of(a, b)
        result, a, b, last = pairing.a[a], units[0][0], units[1][0], b
        if (operands := self._wiring.operands(a, b)) is None:
            return None
        if swapped := self._wiring.swapped(a, b):
            return [Fault(*swapped, *values)]
        crossed = self._wiring.crossed(a, b)
        operands = crossed or operands
        differing = [(x, y) for x, y in operands if not self._wiring.agree(x, y)]
        if len(differing) > 1 and any(family(x.maker) != family(y.maker) for x, y in differing):
            return None
        own = self._comparer.findings(*units)
        own += [Finding(a, b, "the operands are swapped")] if crossed else []
        # One layout is as good as another, if the ops that follow go by it.
        changed = [(x, y) for x, y in differing if not self._wiring.hold_the_same(x, y)]
        behind = [
            fault
            for x, y in changed or ([] if own else differing)
            for fault in self._faults(x, y, (a, b), (pairing.a[x], pairing.b[y]), depth - 1)
        ]
        if behind and not own:
            own = [found for x, y in changed for found in self._wiring.misplaced(x, y)]
            if own:
                return [*behind, *_by_op(own, values)]
        if own and len(behind) == 1 and behind[0].lone:  # Such as padding as an op of its own.
            return _by_op([*own, Finding(a, b, behind[0].cause)], values)
        if own and behind:
            alone = pairing.b.compute(b, {y: pairing.a[x] for x, y in operands})
            alone = alone if last is b else pairing.b.compute(last, {live(last)[0]: alone})
            own = [] if pairing.agree(result, alone) else own
            values = (result, alone) if is_dense(alone) else values
        is_known = any(pairing.was_given(x, y) for x, y in differing)
        return [*behind, *_by_op(own, values)] or ([] if is_known else None)

    def _first_twins(
        self, ours: Sequence[Step], theirs: Sequence[Step], values: tuple[Any, Any]
    ) -> list[Fault] | None:
        """The faults in the operands of the first ops, where ops and weights are all alike."""
        for a, b in itertools.product(ours[:3], theirs[:3]):
            for x, y in self._wiring.operands(a, b) or ():
                is_paired = {x.base, y.base} <= self._pairing.paired
                if is_paired and not self._wiring.agree(x, y):
                    return self._by_operand(a, b, values, 1)
        return None

    def _one_sided(
        self, a: Step, b: Step, users: tuple[Step, Step], values: tuple[Any, Any]
    ) -> Fault:
        """The fault of ops that one side lacks. That side is shown by its op before them."""
        ours, theirs = self._works(a, b)
        x, y = (
            user if step.base.name == "input" else step.maker
            for step, user in zip((a, b), users, strict=True)
        )
        x, y = main_op(ours, self._pairing.a) or x, main_op(theirs, self._pairing.b) or y
        if ours:
            text = f"B lacks A's {self._comparer.spelled(ours, False)}, before {_named(users[1])}"
        else:
            text = (
                f"B has an extra {self._comparer.spelled(theirs, True)}, before {_named(users[1])}"
            )
        return Fault(x, y, text, *values, ours or theirs)

    def _works(self, a: Step, b: Step) -> tuple[list[Step], list[Step]]:
        """The unpaired ops behind two values, less those of a side where they change nothing."""
        pairing = self._pairing
        ours, theirs = pairing.work(a), pairing.work(b)

        def is_idle(step: Step, value: Any) -> bool:
            before = filter(is_dense, map(pairing.a.__getitem__, pairing.boundary(step)))
            return is_dense(value) and any(
                pairing.agree(x.flatten(), value.flatten()) for x in before
            )

        if set(map(family, ours)).isdisjoint(map(family, theirs)):
            ours = [] if is_idle(a, pairing.a[a.base]) else ours
            theirs = [] if is_idle(b, pairing.b[b.base]) else theirs
        return ours, theirs

    def _user_of(self, step: Step) -> Step:
        """The first unpaired op that takes the value."""
        users = [x for view in step.views() for x in view.users if not x.is_view]
        return min(users, key=lambda x: (x in self._pairing.paired, x.index), default=step)


def is_lossy(step: Step, match: Match) -> bool:
    """Whether values that differ may well give this same one."""
    return not match.is_telling or not (step.dtype and step.dtype.is_floating_point)


def _named(step: Step) -> str:
    return "the output" if step.name == "output" else step.name


def _by_op(found: Sequence[Finding], values: tuple[Any, Any]) -> list[Fault]:
    """One fault for each op of B."""
    groups: dict[Step, list[Finding]] = {}
    for each in found:
        groups.setdefault(each.b, []).append(each)
    return [Fault(group[0].a, b, joined(group), *values) for b, group in groups.items()]
