"""Finds where two models meet again after they have parted, by experiment.

A step of B stands for a step of A if giving it A's value makes later values match. Of all such
links, the one with the fewest unpaired ops behind it encloses the fault most tightly.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from poros_py.inspection.divergence import measures
from poros_py.inspection.divergence.measures import is_dense
from poros_py.inspection.divergence.operands import family
from poros_py.inspection.divergence.pairing import Match, Pairing
from poros_py.inspection.divergence.steps import Step

REACH = 16
"""How many ops after a link may pass before one matches."""
_PER_SIZE = 8
_OF_OTHER_SIZES = 8
_LAYOUTS = 4
_LARGE_REGION = 12
_IMPROVEMENT = 5
_PASSING = 2
_UNRELATED = 0.7
"""An error from which it says nothing of which layout is right."""


class Link(NamedTuple):
    a: Step
    b: Step
    user: Step | None
    """If there is one, this user alone gets A's value in place of `b`, which is itself paired."""
    value: Any


class _End(NamedTuple):
    """One side of a link that may be tried."""

    step: Step
    user: Step | None
    size: int
    """How many unpaired ops lead up to it."""
    shape: tuple[int, ...] | None
    rests_on: int
    """The paired steps behind it, as a bit set of A's indices."""


def confirms(pairing: Pairing, step: Step, match: Match) -> bool:
    """Whether a near miss is one value on both sides, and not a coincidence."""
    before = pairing.probe(step, pairing.b[step], REACH)
    return any(
        after.error * _IMPROVEMENT < (before[later].error if later in before else pairing.near)
        for later, after in pairing.probe(step, match.value, REACH).items()
        if later is not step and after.a.index > match.a.index
    )


