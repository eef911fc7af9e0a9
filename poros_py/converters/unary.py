"""Functions of one element: signs, rounding, exponentials, logarithms and trigonometry."""

import math
from collections.abc import Sequence

import torch

from poros_py.converters.floats import is_negative, truncated
from poros_py.network import Network, Tensor, Unary, converter

aten, prims = torch.ops.aten, torch.ops.prims

_LAYERS = ("exp", "log", "sqrt", "erf", "sin", "cos", "tan", "sinh", "cosh")
_INVERSE_LAYERS = ("asin", "acos", "atan", "asinh", "acosh", "atanh")
# Numerical Recipes' fit of log(erfc(z) / t) + z * z in t = 1 / (1 + z / 2), good to 1.2e-7.
_ERFC_FIT = (
    *(-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806),
    *(0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277),
)


def _register_layer(name: str) -> None:
    @converter(getattr(aten, name).default, getattr(prims, name).default)
    def function(net: Network, x: Tensor) -> Tensor:
        return net.unary(getattr(Unary, name.upper()), x.widened())


for _name in (*_LAYERS, *_INVERSE_LAYERS):
    _register_layer(_name)


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """A polynomial in `x`. The constant term comes first."""
    value = x.net.tensor(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = value * x + coefficient
    return value


@converter(aten.abs.default, prims.abs.default)
def absolute(net: Network, x: Tensor) -> Tensor:
    return x.abs() if x.dtype.is_floating_point else x.maximum(-x)


@converter(aten.sign.default, aten.sgn.default, prims.sign.default)
def sign(net: Network, x: Tensor) -> Tensor:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@converter(aten.floor.default, prims.floor.default)
def floor(net: Network, x: Tensor) -> Tensor:
    return x.floor()


@converter(aten.ceil.default, prims.ceil.default)
def ceil(net: Network, x: Tensor) -> Tensor:
    return net.unary(Unary.CEIL, x) if x.dtype.is_floating_point else x


@converter(aten.trunc.default, prims.trunc.default)
def trunc(net: Network, x: Tensor) -> Tensor:
    return truncated(x) if x.dtype.is_floating_point else x


@converter(aten.frac.default)
def frac(net: Network, x: Tensor) -> Tensor:
    return x - truncated(x)


@converter(aten.round.default, aten.round.decimals, prims.round.default)
def round_to_even(net: Network, x: Tensor, *, decimals: int = 0) -> Tensor:
    if not x.dtype.is_floating_point:
        return x
    x, scale = x.widened(), 10.0 ** abs(decimals)
    if decimals > 0:
        return net.unary(Unary.ROUND, x * scale) / scale
    return net.unary(Unary.ROUND, x / scale) * scale if decimals else net.unary(Unary.ROUND, x)


@converter(aten.reciprocal.default, prims.reciprocal.default)
def reciprocal(net: Network, x: Tensor) -> Tensor:
    return net.unary(Unary.RECIP, x.widened())


@converter(aten.rsqrt.default, prims.rsqrt.default)
def rsqrt(net: Network, x: Tensor) -> Tensor:
    return reciprocal(net, x.widened().sqrt())


@converter(aten.log2.default, prims.log2.default)
def log2(net: Network, x: Tensor) -> Tensor:
    return _logarithm(x.widened(), 2, range(-126, 128))


@converter(aten.log10.default, prims.log10.default)
def log10(net: Network, x: Tensor) -> Tensor:
    return _logarithm(x.widened(), 10, range(-37, 39))


def _logarithm(x: Tensor, base: int, exponents: range) -> Tensor:
    """A logarithm that is whole at the base's powers, since models take its floor for a level."""
    net, rough = x.net, x.log() * (1 / math.log(base))
    nearest = net.unary(Unary.ROUND, rough)
    listed = (nearest >= exponents[0]) & (nearest <= exponents[-1])
    place = net.where(listed, nearest - exponents[0], 0).to(torch.int32)
    powers = net.constant([float(base) ** exponent for exponent in exponents])
    return net.where(net.gather(powers, 0, place).eq(x), nearest, rough)


@converter(aten.expm1.default, prims.expm1.default)
def expm1(net: Network, x: Tensor) -> Tensor:
    """`exp(x) - 1`, by a series near 0, where the difference cancels."""
    x = x.widened()
    series = x * polynomial(x, [1 / math.factorial(n) for n in range(1, 8)])
    return net.where(x.abs() < 0.35, series, x.exp() - 1)


@converter(aten.log1p.default, prims.log1p.default)
def log1p(net: Network, x: Tensor) -> Tensor:
    """`log(1 + x)`, by the series of `2 atanh(x / (2 + x))` near 0, where `1 + x` loses x."""
    x = x.widened()
    ratio = x / (x + 2)
    series = ratio * polynomial(ratio * ratio, [2 / n for n in range(1, 11, 2)])
    return net.where(x.abs() < 0.35, series, (x + 1).log())


@converter(aten.erfc.default, prims.erfc.default)
def erfc(net: Network, x: Tensor) -> Tensor:
    """The complementary error function. `1 - erf(x)` would be 0 from 4 on."""
    x = x.widened()
    t = 2 / (x.abs() + 2)
    tail = t * (polynomial(t, _ERFC_FIT) - x * x).exp()
    return net.where(x < 0.5, 1 - net.unary(Unary.ERF, x), tail)


@converter(aten.atan2.default, prims.atan2.default)
def atan2(net: Network, y: Tensor, x: Tensor) -> Tensor:
    y, x = y.widened(), x.widened()
    slope = net.where(y.abs().eq(x.abs()), (y.abs() > 0).widened(), y.abs() / x.abs())
    acute = net.unary(Unary.ATAN, slope)
    angle = net.where(is_negative(x), math.pi - acute, acute)
    return net.where(is_negative(y), -angle, angle)


@converter(aten.hypot.default, prims.hypot.default)
def hypot(net: Network, x: Tensor, y: Tensor) -> Tensor:
    """The hypotenuse, from the ratio of the sides, whose squares may not fit in a float."""
    x, y = x.widened().abs(), y.widened().abs()
    longer = x.maximum(y)
    ratio = net.where(longer.eq(0), 0.0, x.minimum(y) / longer)
    return net.where(x.isinf() | y.isinf(), math.inf, longer * (ratio * ratio + 1).sqrt())
