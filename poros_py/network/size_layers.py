"""Computes sizes inside the engine, with layers on TensorRT's shape tensors."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import sympy
import torch

from poros_py.errors import Unsupported
from poros_py.graph.symbols import MAX_ENUMERATED, evaluate, plain
from poros_py.graph.types import TensorType
from poros_py.network.binding import Elementwise, Unary
from poros_py.network.interface import Layers
from poros_py.network.size import Size, SizeLike
from poros_py.network.tensor import Tensor

_CHAINS = {
    "Add": Elementwise.SUM,
    "Mul": Elementwise.PROD,
    "Max": Elementwise.MAX,
    "Min": Elementwise.MIN,
    "FloorDiv": Elementwise.FLOOR_DIV,
    "CleanDiv": Elementwise.FLOOR_DIV,
}
_REAL_CHAINS = {
    **_CHAINS,
    "IntTrueDiv": Elementwise.DIV,
    "FloatTrueDiv": Elementwise.DIV,
    "Pow": Elementwise.POW,
    "FloatPow": Elementwise.POW,
}
_ROUNDINGS = ("TruncToInt", "FloorToInt", "CeilToInt", "RoundToInt")


class SizeLayers:
    def __init__(self, net: Layers[Tensor]) -> None:
        self._net = net
        self._sources: dict[sympy.Expr, tuple[Tensor, int]] = {}
        self._made: dict[Any, Tensor] = {}
        self.carried: list[sympy.Symbol] = []
        """Sizes that no input has. Each gets an input of that length, whose values go unread."""

    def learn(self, tensor: Tensor) -> None:
        """Notes the tensor's sizes, so that they are read from it instead of being computed."""
        for axis, size in enumerate(tensor.shape):
            if not size.is_static:
                self._sources.setdefault(size.expr, (tensor, axis))

    def vector(self, sizes: Sequence[SizeLike]) -> Tensor:
        """A 1-D int64 shape tensor."""
        exprs = tuple(Size.of(size).expr for size in sizes)
        if exprs not in self._made:
            parts: list[Tensor] = []
            for static, run in itertools.groupby(exprs, lambda expr: isinstance(expr, int)):
                if static:
                    parts.append(self._net.constant(list(run), torch.int64))
                else:
                    parts.extend(map(self._integer, run))
            self._made[exprs] = self._net.concat(parts, 0)
        return self._made[exprs]

    def number(self, expr: Any) -> Tensor:
        """A 0-d tensor: int64 for a whole number, else float32."""
        value = self._integer(expr) if expr.is_integer else self._real(expr)
        return value.reshape(())

    def _integer(self, expr: Any) -> Tensor:
        if expr not in self._made:
            self._made[expr] = self._compute(expr)
        return self._made[expr]

    def _compute(self, expr: Any) -> Tensor:
        net, kind = self._net, type(expr).__name__
        if isinstance(number := plain(expr), int):
            return net.constant([number], torch.int64)
        if expr.is_Symbol and expr not in self._sources:
            self.carried.append(expr)
            net.input(TensorType(torch.bool, (expr,)))
        if expr in self._sources:
            tensor, axis = self._sources[expr]
            shape = net.add("shape", tensor, shape=[tensor.ndim], dtype=torch.int64)
            return shape.slice(0, axis, 1)
        if kind in _CHAINS and all(arg.is_integer for arg in expr.args):
            return self._chain(_CHAINS[kind], [self._integer(arg) for arg in expr.args])
        if kind in ("Mod", "PythonMod"):
            dividend, divisor = map(self._integer, expr.args)
            return dividend - net.elementwise(Elementwise.FLOOR_DIV, dividend, divisor) * divisor
        if kind in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] > 0:
            return self._chain(Elementwise.PROD, [self._integer(expr.args[0])] * int(expr.args[1]))
        if kind == "Abs" and expr.args[0].is_integer:
            signed = [self._integer(expr.args[0]), self._integer(-expr.args[0])]
            return self._chain(Elementwise.MAX, signed)
        if kind in _ROUNDINGS:
            return self._integer(self._as_integer_division(expr).expr)
        raise Unsupported(f"the size {expr} cannot be computed in an engine")

    def _chain(self, operation: Any, operands: list[Tensor]) -> Tensor:
        return functools.reduce(functools.partial(self._net.elementwise, operation), operands)

    def _as_integer_division(self, rounded: Any) -> Size:
        """A rounded multiple of a size, as a division of integers.

        PyTorch scales sizes in float64, which an engine lacks; integers must do the same.
        """
        ratio = _as_ratio(rounded.args[0])
        dividend, divisor = (Size(part, self._net.ranges) for part in ratio.as_numer_denom())
        kind = type(rounded).__name__
        if kind == "RoundToInt":  # A half goes to the even neighbour.
            dividend, divisor = dividend * 2 + divisor - 1 + dividend // divisor % 2, divisor * 2
        candidate = (dividend + divisor - 1 if kind == "CeilToInt" else dividend) // divisor
        symbols = list(rounded.free_symbols)
        spans = [range(self._net.ranges[s].min, self._net.ranges[s].max + 1) for s in symbols]
        if math.prod(map(len, spans)) <= 5 * MAX_ENUMERATED:
            points = (dict(zip(symbols, at, strict=True)) for at in itertools.product(*spans))
            if all(evaluate(rounded, at) == evaluate(candidate.expr, at) for at in points):
                return candidate
        raise Unsupported(f"the size {rounded} rests on float64 rounding, which TensorRT lacks")

    def _real(self, expr: Any) -> Tensor:
        net, kind = self._net, type(expr).__name__
        if not expr.free_symbols:
            return net.constant([float(expr)], torch.float32)
        if expr.is_integer:
            return self._integer(expr).to(torch.float32)
        if kind == "ToFloat":
            return self._real(expr.args[0])
        if kind == "OpaqueUnaryFn_sqrt":
            return net.unary(Unary.SQRT, self._real(expr.args[0]))
        if (quotient := self._quotient(expr)) is not None:
            return quotient
        if kind in _REAL_CHAINS:
            return self._chain(_REAL_CHAINS[kind], [self._real(arg) for arg in expr.args])
        raise Unsupported(f"the number {expr} cannot be computed in an engine")

    def _quotient(self, expr: Any) -> Tensor | None:
        """A ratio of integers, as its whole part and its remainder.

        Python computes it in float64. In float32 it could land on the other side of a whole
        number, which a `ceil` of the result would show.
        """
        if any(float(_as_ratio(each)) != float(each) for each in expr.atoms(sympy.Float)):
            return None
        try:
            parts = _as_ratio(expr).as_numer_denom()
        except Unsupported:
            return None
        dividend, divisor = (Size(part, self._net.ranges) for part in parts)
        largest = max(dividend.max, -dividend.min)
        if divisor.min < 1 or largest < 2 or max(largest, divisor.max) >= 2**62:
            return None

        def of(size: Size) -> Tensor:
            whole, rest, by = (
                self._integer(each.expr).to(torch.float32)
                for each in (size // divisor, size % divisor, divisor)
            )
            return whole + self._net.elementwise(Elementwise.DIV, rest, by)

        if dividend.min >= 0:
            return of(dividend)
        return of(dividend.at_least(0)) - of((-dividend).at_least(0))


def _as_ratio(expr: Any) -> Any:
    """The expression with exact fractions in place of floats."""
    kind = type(expr).__name__
    if expr.is_Float:
        return sympy.Rational(*Fraction(float(expr)).limit_denominator(10_000).as_integer_ratio())
    if expr.is_integer or expr.is_Rational:
        return expr
    operands = [_as_ratio(arg) for arg in expr.args]
    if kind == "ToFloat":
        return operands[0]
    if kind in ("IntTrueDiv", "FloatTrueDiv"):
        return operands[0] / operands[1]
    if kind in ("Add", "Mul"):
        return expr.func(*operands)
    raise Unsupported(f"the number {expr} cannot be computed exactly in an engine")