class Search:
    """Looks for a link among the unpaired steps that lead up to `ours` and `theirs`."""

    def __init__(self, pairing: Pairing, ours: Sequence[Step], theirs: Sequence[Step]) -> None:
        self._pairing = pairing
        self._behind: dict[Step, int] = {}
        self._rests_on: dict[Step, int] = {}
        self._ours = self._ends(pairing.region(*ours), is_b=False)
        self._theirs = self._ends(pairing.region(*theirs), is_b=True)
        self._candidates = sorted(self._pairs(), key=_cost)

    def by_experiment(self, tries: int, reach: float = REACH) -> Link | None:
        candidates = self._candidates[:tries]
        for position, pair in enumerate(candidates):
            evidence, link = self._best(*pair, reach)
            if not evidence:
                continue
            # Where an op follows its like, a wrong one may pass for an extra one, for a step.
            for rival in candidates[position + 1 :] if evidence <= _PASSING else ():
                is_small = all(0 < end.size <= _PASSING and not end.user for end in rival)
                if is_small and any(end.user for end in pair):
                    more, other = self._best(*rival, reach)
                    if more > evidence + 1:
                        return other
            return link
        return None

    def _best(self, ours: _End, theirs: _End, reach: float) -> tuple[int, Link | None]:
        scored = [(self._evidence(link, reach), link) for link in self._links(ours, theirs)]
        return max(scored, key=lambda each: each[0], default=(0, None))

    def by_structure(self) -> Link | None:
        """The first ops of one kind on the same values, for when no experiment succeeds."""

        def outline(step: Step) -> tuple[set[str], int]:
            work = self._pairing.work(step)
            kinds = {family(each) for each in work} - {"add"}  # A bias may be an op of its own.
            return kinds, sum(len(each.weight_names) for each in work)

        for ours, theirs in self._candidates:
            is_alike = ours.size and theirs.size and ours.rests_on == theirs.rests_on
            if is_alike and not (ours.user or theirs.user):
                kinds, _ = shape = outline(ours.step)
                if kinds and shape == outline(theirs.step):
                    return next(self._links(ours, theirs), None)
        return None

    def _ends(self, region: Sequence[Step], is_b: bool) -> list[_End]:
        pairing, ends = self._pairing, []
        run = pairing.b if is_b else pairing.a
        for step in region:
            behind, rests_on = 0 if step.is_view or step.name == "getitem" else 1 << step.index, 0
            for operand in step.live_operands:
                each = pairing.given.get((step, operand), operand)
                partner = pairing.matches[each].a if each in pairing.matches else each
                behind |= self._behind.get(each, 0)
                rests_on |= self._rests_on.get(each, 1 << partner.index)
            self._behind[step], self._rests_on[step] = behind, rests_on
            if step.is_view or (is_b and step not in pairing.missed):
                continue
            size = behind.bit_count()
            if step.name != "output" and (is_dense(run[step]) or run[step] is None):
                ends.append(_End(step, None, size, _shape(run[step]), self._rests_on[step]))
            for each in pairing.taken(step):
                if each.base in pairing.paired:
                    partner = pairing.matches[each.base].a if is_b else each.base
                    ends.append(_End(each, step, size - 1, _shape(run[each]), 1 << partner.index))
        return sorted(ends, key=lambda end: end.size)

    def _pairs(self) -> Iterator[tuple[_End, _End]]:
        groups: list[dict[int, list[_End]]] = [defaultdict(list), defaultdict(list)]
        for group, ends in zip(groups, (self._ours, self._theirs), strict=True):
            for end in ends:
                group[_count(end)].append(end)
        for count, ends in groups[0].items():
            for ours, theirs in itertools.product(ends[:_PER_SIZE], groups[1][count][:_PER_SIZE]):
                if ours.rests_on & theirs.rests_on or (ours.user and theirs.user):
                    yield ours, theirs
        first = self._ours[:_OF_OTHER_SIZES], self._theirs[:_OF_OTHER_SIZES]
        for ours, theirs in itertools.product(*first):
            if _count(ours) != _count(theirs) and ours.rests_on == theirs.rests_on:
                yield ours, theirs

    def _links(self, ours: _End, theirs: _End) -> Iterator[Link]:
        """One for each layout in which A's value may stand in for B's, the likeliest first."""
        pairing = self._pairing
        value, given = pairing.b[theirs.step], pairing.a[ours.step]
        if not is_dense(given):
            return
        if is_dense(value) and _kind(value) != _kind(given):
            return
        if theirs.shape is None or _count(ours) != _count(theirs):
            if theirs.shape is None or len(theirs.shape) == given.ndim:
                yield Link(ours.step, theirs.step, theirs.user, given)
            return
        if ours.user and theirs.user:  # The two take other values, or other layouts of one.
            if not pairing.agree(given, value):
                yield Link(ours.step, theirs.step, theirs.user, given.reshape(theirs.shape))
            return
        views = [given, *pairing.views(ours.step.base)]
        options = [(theirs.step, each) for each in measures.layouts(views, theirs.shape)]
        if theirs.user is None:
            options[1:1] = [
                (view, each)
                for view in itertools.islice(theirs.step.views(), 1, None)
                for each in views
                if each.shape == _shape(pairing.b[view]) and _shape(each) != theirs.shape
                if given.squeeze().shape != value.squeeze().shape
            ][-1:]
        errors = [min(measures.error(pairing.b[x], each), _UNRELATED) for x, each in options]
        if min(errors) > pairing.rounding:
            likely = [x for x in zip(errors, itertools.count()) if x[0] <= 2 * min(errors)]
            for _, position in sorted(likely)[:_LAYOUTS]:
                step, placed = options[position]
                yield Link(ours.step, step, theirs.user, placed.to(value.dtype))

    def _evidence(self, link: Link, reach: float) -> int:
        """How many later values match through the link that did not match before."""
        pairing, start, value = self._pairing, link.user or link.b, link.value
        if link.user:
            value = pairing.b.compute(link.user, {link.b: link.value})
        found = pairing.probe(start, value, reach)
        if any(step is not link.b and match.a is link.a.base for step, match in found.items()):
            return 0  # An op is left idle, as a ReLU is after the ReLU6 that it stands in place of.
        return sum(
            match.error * _IMPROVEMENT < min(pairing.missed[step], pairing.near)
            for step, match in found.items()
            if step is not link.b and step in pairing.missed
            if match.a in self._behind and match.a.index > link.a.base.index
        )


def _kind(value: torch.Tensor) -> tuple[bool, ...]:
    return value.is_floating_point(), value.is_complex(), value.dtype == torch.bool


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if is_dense(value) else None


def _count(end: _End) -> int:
    return -1 if end.shape is None else math.prod(end.shape)


def _cost(pair: tuple[_End, _End]) -> tuple[Any, ...]:
    """One op against a long stretch is likely enough, as where a port unrolls an LSTM."""
    ours, theirs = pair
    sizes = [min(end.size, _LARGE_REGION) + 1 for end in pair]
    are_alike = family(ours.user or ours.step) == family(theirs.user or theirs.step)
    return (
        math.prod(sizes),
        ours.size + theirs.size,
        not are_alike,
        (theirs.user or theirs.step).index,
    )
