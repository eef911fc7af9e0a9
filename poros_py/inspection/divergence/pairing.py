"""Pairs the steps of two traces by their values.

A runs freely. Each value of B that is one of A's, in any layout, is then replaced by A's, so the
ops after it get the same input on both sides and no error is carried along.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_aggregate

from poros_py.inspection.divergence import measures
from poros_py.inspection.divergence.measures import is_dense
from poros_py.inspection.divergence.steps import Run, Step, ancestors, narrowed
from poros_py.inspection.divergence.trace import Trace

_NOISE_MARGIN = 4


class Match(NamedTuple):
    a: Step
    error: float
    value: Any
    """A's value, in the layout of B's."""
    is_telling: bool = True


class Pairing:
    def __init__(self, a: Trace, b: Trace) -> None:
        self.traces = a, b
        self.a, self.b = Run(), Run()
        self.rounding = 4 * min(map(_epsilon, self.traces))
        """Both run in float64, so this covers only the rounding of weights and constants."""
        self.near = max(1e-3, 10 * self.rounding)
        self.matches: dict[Step, Match] = {}
        """By B's step."""
        self.paired: set[Step] = set()
        """The steps of either side that are in a match."""
        self.given: dict[tuple[Step, Step], Step] = {}
        """The step of A whose value a user in B gets in place of one of its operands."""
        self.missed: dict[Step, float] = {}
        """How near each unmatched step of B came to a value of A."""
        self._by_size: dict[int, list[tuple[Step, tuple[float, float]]]] = defaultdict(list)
        for step in a.live:
            if is_dense(value := self.a[step]) and not step.is_view and step.name != "output":
                self._by_size[value.numel()].append((step, measures.moments(value)))
        for ours, theirs in zip(a.inputs, b.inputs, strict=True):
            self.pair(theirs, Match(ours, 0.0, self.a[ours]))
        self.outputs = dict(zip(b.outputs, a.outputs, strict=False))

    def pair(self, step: Step, match: Match) -> None:
        self.forget(step)
        self.matches[step], self.b.values[step] = match, match.value
        self.paired.update((step, match.a))

    def give(self, user: Step, operand: Step, ours: Step, value: Any) -> None:
        self.b.edges[user, operand], self.given[user, operand] = value, ours
        self.paired.add(ours)
        self.forget(user)

    def was_given(self, ours: Step, theirs: Step) -> bool:
        """Whether some user in B already gets the one value in place of the other."""
        if (match := self.matches.get(theirs.base)) and match.a is ours.base:
            return any(b is theirs for _, b in self.given)  # Only this view of it was wrong.
        return any(a is ours.base and b.base is theirs.base for (_, b), a in self.given.items())

    def forget(self, step: Step) -> None:
        """Drops the value of a step of B, and the unpaired ones that were computed from it."""

        def stale(each: Step) -> list[Step]:
            return [x for x in each.users if x in self.b.values and x not in self.paired]

        for each in ancestors([step], stale):
            self.b.values.pop(each, None)
            self.missed.pop(each, None)

    def advance(self, patience: float) -> Iterator[tuple[Step, Match]]:
        """Pairs B's steps in order, until `patience` of them in a row have found no partner.

        Yields each step that comes near a value of A, yet not within rounding.
        """
        misses = 0
        for step in self.traces[1].live:
            if step in self.paired or step.is_view:
                continue
            if misses >= patience:
                return
            misses += 1
            if step in self.missed:
                continue
            match = self.find(step, self.b[step])
            if match and (match.error <= self.rounding or self._is_noise(step, match)):
                self.pair(step, match)
                misses = 0 if match.is_telling else misses
                continue
            self.missed[step] = match.error if match else math.inf
            if match:
                yield step, match

    def find(self, step: Step, value: Any) -> Match | None:
        """The nearest value of A, if one is near."""
        if step.name == "output":
            ours = self.outputs.get(step)
            error = measures.error(value, self.a[ours]) if ours else math.inf
            return Match(ours, error, self.a[ours]) if ours and error <= self.near else None
        if not is_dense(value) or not value.numel():
            return None
        moments = measures.moments(value)
        gaps = [
            (max(abs(x - y) / (x or 1) for x, y in zip(theirs, moments, strict=True)), ours)
            for ours, theirs in self._by_size.get(value.numel(), ())
        ]
        # Of equal values, the earliest that is still free has the first claim.
        nearby = sorted(
            (max(gap, self.rounding), ours in self.paired, ours.index, ours)
            for gap, ours in gaps
            if gap <= self.near
        )
        is_telling = bool(nearby) and measures.is_telling(value)
        best = None
        for gap, is_taken, _, ours in nearby:
            if best and best.error <= gap:
                break
            is_free = not is_taken or ours.name == step.name
            if not is_telling and not (is_free and self.boundary(ours) == self.boundary(step)):
                continue
            if self.a[ours].is_complex() != value.is_complex():
                continue
            error, placed = measures.closest(self.views(ours), value, self.rounding, is_telling)
            if error <= (best.error if best else self.near):
                best = Match(ours, error, placed.to(value.dtype), is_telling)
        return best

    def views(self, ours: Step) -> list[torch.Tensor]:
        return [self.a[each] for each in ours.views()]

    def probe(self, start: Step, value: Any, reach: float) -> dict[Step, Match]:
        """The matches among the next `reach` ops of B, if `start` had this value."""
        changed: dict[Step, Any] = {}
        found, pending, seen = {}, [(start.index, start)], {start}
        while pending and reach > 0:
            _, step = heapq.heappop(pending)
            changed[step] = value if step is start else self.b.compute(step, changed)
            if changed[step] is None:
                continue
            if not step.is_view:
                reach -= 1
                if match := self.find(step, changed[step]):
                    found[step] = match
            for user in set(step.users) - seen - self.paired:
                seen.add(user)
                heapq.heappush(pending, (user.index, user))
        return found

    def region(self, *steps: Step, is_reopened: bool = False) -> list[Step]:
        """The unpaired steps that lead up to these, and these too if unpaired or `is_reopened`."""
        roots = [x for x in steps if x.is_live and (is_reopened or x not in self.paired)]
        return ancestors(roots, lambda step: [x for x in self.taken(step) if x not in self.paired])

    def work(self, step: Step, is_reopened: bool = False) -> list[Step]:
        """The ops of a step's region, less those that compute nothing."""
        region = self.region(step.base, is_reopened=is_reopened)
        return [x for x in region if not x.is_view and x.name not in ("getitem", "input", "output")]

    def taken(self, step: Step) -> list[Step]:
        """The live operands of a step, less those that it is given from A."""
        return [each for each in step.live_operands if (step, each) not in self.given]

    def boundary(self, step: Step) -> set[Step]:
        """The paired steps that a step of either side is computed from, as steps of A."""
        region = self.region(step.base, is_reopened=True)
        ends = [self.given.get((x, y), y) for x in region for y in x.live_operands]
        return {self.matches[x].a if x in self.matches else x for x in ends if x in self.paired}

    def _is_noise(self, step: Step, match: Match) -> bool:
        """Whether rounding to the models' own dtypes moves the two values as far apart."""
        noise = self._noise(self.a, match.a) + self._noise(self.b, step)
        return match.error <= _NOISE_MARGIN * noise

    def _noise(self, wide: Run, step: Step) -> float:
        own = Run(is_wide=False)
        region = self.region(step)
        for each in region:
            for operand in set(each.operands).difference(region):
                own.values[operand] = narrowed(wide.operand(each, operand), operand.dtype)
        error = measures.error(own[step], wide[step]) if region else 0.0
        return error if error <= self.near else 0.0

    def agree(self, ours: Any, theirs: Any) -> bool:
        """Whether two values, or lists of them, are the same element for element."""
        leaves: list[list[Any]] = [[], []]
        for side, value in zip(leaves, (theirs, ours), strict=True):
            map_aggregate(value, side.append)
        return len(leaves[0]) == len(leaves[1]) and all(
            measures.error(*pair) <= self.rounding for pair in zip(*leaves, strict=True)
        )


def _epsilon(trace: Trace) -> float:
    """The epsilon of the coarsest dtype that the model computes in, and at least float32's."""
    dtypes = {step.dtype for step in trace.live} | {torch.float32}
    return max(torch.finfo(each).eps for each in dtypes if each and each.is_floating_point)
