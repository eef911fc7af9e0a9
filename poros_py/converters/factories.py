"""Tensors made from sizes and numbers. Those that do not vary are folded before they come here."""

from typing import Any

import torch

from poros_py.converters.powers import float_power
from poros_py.network import Network, Size, Tensor, Unsupported, converter
from poros_py.network.tensor import Operand

aten, prims = torch.ops.aten, torch.ops.prims

_LONGEST_TABLE = 2**16


def _filled(net: Network, value: Operand) -> Tensor:
    return net.full(net.result.shape, value, net.result.dtype)


@converter(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten.zero.default)
@converter(aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default)
@converter(aten.empty_strided.default, aten.new_empty_strided.default, aten.empty_permuted.default)
@converter(prims.empty_strided.default, prims.empty_permuted.default)
def zeros(net: Network, *_: Any, **__: Any) -> Tensor:
    return _filled(net, 0)


@converter(aten.ones.default, aten.ones_like.default, aten.new_ones.default)
def ones(net: Network, *_: Any, **__: Any) -> Tensor:
    return _filled(net, 1)


@converter(aten.full.default, aten.full_like.default, aten.fill.Scalar, aten.fill.Tensor)
@converter(prims.fill.default)
def full(net: Network, like: Any, value: Tensor, **_: Any) -> Tensor:
    return _filled(net, value)


@converter(aten.new_full.default)
def new_full(net: Network, like: Tensor, size: list[Size], value: Tensor, **_: Any) -> Tensor:
    return _filled(net, value)


@converter(aten.scalar_tensor.default)
def scalar_tensor(net: Network, value: Tensor, **_: Any) -> Tensor:
    return _filled(net, value)


@converter(aten.arange.default)
def arange_from_zero(net: Network, end: Tensor, **_: Any) -> Tensor:
    return net.arange(net.result.shape[0], net.result.dtype)


@converter(aten.arange.start, aten.arange.start_step)
def arange(net: Network, start: Tensor, end: Tensor, step: Tensor | float = 1, **_: Any) -> Tensor:
    (length,), dtype, step = net.result.shape, net.result.dtype, net.tensor(step)
    if not dtype.is_floating_point:
        return (net.arange(length) * step.to(torch.int64) + start.to(torch.int64)).to(dtype)
    if start.value is None or step.value is None or length.max > _LONGEST_TABLE:
        return net.arange(length, torch.float32) * step + start
    # PyTorch steps in float64, which only a table can match.
    table = torch.arange(length.max, dtype=torch.float64) * step.value + start.value
    return net.constant(table.to(dtype)).slice(0, 0, length)


@converter(prims.iota.default)
def iota(net: Network, length: Tensor, *, start: Tensor, step: Tensor, **_: Any) -> Tensor:
    return arange(net, start, length, step)


@converter(aten.linspace.default, aten.linspace.Tensor_Tensor)
@converter(aten.linspace.Tensor_Scalar, aten.linspace.Scalar_Tensor)
def linspace(net: Network, start: Tensor, end: Tensor, steps: Size, **_: Any) -> Tensor:
    """Steps from the nearer end, so that both ends are met exactly."""
    if not net.result.dtype.is_floating_point:
        raise Unsupported("PyTorch truncates its steps from float64, which TensorRT lacks")
    start, end, gaps = start.widened(), end.widened(), (steps - 1).at_least(1)
    step, taken = (end - start) / gaps, net.arange(steps, torch.float32)
    return net.where(taken * 2 < gaps, start + step * taken, end - step * (gaps - taken))


@converter(aten.logspace.default, aten.logspace.Tensor_Tensor)
@converter(aten.logspace.Tensor_Scalar, aten.logspace.Scalar_Tensor)
def logspace(
    net: Network, start: Tensor, end: Tensor, steps: Size, base: Tensor, **_: Any
) -> Tensor:
    return float_power(base.widened(), linspace(net, start, end, steps))


@converter(aten.eye.default, aten.eye.m)
def eye(net: Network, *_: Any, **__: Any) -> Tensor:
    rows, columns = net.result.shape
    return net.arange(rows).unsqueeze(1).eq(net.arange(columns)).to(net.result.dtype)
