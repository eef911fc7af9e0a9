"""One type for a size, whether it is known when the engine is built or only when it runs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import sympy

from poros_py.errors import Unsupported
from poros_py.graph.symbols import Dim, Ranges, bounds, plain
from poros_py.graph.torch_private import size_functions


class Size:
    """An integer that follows from the inputs' shapes. It does arithmetic as an int does.

    A comparison, or a use as a Python int, answers only if the answer is the same over the whole
    range. Otherwise it raises `Unsupported`, so a converter cannot be right for one shape alone.
    """

    __slots__ = ("_ranges", "expr")

    def __init__(self, expr: Dim, ranges: Ranges | None = None) -> None:
        self.expr: Dim = plain(expr)
        self._ranges: Ranges = {} if ranges is None else ranges

    @staticmethod
    def of(size: SizeLike) -> Size:
        return size if isinstance(size, Size) else Size(operator.index(size))

    @staticmethod
    def product(sizes: Iterable[SizeLike]) -> Size:
        return functools.reduce(operator.mul, sizes, Size(1))

    @property
    def is_static(self) -> bool:
        return isinstance(self.expr, int)

    @property
    def min(self) -> int:
        return bounds(self.expr, self._ranges)[0]

    @property
    def max(self) -> int:
        return bounds(self.expr, self._ranges)[1]

    def is_always(self, other: SizeLike) -> bool:
        """Whether the two are sure to be equal. Unlike `==`, this never raises."""
        difference = self - other
        return difference.min == difference.max == 0

    def at_least(self, other: SizeLike) -> Size:
        """The greater of the two."""
        difference = self - other
        if difference.min >= 0 or difference.max <= 0:
            return self if difference.min >= 0 else Size.of(other)
        return self._apply(other, size_functions.Max)

    def at_most(self, other: SizeLike) -> Size:
        """The lesser of the two."""
        difference = self - other
        if difference.min >= 0 or difference.max <= 0:
            return self if difference.max <= 0 else Size.of(other)
        return self._apply(other, size_functions.Min)

    def _apply(self, other: Any, operation: Callable[[Any, Any], Any]) -> Size:
        if not isinstance(other, Size | int):
            return NotImplemented  # type: ignore[no-any-return]
        other = Size.of(other)
        ranges = other._ranges if self.is_static else self._ranges
        return Size(operation(self.expr, other.expr), ranges)

    def __add__(self, other: SizeLike) -> Size:
        return self._apply(other, operator.add)

    def __sub__(self, other: SizeLike) -> Size:
        return self._apply(other, operator.sub)

    def __mul__(self, other: SizeLike) -> Size:
        return self._apply(other, operator.mul)

    def __floordiv__(self, other: SizeLike) -> Size:
        return self._apply(other, _floor_divide)

    def __mod__(self, other: SizeLike) -> Size:
        return self - self // other * other

    def __neg__(self) -> Size:
        return self * -1

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: int) -> Size:
        return Size.of(other) - self

    def __rfloordiv__(self, other: int) -> Size:
        return Size.of(other) // self

    def __rmod__(self, other: int) -> Size:
        return Size.of(other) % self

    def __lt__(self, other: SizeLike) -> bool:
        difference = self - other
        if difference.min < 0 <= difference.max:
            raise Unsupported(f"{self} is below {other} for only some of the inputs' sizes")
        return difference.max < 0

    def __gt__(self, other: SizeLike) -> bool:
        return Size.of(other) < self

    def __le__(self, other: SizeLike) -> bool:
        return not self > other

    def __ge__(self, other: SizeLike) -> bool:
        return not self < other

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Size | int):
            return NotImplemented
        difference = self - other
        if difference.min <= 0 <= difference.max and difference.min != difference.max:
            raise Unsupported(f"{self} equals {other} for only some of the inputs' sizes")
        return difference.min == 0

    def __hash__(self) -> int:
        return hash(self.expr)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        if self.min != self.max:
            raise Unsupported(f"{self} varies, and must be known when the engine is built")
        return self.min

    def __repr__(self) -> str:
        return str(self.expr)


SizeLike = Size | int


def _floor_divide(dividend: Any, divisor: Any) -> Any:
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    return size_functions.FloorDiv(sympy.sympify(dividend), sympy.sympify(divisor))


def broadcast(*shapes: tuple[Size, ...]) -> tuple[Size, ...]:
    rank = max(map(len, shapes))
    padded = [(Size(1),) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(functools.reduce(_broadcast_pair, sizes) for sizes in zip(*padded, strict=True))


def _broadcast_pair(a: Size, b: Size) -> Size:
    if a.expr == b.expr or b.expr == 1:
        return a
    if a.expr == 1 or b.is_static:
        return b
    return a if a.min > 1 else b if b.min > 1 else a.at_least(b)
