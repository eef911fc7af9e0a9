"""Logical and bitwise ops. TensorRT has them for bools only, so integers go by arithmetic."""

import torch

from poros_py.converters.floats import power_of_two
from poros_py.network import Network, Tensor, converter

aten, prims = torch.ops.aten, torch.ops.prims


@converter(aten.logical_not.default)
def logical_not(net: Network, x: Tensor) -> Tensor:
    return ~x.to(torch.bool)


@converter(aten.logical_and.default)
def logical_and(net: Network, x: Tensor, y: Tensor) -> Tensor:
    return x.to(torch.bool) & y.to(torch.bool)


@converter(aten.logical_or.default)
def logical_or(net: Network, x: Tensor, y: Tensor) -> Tensor:
    return x.to(torch.bool) | y.to(torch.bool)


@converter(aten.logical_xor.default)
def logical_xor(net: Network, x: Tensor, y: Tensor) -> Tensor:
    return x.to(torch.bool) ^ y.to(torch.bool)


@converter(aten.bitwise_not.default, prims.bitwise_not.default)
def bitwise_not(net: Network, x: Tensor) -> Tensor:
    return ~x if x.dtype == torch.bool else -1 - x


@converter(aten.bitwise_and.Tensor, aten.bitwise_and.Scalar, aten.bitwise_and.Scalar_Tensor)
@converter(aten.__and__.Tensor, aten.__and__.Scalar, prims.bitwise_and.default)
def bitwise_and(net: Network, x: Tensor, y: Tensor) -> Tensor:
    dtype = net.result.dtype
    x, y = x.to(dtype), y.to(dtype)
    if dtype == torch.bool:
        return x & y
    limits = torch.iinfo(dtype)
    mask = int(y.value) if y.value is not None and not y.ndim else -1
    if 0 <= mask < limits.max and not mask & (mask + 1):  # The low bits, as when unpacking.
        return x - x // (mask + 1) * (mask + 1)
    places = net.constant([2**bit for bit in range(limits.bits - 1)], dtype)
    a, b = (each.unsqueeze(-1) // places for each in (x, y))
    low_bits = ((a - a // 2 * 2) * (b - b // 2 * 2) * places).sum(-1)
    return net.where((x < 0) & (y < 0), low_bits + limits.min, low_bits)


@converter(aten.bitwise_or.Tensor, aten.bitwise_or.Scalar, aten.bitwise_or.Scalar_Tensor)
@converter(aten.__or__.Tensor, aten.__or__.Scalar, prims.bitwise_or.default)
def bitwise_or(net: Network, x: Tensor, y: Tensor) -> Tensor:
    return x | y if net.result.dtype == torch.bool else x - bitwise_and(net, x, y) + y


@converter(aten.bitwise_xor.Tensor, aten.bitwise_xor.Scalar, aten.bitwise_xor.Scalar_Tensor)
@converter(aten.__xor__.Tensor, aten.__xor__.Scalar, prims.bitwise_xor.default)
def bitwise_xor(net: Network, x: Tensor, y: Tensor) -> Tensor:
    if net.result.dtype == torch.bool:
        return x ^ y
    shared = bitwise_and(net, x, y)
    return (x - shared) + (y - shared)


@converter(aten.bitwise_left_shift, aten.__lshift__.Tensor, aten.__lshift__.Scalar)
@converter(prims.shift_left.default)
def shift_left(net: Network, x: Tensor, count: Tensor) -> Tensor:
    dtype = net.result.dtype
    x, count, top = x.to(dtype), count.to(dtype), torch.iinfo(dtype).bits - 1
    factor = net.where(count.eq(top), torch.iinfo(dtype).min, power_of_two(count, dtype))
    return net.where((count < 0) | (count > top), 0, x * factor)


@converter(aten.bitwise_right_shift, aten.__rshift__.Tensor, aten.__rshift__.Scalar)
@converter(prims.shift_right_arithmetic.default)
def shift_right(net: Network, x: Tensor, count: Tensor) -> Tensor:
    dtype = net.result.dtype
    x, count, top = x.to(dtype), count.to(dtype), torch.iinfo(dtype).bits - 1
    if count.value is not None and bool(((count.value >= 0) & (count.value < top)).all()):
        return x // net.constant(2**count.value)
    sign = -(x < 0).to(dtype)
    return net.where((count < 0) | (count >= top), sign, x // power_of_two(count, dtype))
