"""Running sums, products and extremes along an axis."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from poros_py.converters.powers import logaddexp
from poros_py.converters.reductions import accumulable, positions
from poros_py.network import Network, Tensor, converter, trt

aten = torch.ops.aten

Combination = Callable[[Tensor, Tensor], Tensor]


def running_sum(x: Tensor, dim: int) -> Tensor:
    """A cumulative sum in the tensor's own dtype: widen fp16 or bf16 first."""
    if x.ndim == 0:
        return x
    axis = x.net.constant(x.axis(dim), torch.int32)
    return x.net.add(
        "cumulative", x, axis, trt.CumulativeOperation.SUM, False, False, shape=x.shape
    )


def earlier(x: Tensor, dim: int, distance: int) -> Tensor:
    """At each place, the element that lies so far before it, or else the first."""
    starts = [-distance if axis == x.axis(dim) else 0 for axis in range(x.ndim)]
    return x.net.slice(x, starts, x.shape, [1] * x.ndim, trt.SampleMode.CLAMP)


def scan(x: Tensor, dim: int, combine: Combination) -> Tensor:
    """An inclusive scan with any associative op.

    TensorRT accumulates sums only. Each step here doubles the run that an element covers.
    """
    length = x.shape[dim].max if x.ndim else 1
    for step in range((length - 1).bit_length()):
        combined = combine(earlier(x, dim, 2**step), x)
        x = x.net.where(positions(x, dim) < 2**step, x, combined)
    return x


@converter(aten.cumsum.default)
def cumsum(net: Network, x: Tensor, dim: int, **_: Any) -> Tensor:
    x = accumulable(net, x)
    return scan(x, dim, operator.or_) if x.dtype == torch.bool else running_sum(x, dim)


@converter(aten.cumprod.default)
def cumprod(net: Network, x: Tensor, dim: int, **_: Any) -> Tensor:
    return scan(accumulable(net, x), dim, operator.mul)


def _running_extreme(x: Tensor, dim: int, choose: Combination) -> tuple[Tensor, Tensor]:
    """The running maximum or minimum, and its index: that of the last of equals."""
    values = scan(x, dim, choose)
    records = x.net.where(x.eq(values) | x.isnan(), positions(x, dim), 0)
    return values, scan(records, dim, Tensor.maximum).to(torch.int64)


@converter(aten.cummax.default)
def cummax(net: Network, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _running_extreme(x, dim, Tensor.maximum)


@converter(aten.cummin.default)
def cummin(net: Network, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _running_extreme(x, dim, Tensor.minimum)


@converter(aten.logcumsumexp.default)
def logcumsumexp(net: Network, x: Tensor, dim: int) -> Tensor:
    return scan(x.widened(), dim, functools.partial(logaddexp, net))
