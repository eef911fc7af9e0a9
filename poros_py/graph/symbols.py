"""Sizes that vary: their ranges, and the value and bounds of expressions in them."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import sympy

from poros_py.graph.torch_private import interval_of

Dim: TypeAlias = int | sympy.Expr
Sizes = Mapping[sympy.Symbol, int]
"""The value of every symbol in one call."""

MAX_ENUMERATED = 20_000


class Range(NamedTuple):
    min: int
    opt: int
    max: int


Ranges = Mapping[sympy.Symbol, Range]


@dataclass(frozen=True)
class Symbolic:
    """A number in a node's arguments that follows from the inputs' sizes."""

    expr: sympy.Basic

    def __repr__(self) -> str:
        return str(self.expr)


def size_symbol(label: str, may_be_zero: bool = False) -> sympy.Symbol:
    # PyTorch tells a symbol's kind by its first letter, and "s" means an input's size.
    if may_be_zero:
        return sympy.Symbol(f"size({label})", integer=True, nonnegative=True)
    return sympy.Symbol(f"size({label})", integer=True, positive=True)


def plain(expr: Any) -> Any:
    """A Python number for an expression with no symbol left in it, else the expression."""
    if not isinstance(expr, sympy.Basic) or expr.free_symbols:
        return expr
    if isinstance(expr, sympy.logic.boolalg.BooleanAtom):
        return bool(expr)
    return int(expr) if expr.is_Integer else float(expr)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "ToFloat": float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "RoundToInt": round,
    "Abs": abs,
    "Max": max,
    "Min": min,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "And": lambda *terms: all(terms),
    "Or": lambda *terms: any(terms),
    "Not": operator.not_,
}


@functools.lru_cache(maxsize=8192, typed=True)
def evaluator(expr: Any) -> Callable[[Sizes], Any]:
    """The expression as a function of the sizes, far quicker than substituting in SymPy."""
    if not isinstance(expr, sympy.Basic) or not expr.free_symbols:
        value = plain(expr)
        return lambda sizes: value
    if expr.is_Symbol:
        return operator.itemgetter(expr)
    operation = _OPERATIONS.get(type(expr).__name__)
    if operation is None:
        symbols = expr.free_symbols
        return lambda sizes: plain(expr.xreplace({s: sympy.Integer(sizes[s]) for s in symbols}))
    operands = [evaluator(arg) for arg in expr.args]
    return lambda sizes: operation(*[operand(sizes) for operand in operands])


def evaluate(expr: Any, sizes: Sizes) -> Any:
    value = evaluator(expr)(sizes)
    # SymPy may spread a division over the terms of a whole number: n/2 + n*n/2.
    is_whole = isinstance(expr, sympy.Expr) and expr.is_integer
    return round(value) if type(value) is float and is_whole else value


def corner(ranges: Ranges, which: str) -> dict[sympy.Symbol, int]:
    """Every size at its "min", "opt" or "max"."""
    return {symbol: getattr(limits, which) for symbol, limits in ranges.items()}


def bounds(dim: Dim, ranges: Ranges) -> tuple[int, int]:
    """The least and the greatest value over the ranges; on a vast range they may be loose."""
    if isinstance(dim, int):
        return dim, dim
    return _bounds(dim, tuple((s, ranges[s].min, ranges[s].max) for s in dim.free_symbols))


@functools.lru_cache(maxsize=8192)
def _bounds(expr: sympy.Expr, limits: tuple[tuple[sympy.Symbol, int, int], ...]) -> tuple[int, int]:
    symbols = [symbol for symbol, _, _ in limits]
    spans = [range(low, high + 1) for _, low, high in limits]

    def extremes(axes: Any) -> tuple[int, int]:
        points = (dict(zip(symbols, point, strict=True)) for point in itertools.product(*axes))
        values = [evaluate(expr, point) for point in points]
        return min(values), max(values)

    low, high = interval_of(expr, {symbol: (low, high) for symbol, low, high in limits})
    loose = int(max(low, -(2**63))), int(min(high, 2**63 - 1))
    if math.prod(map(len, spans)) > MAX_ENUMERATED:
        return loose
    try:
        at_corners = extremes([(span[0], span[-1]) for span in spans])
        return loose if at_corners == loose else extremes(spans)
    except ZeroDivisionError:
        return loose
