"""Softmax and its logarithm, computed in float32."""

import math
from typing import Any

import torch

from poros_py.network import Network, Tensor, converter

aten = torch.ops.aten


@converter(aten.softmax.int, aten._softmax.default, aten.special_softmax.default)
def softmax(net: Network, x: Tensor, dim: int, *_: Any) -> Tensor:
    from_end = x.axis(dim) - max(x.ndim, 1)
    return net.softmax(_operand(net, x).with_rank(2), from_end).reshape(x.shape)


@converter(aten._safe_softmax.default)
def safe_softmax(net: Network, x: Tensor, dim: int, *_: Any) -> Tensor:
    is_masked = _operand(net, x).eq(-math.inf).amin(dim, keepdim=True)
    return net.where(is_masked, 0.0, softmax(net, x, dim))


@converter(aten.log_softmax.int, aten._log_softmax.default, aten.special_log_softmax.default)
def log_softmax(net: Network, x: Tensor, dim: int, *_: Any, **__: Any) -> Tensor:
    x = _operand(net, x)
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _operand(net: Network, x: Tensor) -> Tensor:
    """`x` in float32, after the cast to `dtype` that PyTorch makes first."""
    return x.to(net.result.dtype).widened()
