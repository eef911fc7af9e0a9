"""Conditions on sizes under which a trace holds, and the search for sizes that break them."""

import contextlib
import functools
import os
import random
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import sympy
import torch

from poros_py.graph.origin import current_location
from poros_py.graph.symbols import Ranges, Sizes, corner, evaluator
from poros_py.graph.torch_private import OP_FRAMES, TRACE_FRAME, intercept_guards, interval_of

_TORCH = os.path.dirname(torch.__file__) + os.sep
_HERE = os.path.dirname(__file__) + os.sep
_LAYOUT_CALLS = frozenset({"contiguous", "is_contiguous", "reshape", "flatten", "to"})
_SPLITS = frozenset({"unbind", "split", "tolist"})
_VALUES_PER_SWEEP = 1024
_RANDOM_POINTS = 256


@dataclass(frozen=True)
class Guard:
    condition: sympy.Basic
    location: str
    inside_op: bool
    """Asked by an op's own shape or stride logic, so that it cannot have chosen what was traced."""
    on_emptiness: bool = False
    unless: tuple[tuple["Guard", ...], ...] = ()
    """The guards of other traces that came out the same. Where all of one's hold, so does this."""
    fixes: bool = field(default=False, compare=False)
    """The trace took the value of its left side as a plain number, as a loop over a size does."""

    def holds(self, sizes: Sizes) -> bool:
        return all_hold((self,), sizes)

    def allows(self, symbol: sympy.Symbol, value: int) -> bool:
        """Whether it may hold with this one size, for all that is known without the others."""
        if self.condition.free_symbols != {symbol}:
            return True
        return _is_true(self.condition, {symbol: value}) or any(
            all(guard.allows(symbol, value) for guard in others) for others in self.unless
        )

    @property
    def ties_two_sizes(self) -> bool:
        is_equation = isinstance(self.condition, sympy.Eq)
        return is_equation and all(side.is_Symbol for side in self.condition.args)

    @property
    def text(self) -> str:
        if isinstance(self.condition, sympy.Rel):
            return f"{self.condition.lhs} {self.condition.rel_op} {self.condition.rhs}"
        return str(self.condition)

    def __str__(self) -> str:
        return f"{self.text} at {self.location}"


class GuardRecorder:
    """Collects what a trace asks of sizes, in order.

    `on_fixed` is called whenever the model's own code has taken a size as a plain number.
    """

    def __init__(self, env: Any, on_fixed: Callable[[], None] | None = None) -> None:
        # PyTorch keeps its latest trace's environment, which must not keep the source model.
        self._on_fixed = weakref.WeakMethod(on_fixed) if on_fixed else lambda: None
        self._asked: dict[tuple[sympy.Basic, sympy.Basic, bool], str] = {}
        intercept_guards(env, self._record)

    def _record(self, question: sympy.Basic, answer: sympy.Basic) -> None:
        is_condition = isinstance(answer, sympy.logic.boolalg.BooleanAtom)
        key = (question, answer, _asked_inside_op(_asker(), is_condition))
        if key not in self._asked:
            self._asked[key] = current_location()
            is_fixed = not is_condition and (not key[2] or _is_splitting(_asker()))
            if is_fixed and (on_fixed := self._on_fixed()):
                on_fixed()

    def take(self, rename: dict[sympy.Symbol, Any], ranges: Ranges) -> list[Guard]:
        """The guards so far, which are then forgotten."""
        guards, self._asked = self.guards(rename, ranges), {}
        return guards

    def guards(self, rename: dict[sympy.Symbol, Any], ranges: Ranges) -> list[Guard]:
        """The guards so far, in the symbols of `ranges`, less those that the ranges prove."""
        limits = tuple((symbol, (low, high)) for symbol, (low, _, high) in ranges.items())
        guards = []
        for (question, answer, inside_op), location in self._asked.items():
            condition = _condition(question.xreplace(rename), answer)
            if not _is_proven(condition, limits):
                fixes = isinstance(condition, sympy.Eq) and not answer.is_Boolean
                guards.append(Guard(condition, location, inside_op, fixes=fixes))
        return guards


def _condition(question: sympy.Basic, answer: sympy.Basic) -> sympy.Basic:
    if answer is sympy.true:
        return question
    return sympy.Not(question) if answer is sympy.false else sympy.Eq(question, answer)


@functools.lru_cache(maxsize=8192)
def _is_proven(condition: sympy.Basic, limits: Any) -> bool:
    try:
        return interval_of(condition, dict(limits))[0] is sympy.true
    except (KeyError, NotImplementedError, AssertionError):
        return False  # A function that interval arithmetic does not know.


def _asked_inside_op(frame: FrameType | None, is_condition: bool) -> bool:
    while frame is not None and frame.f_code.co_filename.startswith(_TORCH):
        name = frame.f_code.co_name
        if name in OP_FRAMES:
            return True
        if name == "__torch_function__" and is_condition:
            if getattr(frame.f_locals.get("func"), "__name__", "") in _LAYOUT_CALLS:
                return True
        elif name == TRACE_FRAME:
            return False  # What lies further out belongs to an enclosing trace.
        frame = frame.f_back
    return False


