"""The search for every fault: pair by value, link where that stops, and go on from there."""

import math
from collections.abc import Sequence

from poros_py.inspection.divergence.blame import Blamer, Fault, is_lossy
from poros_py.inspection.divergence.causes import Comparer, joined
from poros_py.inspection.divergence.links import Link, Search, confirms
from poros_py.inspection.divergence.measures import error, is_dense
from poros_py.inspection.divergence.operands import family
from poros_py.inspection.divergence.pairing import Match, Pairing
from poros_py.inspection.divergence.steps import Step, narrowed
from poros_py.inspection.divergence.weights import UNRELATED

PATIENCE = 40
"""How many ops in a row may find no partner before a fault is looked for."""
_TRIES, _FAR_TRIES = 80, 12
_CALLS_PER_STEP, _SPARE_CALLS = 25, 8000
_NEARBY = 8
_MAX_OTHER_WEIGHTS = 8


class FaultSearch:
    def __init__(self, pairing: Pairing) -> None:
        self._pairing = pairing
        self._blamer = Blamer(pairing)
        self.faults: list[Fault] = []
        self.linked: set[Step] = set()
        """The steps of B that were given A's value though they differ from it."""
        self.is_complete = True
        budget = _SPARE_CALLS + _CALLS_PER_STEP * len(pairing.traces[1].live)
        while (link := self._next_link()) is not None:
            self._follow(link)
            if (pairing.b.calls > budget and self.faults) or self.has_other_weights:
                self.is_complete = False
                break
        for step, match in list(pairing.matches.items()):
            if step not in self.linked and step.name not in ("input", "output"):
                self._look_behind(step, match)
        self.faults += self._of_branches()
        self.faults = self._merged(sorted(self.faults, key=lambda fault: fault.b.index))

    @property
    def has_other_weights(self) -> bool:
        """Whether B was seemingly never given A's weights, so that every layer is at fault."""
        first = self.faults[:_MAX_OTHER_WEIGHTS]
        return sum(UNRELATED in fault.cause for fault in first) > _MAX_OTHER_WEIGHTS * 2 / 3

    def _next_link(self) -> Link | None:
        pairing = self._pairing
        for patience in (PATIENCE, math.inf):
            for step, match in pairing.advance(patience):
                if confirms(pairing, step, match):
                    inside = Search(pairing, [match.a], [step]).by_experiment(_TRIES)
                    return inside or Link(match.a, step, None, match.value)
            if not (left := [b for b in pairing.outputs if b not in pairing.paired]):
                return None
            search = Search(pairing, [pairing.outputs[b] for b in left], left)
            if link := search.by_experiment(_TRIES):
                return link
        link = search.by_experiment(_FAR_TRIES, math.inf) or search.by_structure()
        ours = pairing.outputs[left[0]]
        return link or Link(ours, left[0], None, pairing.a[ours])

    def _look_behind(self, step: Step, match: Match) -> None:
        """Finds the faults that a match hides, as an argmax or a dead ReLU may."""
        pairing, hidden = self._pairing, self._blamer.of_match(step, match)
        while self.is_complete and (hidden or is_lossy(step, match)):
            search = Search(pairing, match.a.live_operands, step.live_operands)
            if (link := search.by_experiment(_FAR_TRIES * 2)) is None:
                break
            self._follow(link)
            list(pairing.advance(math.inf))
            hidden = self._blamer.of_match(step, match)
        self.faults += hidden

    def _follow(self, link: Link) -> None:
        """Blames what lies behind the link, and gives B the value of A from there on."""
        pairing = self._pairing
        if link.b.name == "output":
            found = self._blamer.of_outputs(link.a, link.b)
        else:
            found = self._blamer.of_link(link)
        self.faults += found
        for a, b in (each[:2] for each in found if not each.a.is_live and not each.b.is_live):
            # A table of positions or a mask may serve every layer, and is one fault.
            value, held = pairing.a[a], pairing.b[b]
            if is_dense(value) and is_dense(held) and value.shape == held.shape:
                pairing.forget(b)
                pairing.b.values[b] = narrowed(value, b.dtype)
        if link.user is None:
            self.linked.add(link.b)
            pairing.pair(
                link.b, Match(link.a.base, error(pairing.b[link.b], link.value), link.value)
            )
        else:
            pairing.give(link.user, link.b, link.a.base, link.value)

    def _of_branches(self) -> list[Fault]:
        ours, theirs = (trace.decisions for trace in self._pairing.traces)
        for (a, holds), (b, also_holds) in zip(ours, theirs, strict=False):
            if holds != also_holds and self.faults:
                return [
                    fault._replace(cause=f"{fault.cause}, so the two take different branches")
                    for fault in self._blamer.of_conditions(a, b)
                ]
        return []

    def _merged(self, faults: Sequence[Fault]) -> list[Fault]:
        """The faults without repeats. An op that is missing here and extra just beside is one."""
        merged: list[Fault] = []
        for fault in faults:
            if any(_repeats(fault, each) for each in merged):
                continue
            if merged and _is_moved(last := merged[-1], fault):
                is_ours = last.a in last.lone
                ours, theirs = (last.lone, fault.lone) if is_ours else (fault.lone, last.lone)
                found = Comparer(self._pairing).findings(ours, theirs)
                moved = (
                    f"B applies {theirs[0].name} {'later' if is_ours else 'earlier'} than A does"
                )
                merged[-1] = fault._replace(
                    a=ours[0], b=theirs[0], cause=joined(found) or moved, lone=()
                )
            else:
                merged.append(fault)
        return merged


def _repeats(fault: Fault, earlier: Fault) -> bool:
    if fault.lone and earlier.lone:
        return fault.lone[-1] is earlier.lone[-1]
    return fault.b is earlier.b and family(fault.a) == family(earlier.a)


def _is_moved(first: Fault, second: Fault) -> bool:
    if not first.lone or not second.lone or second.b.index - first.b.index > _NEARBY:
        return False
    are_opposite = (first.a in first.lone) != (second.a in second.lone)
    return are_opposite and list(map(family, first.lone)) == list(map(family, second.lone))
