"""Faults in what an op is given: swapped operands, another value or part, another layout."""

from collections.abc import Iterator, Sequence
from typing import Any

from poros_py.inspection.divergence import measures
from poros_py.inspection.divergence.causes import Comparer, Finding, joined
from poros_py.inspection.divergence.operands import SELECTING, adds_a_bias, family
from poros_py.inspection.divergence.pairing import Pairing
from poros_py.inspection.divergence.sites import place_of
from poros_py.inspection.divergence.steps import Step

_COMMUTATIVE = ("add", "mul", "maximum", "minimum", "eq", "ne", "logical_and", "logical_or")
_TURNING = ("permute", "transpose", "movedim", "t", "mT", "swapaxes", "flip", "roll")


class Wiring:
    def __init__(self, pairing: Pairing, comparer: Comparer) -> None:
        self._pairing, self._comparer = pairing, comparer

    def regrouped(self, ours: Sequence[Step], theirs: Sequence[Step]) -> list[Finding]:
        """A paired value that the two split into other axes, as for another number of heads."""
        pairing = self._pairing
        taken = {x.base: (step, x) for step in ours for x in step.live_operands}
        for b, y in ((step, each) for step in theirs for each in step.live_operands):
            if (match := pairing.matches.get(y.base)) and match.a in taken:
                a, x = taken[match.a]
                p, q = (list(getattr(each, "shape", ())) for each in (pairing.a[x], pairing.b[y]))
                minds_the_order = family(a) == family(b) == "matmul"
                if len(p) == len(q) and (p != q if minds_the_order else sorted(p) != sorted(q)):
                    return [self._layout(x, y)]
        return []

    def traced_back(self, a: Step, b: Step, depth: int) -> Finding | None:
        """Where two values part that are paired, though not with each other or not in order."""
        pairing, x, y = self._pairing, a.base, b.base
        is_reordered = self.hold_the_same(a, b)
        chains = a.view_chain(), b.view_chain()
        shapes = [getattr(value, "shape", None) for value in (pairing.a[x], pairing.b[y])]
        if is_reordered and (self.agree(x, y) or (any(chains) and shapes[0] != shapes[1])):
            return self._layout(a, b)
        found = None
        units = units_of(x, y)
        x, y = units[0][0], units[1][0]
        operands = self.operands(x, y)
        if {x.maker.name, y.maker.name} <= SELECTING and depth:
            wholes = x.maker.operands[0], y.maker.operands[0]
            if not self.agree(*wholes):
                found = self.traced_back(*wholes, depth - 1)
            else:
                parts = self._part(x, False), self._part(y, True)
                found = Finding(x.maker, y.maker, f"A takes {parts[0]}, where B takes {parts[1]}")
        elif operands is not None and depth:
            differing = [pair for pair in operands if not self.agree(*pair)]
            if swapped := self.swapped(x, y):
                found = swapped
            elif differing:
                found = self.traced_back(*differing[0], depth - 1)
            elif own := self._comparer.findings(*units):
                found = Finding(x.maker, y.maker, joined(own))
        work = pairing.work(a, True), pairing.work(b, True)
        if not found and is_reordered and all(work) and not any(chains):
            found = next(iter(self._comparer.findings(*work)), None)
        return found or (self._layout(a, b) if is_reordered else None)

    def _part(self, step: Step, is_b: bool) -> str:
        text = self._comparer.spelled([step.maker], is_b)
        return f"part {step.args[1]} of {text}" if step.name == "getitem" else text

    def _layout(self, a: Step, b: Step) -> Finding:
        # A part of a fused value, such as the queries, got its shape before it was taken.
        chains = [
            x.view_chain()
            or (x.maker.operands[0].view_chain() if x.maker.name in SELECTING else [])
            for x in (a, b)
        ]
        x, y = (
            chain[-1] if chain else step.maker for chain, step in zip(chains, (a, b), strict=True)
        )
        for p, q in zip(*chains, strict=False):
            if not self.agree(p, q):
                x, y = p, q
                break
        turns = [[each for each in chain if each.name in _TURNING] for chain in chains]
        if not all(turns):
            x, y = next(iter(turns[0]), x), next(iter(turns[1]), y)
        ours, theirs = (
            self._comparer.spelled(chain, is_b) or "no reordering"
            for chain, is_b in zip(chains, (False, True), strict=True)
        )
        shapes = [list(value.shape) for value in (self._pairing.a[a], self._pairing.b[b])]
        return Finding(
            x,
            y,
            f"the layouts differ: the same values are in another order or shape, {shapes[0]} in A "
            f"after {ours} and {shapes[1]} in B after {theirs}",
        )

    def operands(self, a: Step, b: Step) -> list[tuple[Step, Step]] | None:
        """The live operands side by side, if the two ops are of one kind."""
        ours, theirs = live(a), live(b)
        if family(a) != family(b) or len(ours) != len(theirs) or not ours:
            return None
        if a.name != b.name and family(a) == "mul" and len(ours) > 1:
            return None
        straight, crossed = (list(zip(ours, x, strict=True)) for x in (theirs, theirs[::-1]))
        if a.name in _COMMUTATIVE and len(ours) == 2:
            return min(straight, crossed, key=self._distance)
        return straight

    def _distance(self, operands: Sequence[tuple[Step, Step]]) -> float:
        a, b = self._pairing.a, self._pairing.b
        return sum(
            min(measures.error(b[y], a[x]), 1) + (family(x.maker) != family(y.maker)) / 10
            for x, y in operands
        )

    def swapped(self, a: Step, b: Step) -> Finding | None:
        ours, theirs = live(a), live(b)
        if len(ours) < 2 or (a.name in _COMMUTATIVE and len(ours) == 2):
            return None
        for same in (self.agree, self.hold_the_same):
            if all(map(same, ours, theirs)):
                return None
            order = [next((i for i, x in enumerate(ours) if same(x, y)), -1) for y in theirs]
            if sorted(order) == list(range(len(ours))):
                return Finding(a, b, f"the operands are swapped: B takes A's in the order {order}")
        return None

    def crossed(self, a: Step, b: Step) -> list[tuple[Step, Step]] | None:
        """The two operands crosswise, if one is swapped and the other differs besides."""
        ours, theirs = live(a), live(b)
        if len(ours) != 2 or a.name in _COMMUTATIVE or any(map(self.agree, ours, theirs)):
            return None
        pairs = list(zip(ours, reversed(theirs), strict=True))
        return pairs if any(self.agree(*each) for each in pairs) else None

    def misplaced(self, a: Step, b: Step) -> list[Finding]:
        """A fault in the views of two values that differ already."""
        pairing, value = self._pairing, self._pairing.a[a.base]
        if not measures.is_dense(value) or value.shape != getattr(pairing.b[b.base], "shape", None):
            return []
        for view in b.view_chain():
            value = pairing.b.compute(view, {view.operands[0]: value})
        return [] if pairing.agree(pairing.a[a], value) else [self._layout(a, b)]

    def agree(self, a: Step, b: Step) -> bool:
        return self._pairing.agree(self._pairing.a[a], self._pairing.b[b])

    def hold_the_same(self, a: Step, b: Step) -> bool:
        pairing = self._pairing
        return measures.same_elements(pairing.a[a], pairing.b[b], pairing.rounding)


def live(step: Step) -> list[Step]:
    """The live operands by position, with repeats."""

    def leaves(argument: Any) -> Iterator[Any]:
        yield from argument if isinstance(argument, list | tuple) else [argument]

    operands = (x for each in step.arguments.values() for x in leaves(each))
    return [x for x in operands if type(x) is Step and x.is_live]


def units_of(a: Step, b: Step) -> tuple[list[Step], list[Step]]:
    """The two ops; or, where one of them only adds a bias, the op before it as well."""
    ours, theirs = (
        [step.live_operands[0].base, step] if adds_a_bias(step) and other.name != "add" else [step]
        for step, other in ((a, b), (b, a))
    )
    return ours, theirs


def miswired(a: Step, b: Step, users: tuple[Step, Step]) -> Finding:
    ours, theirs = (
        "the model's input" if x.name == "input" else f"the {x.name} {place_of(x)}"
        for x in (a.maker, b.maker)
    )
    if a.maker.name == b.maker.name == "input":
        ours, theirs = f"input {a.maker.index}", f"input {b.maker.index}"
    return Finding(*users, f"it takes another value: {ours} in A, but {theirs} in B")