def as_if_not_empty(question: sympy.Basic) -> sympy.Basic | None:
    """Answers an op that asks whether a size which depends on data is 0.

    It asks only to take a shortcut, as batch norm and attention do, and is recorded whole.
    """
    is_on_emptiness = isinstance(question, sympy.Eq | sympy.Ne) and question.rhs == 0
    if is_on_emptiness and not question.lhs.is_Add and _asked_inside_op(_asker(), False):
        return sympy.false if isinstance(question, sympy.Eq) else sympy.true
    return None


def _asker() -> FrameType | None:
    """The frame that asks the present question, past this package's own wrappers."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_HERE):
        frame = frame.f_back
    return frame


def _is_splitting(frame: FrameType | None) -> bool:
    """Whether the op that asks gives a tensor for each piece, so that the answer is their count."""
    while frame is not None and frame.f_code.co_filename.startswith(_TORCH):
        is_call = frame.f_code.co_name == "__torch_function__"
        if is_call and getattr(frame.f_locals.get("func"), "__name__", "") in _SPLITS:
            return True
        frame = frame.f_back
    return False


def all_hold(guards: Iterable[Guard], sizes: Sizes) -> bool:
    return _all_hold(guards, sizes, {})


def _all_hold(guards: Iterable[Guard], sizes: Sizes, known: dict[int, bool]) -> bool:
    """`known` has the answer for each `unless` by its id: hundreds of guards may share one."""

    def hold(others: tuple[Guard, ...]) -> bool:
        if id(others) not in known:
            known[id(others)] = _all_hold(others, sizes, known)
        return known[id(others)]

    return all(_is_true(each.condition, sizes) or any(map(hold, each.unless)) for each in guards)


def _is_true(condition: sympy.Basic, sizes: Sizes) -> bool:
    try:
        return bool(evaluator(condition)(sizes))
    except ZeroDivisionError:
        return False


def first_broken(traces: Iterable[Sequence[Guard]], sizes: Sizes) -> Guard:
    """Where the trace that goes along with these sizes for longest parts from them."""
    partings = [
        next((step, guard) for step, guard in enumerate(guards) if not guard.holds(sizes))
        for guards in traces
    ]
    return max(partings, key=lambda parting: parting[0])[1]


def probe_points(ranges: Ranges, guards: Iterable[Guard] = ()) -> Sequence[Sizes]:
    """Sizes spread over the ranges: corners, sweeps, random ones, and where the guards turn."""
    return [*_probe_points(tuple(ranges.items())), *boundary_points(ranges, guards)]


def boundary_points(ranges: Ranges, guards: Iterable[Guard]) -> list[Sizes]:
    """Sizes at and beside which the two sides of a guard on several sizes are equal.

    Sweeps of one size seldom meet `mask == past + new` while another size is 1.
    """
    relations = (guard.condition for guard in guards if isinstance(guard.condition, sympy.Rel))
    gaps = dict.fromkeys(each.lhs - each.rhs for each in relations if len(each.free_symbols) > 1)
    points = (point for gap in gaps for point in _roots(gap, tuple(ranges.items())))
    return list({tuple(point.values()): point for point in points}.values())


@functools.lru_cache(maxsize=256)
def _roots(gap: sympy.Expr, items: tuple[Any, ...]) -> list[Sizes]:
    """Solves for each size in which `gap` is linear, with the others at their ends or at opt."""
    ranges, value = dict(items), evaluator(gap)
    found: list[Sizes] = []
    if not gap.free_symbols <= ranges.keys():
        return []
    choices = [sorted({low, min(low + 1, high), opt, high}) for low, opt, high in ranges.values()]
    generator = random.Random(0)
    bases = {tuple(map(generator.choice, choices)): None for _ in range(_RANDOM_POINTS)}
    for base in (dict(zip(ranges, each, strict=True)) for each in bases):
        for symbol in (each for each in ranges if each in gap.free_symbols):
            with contextlib.suppress(ZeroDivisionError):
                slope = value({**base, symbol: base[symbol] + 1}) - value(base)
                root = base[symbol] - round(value(base) / slope)
                if value({**base, symbol: root}) == 0:
                    near = range(
                        max(root - 1, ranges[symbol].min), min(root + 1, ranges[symbol].max) + 1
                    )
                    found += [{**base, symbol: size} for size in near]
    return found


@functools.lru_cache(maxsize=16)
def _probe_points(items: tuple[Any, ...]) -> Sequence[Sizes]:
    ranges = dict(items)
    unique = {tuple(point.values()): point for point in _spread(ranges)}
    return list(unique.values())


def _spread(ranges: Ranges) -> Iterator[Sizes]:
    corners = [corner(ranges, which) for which in ("opt", "min", "max")]
    yield from corners
    for symbol, limits in ranges.items():
        alike = [other for other in ranges if ranges[other] == limits]
        # An odd stride still meets every remainder of a power of two.
        stride = (limits.max - limits.min) // _VALUES_PER_SWEEP | 1
        for value in range(limits.min, limits.max + 1, stride):
            yield {**corners[0], symbol: value}
            yield {**corners[0], **dict.fromkeys(alike, value)}
        for base in corners:
            for value in limits:
                yield {**base, symbol: value}
                yield {**base, **dict.fromkeys(alike, value)}
    generator = random.Random(0)
    for _ in range(_RANDOM_POINTS):
        yield {symbol: generator.randint(low, high) for symbol, (low, _, high) in ranges.items()}
