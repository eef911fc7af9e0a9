"""Ops on a float's sign, exponent and mantissa, computed since TensorRT cannot view its bits."""

import itertools
import math

import torch

from poros_py.network import Network, Tensor, Unary, converter

aten, prims = torch.ops.aten, torch.ops.prims

_MANTISSA_BITS = 24
_LOWEST_EXPONENT, _HIGHEST_EXPONENT = -149, 127


def truncated(x: Tensor) -> Tensor:
    return x.net.where(x < 0, x.net.unary(Unary.CEIL, x), x.floor())


def is_negative(x: Tensor) -> Tensor:
    """Whether the sign bit is set, as it is in -0.0."""
    return (x < 0) | (1 / x.widened() < 0) if x.dtype.is_floating_point else x < 0


def is_finite(x: Tensor) -> Tensor:
    return ~(x.isnan() | x.isinf())


def power_of_two(exponent: Tensor, dtype: torch.dtype) -> Tensor:
    """An exact power of two, from a table.

    An exponent that the dtype cannot hold counts as the nearest it can.
    """
    if dtype.is_floating_point:
        low, high = _LOWEST_EXPONENT, _HIGHEST_EXPONENT
    else:
        low, high = 0, torch.iinfo(dtype).bits - 2
    table = exponent.net.constant([2**n for n in range(low, high + 1)], dtype)
    return exponent.net.gather(table, 0, exponent.maximum(low).minimum(high) - low)


def scaled(x: Tensor, exponent: Tensor) -> Tensor:
    """x * 2**exponent, in two steps because the power alone may not fit in a float."""
    half = exponent // 2
    return x * power_of_two(half, x.dtype) * power_of_two(exponent - half, x.dtype)


def mantissa_and_exponent(x: Tensor) -> tuple[Tensor, Tensor]:
    """C's frexp of a float32: a magnitude in [0.5, 1), or else x itself with an exponent of 0."""
    net = x.net
    ordinary = is_finite(x) & ~x.eq(0)
    magnitude = net.where(ordinary, x.abs(), 0.75)
    # The logarithm is not exact, so the guess aims half a step low and is then corrected.
    guess = (magnitude.log() * (1 / math.log(2)) + 0.5).floor().to(torch.int32)
    exponent = guess + (scaled(magnitude, -guess) >= 1).to(torch.int32)
    return scaled(x, -exponent), exponent


def exact_fmod(x: Tensor, y: Tensor) -> Tensor:
    """C's fmod of float32. `x - trunc(x / y) * y` loses a digit for each one of the quotient."""
    net = x.net
    if y.value is not None and ((y.value.frexp()[0].abs() == 0.5) & (y.value.abs() >= 1)).all():
        rest = x.abs() - (x / y).abs().floor() * y.abs()  # A power of two rounds nothing.
    else:
        defined = is_finite(x) & (y.abs() > 0)
        divided = _long_division_rest(x.abs(), y.abs())
        rest = net.where(defined, net.where(x.abs() < y.abs(), x.abs(), divided), math.nan)
    return net.where(is_negative(x), -rest, rest)


def scaled_rest(x: Tensor, y: Tensor, quotient: Tensor) -> Tensor:
    """`x - quotient * y` times a power of two, with the exact sign. `quotient` is near `x / y`.

    Products of 8-bit pieces round nothing, nor does taking them off from the largest down. It is a
    tenth of `exact_fmod`'s layers, whose long chain can stall the builder.
    """
    scale = x.net.where(x.abs() > 1, 2.0**-4, 2.0**64)  # Away from overflow and from subnormals.
    rest, firsts, seconds = x * scale, _pieces(quotient), _pieces(y * scale)
    for first, second in sorted(itertools.product(range(3), repeat=2), key=sum):
        rest = rest - firsts[first] * seconds[second]
    return rest


def _pieces(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    high = x.to(torch.bfloat16).to(torch.float32)
    middle = (rest := x - high).to(torch.bfloat16).to(torch.float32)
    return high, middle, rest - middle


def _long_division_rest(x: Tensor, y: Tensor) -> Tensor:
    """The remainder of the mantissas as integers.

    The power of two between them is reduced as it is squared.
    """
    (dividend, x_exponent), (divisor, y_exponent) = _whole_mantissa(x), _whole_mantissa(y)

    def reduced(value: Tensor) -> Tensor:
        return value - value // divisor * divisor

    gap = x_exponent - y_exponent
    power = reduced(power_of_two(gap // 8, torch.int64))
    for _ in range(3):
        power = reduced(power * power)
    rest = reduced(dividend * power * power_of_two(gap - gap // 8 * 8, torch.int64))
    return scaled(rest.widened(), y_exponent)


def _whole_mantissa(x: Tensor) -> tuple[Tensor, Tensor]:
    mantissa, exponent = mantissa_and_exponent(x.net.where(is_finite(x) & (x > 0), x, 1.0))
    return (mantissa * 2**_MANTISSA_BITS).to(torch.int64), exponent - _MANTISSA_BITS


@converter(aten.signbit.default, prims.signbit.default)
def signbit(net: Network, x: Tensor) -> Tensor:
    return is_negative(x)


@converter(aten.copysign.Tensor, aten.copysign.Scalar)
def copysign(net: Network, x: Tensor, y: Tensor) -> Tensor:
    magnitude = x.to(net.result.dtype).abs()
    return net.where(is_negative(y), -magnitude, magnitude)


@converter(aten.frexp.Tensor, prims.frexp.default)
def frexp(net: Network, x: Tensor) -> tuple[Tensor, Tensor]:
    return mantissa_and_exponent(x.widened())


@converter(aten.nextafter.default, prims.nextafter.default)
def nextafter(net: Network, x: Tensor, target: Tensor) -> Tensor:
    limits = torch.finfo(net.result.dtype)
    x, target = (each.to(net.result.dtype).widened() for each in (x, target))
    mantissa, exponent = mantissa_and_exponent(x)
    inwards = ((x > 0) & (target < x)) | ((x < 0) & (target > x))
    # Just inside a power of two, floats are twice as dense.
    exponent = exponent - (inwards & mantissa.abs().eq(0.5)).to(torch.int32)
    gap = scaled(net.constant(limits.eps / 2), exponent)
    gap = net.where(x.eq(0), 0.0, gap).maximum(limits.smallest_normal * limits.eps)
    moved = net.where(x.isinf(), limits.max, x.abs() + net.where(inwards, -gap, gap))
    signed = net.where(net.where(x.eq(0), target, x) < 0, -moved, moved)
    return net.where((x < target) | (x > target), signed, net.where(x.isnan(), x, target))
