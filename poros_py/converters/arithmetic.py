"""Sums, products and quotients, element by element."""

import math

import torch

from poros_py.converters.floats import exact_fmod, scaled_rest, truncated
from poros_py.network import Elementwise, Network, Tensor, Unary, converter

aten, prims = torch.ops.aten, torch.ops.prims

Scalar = Tensor | float
"""A schema's `Scalar`: a Python number, unless it follows from the inputs' sizes."""


def in_working_dtype(net: Network, *operands: Tensor) -> list[Tensor]:
    """Casts the operands to the result's dtype, or to float32 if that is fp16 or bf16."""
    dtype = net.result.dtype
    if not dtype.is_floating_point:
        return [each.to(dtype) for each in operands]
    return [(each.to(dtype) if each.ndim else each).widened() for each in operands]


def _with_alpha(net: Network, x: Tensor, y: Tensor, alpha: Scalar) -> tuple[Tensor, Tensor]:
    if alpha == 1:
        return x, y
    x, y, factor = in_working_dtype(net, x, y, net.tensor(alpha))
    return x, y * factor


@converter(aten.add.Tensor, aten.add.Scalar, prims.add.default)
def add(net: Network, x: Tensor, y: Tensor, alpha: Scalar = 1) -> Tensor:
    x, y = _with_alpha(net, x, y, alpha)
    return x + y


@converter(aten.sub.Tensor, aten.sub.Scalar, prims.sub.default)
def sub(net: Network, x: Tensor, y: Tensor, alpha: Scalar = 1) -> Tensor:
    x, y = _with_alpha(net, x, y, alpha)
    return x - y


@converter(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(net: Network, x: Tensor, y: Tensor, alpha: Scalar = 1) -> Tensor:
    return sub(net, y, x, alpha)


@converter(aten.mul.Tensor, aten.mul.Scalar, prims.mul.default)
def mul(net: Network, x: Tensor, y: Tensor) -> Tensor:
    return x * y


@converter(aten.neg.default, prims.neg.default)
def neg(net: Network, x: Tensor) -> Tensor:
    return -x


@converter(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
@converter(aten.true_divide.Tensor, aten.true_divide.Scalar, prims.div.default)
def div(net: Network, x: Tensor, y: Tensor, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return floor_divide(net, x, y)
    if not net.result.dtype.is_floating_point:
        return net.elementwise(Elementwise.DIV, x, y)
    return truncated(x / y) if rounding_mode else x / y


@converter(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(net: Network, x: Tensor, y: Tensor) -> Tensor:
    """Floor division as in Python: 1 // 0.1 is 9, although 1 / 0.1 rounds to 10."""
    x, y = in_working_dtype(net, x, y)
    if not x.dtype.is_floating_point:
        return x // y
    quotient = x / y
    nearest = net.unary(Unary.ROUND, quotient)
    rest = net.where(nearest.eq(0), x, scaled_rest(x, y, nearest))
    whole = net.where(_signs_differ(rest, y), nearest - 1, nearest)
    return net.where(y.eq(0), quotient, net.where(x.isinf(), math.nan, whole))


@converter(aten.fmod.Tensor, aten.fmod.Scalar, prims.fmod.default)
def fmod(net: Network, x: Tensor, y: Tensor) -> Tensor:
    x, y = _in_result_dtype(net, x, y)
    if x.dtype.is_floating_point:
        return exact_fmod(x, y)
    y = _without_minus_one(y)
    return x - net.elementwise(Elementwise.DIV, x, y) * y


@converter(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
@converter(prims.remainder.default)
def remainder(net: Network, x: Tensor, y: Tensor) -> Tensor:
    x, y = _in_result_dtype(net, x, y)
    if x.dtype.is_floating_point:
        rest = exact_fmod(x, y)
        return net.where(_signs_differ(rest, y), rest + y, rest)
    y = _without_minus_one(y)
    return x - x // y * y


def _in_result_dtype(net: Network, *operands: Tensor) -> list[Tensor]:
    """Rounds the operands to the result's dtype, then widens them.

    A remainder is one of the few ops for which PyTorch rounds a number to half first.
    """
    return in_working_dtype(net, *(each.to(net.result.dtype) for each in operands))


def _without_minus_one(divisor: Tensor) -> Tensor:
    """The divisor with 1 in place of -1.

    1 leaves the same remainder, and the lowest integer divided by it does not overflow.
    """
    if divisor.value is not None:
        return divisor.net.constant(divisor.value.masked_fill(divisor.value == -1, 1))
    return divisor.net.where(divisor.eq(-1), 1, divisor)


def _signs_differ(rest: Tensor, divisor: Tensor) -> Tensor:
    return ((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0))


@converter(aten.addcmul.default)
def addcmul(net: Network, x: Tensor, a: Tensor, b: Tensor, *, value: Tensor) -> Tensor:
    x, a, b, value = in_working_dtype(net, x, a, b, value)
    return x + value * a * b


@converter(aten.addcdiv.default)
def addcdiv(net: Network, x: Tensor, a: Tensor, b: Tensor, *, value: Tensor) -> Tensor:
    x, a, b, value = in_working_dtype(net, x, a, b, value)
    return x + value * a / b


@converter(aten.lerp.Tensor, aten.lerp.Scalar)
def lerp(net: Network, start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """Interpolates from the nearer end, so that both ends are met exactly."""
    start, end, weight = in_working_dtype(net, start, end, weight)
    span = end - start
    return net.where(weight.abs() < 0.5, start + weight * span, end - span * (1 - weight))
