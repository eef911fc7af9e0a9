"""Powers. TensorRT's layer is trusted with a positive float base only."""

import math

import torch

from poros_py.converters.arithmetic import in_working_dtype
from poros_py.converters.floats import is_negative
from poros_py.converters.unary import log1p
from poros_py.network import Elementwise, Network, Reduction, Tensor, converter

aten, prims = torch.ops.aten, torch.ops.prims

_MOST_MULTIPLICATIONS = 8
_RADIX, _PLACES = 32, 4


@converter(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar, prims.pow.default)
def power(net: Network, base: Tensor, exponent: Tensor) -> Tensor:
    number = exponent.value.item() if exponent.is_number and exponent.value is not None else None
    base, exponent = in_working_dtype(net, base, exponent)
    if number is not None:
        return raised(base, number)
    return (float_power if base.dtype.is_floating_point else _integer_power)(base, exponent)


@converter(aten.square.default)
def square(net: Network, x: Tensor) -> Tensor:
    return raised(x.to(net.result.dtype), 2)


@converter(aten.exp2.default, prims.exp2.default)
def exp2(net: Network, x: Tensor) -> Tensor:
    return net.elementwise(Elementwise.POW, 2.0, x.widened())


@converter(aten.logaddexp.default)
def logaddexp(net: Network, x: Tensor, y: Tensor) -> Tensor:
    x, y = x.widened(), y.widened()
    gap = net.where(x.eq(y), 0.0, x - y).abs()  # Equal infinities have no difference.
    return x.maximum(y) + log1p(net, (-gap).exp())


def raised(x: Tensor, exponent: float) -> Tensor:
    """`x` to a power that is known when the engine is built."""
    if exponent == 0:
        return x.net.full(x.shape, 1, x.dtype)
    if exponent == 1:
        return x
    if abs(exponent) == 0.5:
        return x.sqrt() if exponent > 0 else 1 / x.sqrt()
    if x.dtype.is_floating_point and exponent not in range(-2, _MOST_MULTIPLICATIONS + 1):
        return float_power(x, x.net.constant(exponent, x.dtype))
    if exponent < 0:
        return 1 / raised(x, -exponent)
    root = raised(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def float_power(base: Tensor, exponent: Tensor) -> Tensor:
    net = base.net
    if base.value is not None and ((base.value > 1) & base.value.isfinite()).all():
        return net.elementwise(Elementwise.POW, base, exponent)
    magnitude = net.elementwise(Elementwise.POW, base.abs(), exponent)
    magnitude = net.where(exponent.eq(0) | base.abs().eq(1), 1.0, magnitude)
    is_whole = exponent.floor().eq(exponent)
    is_odd = is_whole & ~(exponent * 0.5).floor().eq(exponent * 0.5)
    signed = net.where(is_negative(base) & is_odd, -magnitude, magnitude)
    return net.where((base < 0) & ~base.isinf() & ~is_whole, math.nan, signed)


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    """An integer power in few steps, since a long chain stalls the builder.

    See BUILDER_IS_EXPONENTIAL.
    """
    net, counts = base.net, base.net.arange(_RADIX, base.dtype)

    def to_the(x: Tensor, digit: Tensor) -> Tensor:
        factors = net.where(counts < digit.unsqueeze(-1), x.unsqueeze(-1), 1)
        return net.reduce(Reduction.PROD, factors, -1)

    product, factor = net.constant(1, base.dtype), base
    for place in range(_PLACES):
        shifted = exponent // _RADIX**place
        product = product * to_the(factor, shifted - shifted // _RADIX * _RADIX)
        factor = to_the(factor, net.constant(_RADIX, base.dtype))
    # An odd base is by now 1 plus a multiple of 2**22, whose cube wraps to 0. An even one is 0.
    rest, excess = exponent // _RADIX**_PLACES, factor - 1
    binomial = 1 + rest * excess + rest * (rest - 1) * excess * (excess // 2)
    product = product * net.where(factor.eq(0) & (rest > 0), 0, binomial)
    return net.where((exponent < 0) & ~(base.eq(1) | base.eq(-1)), 0, product)
