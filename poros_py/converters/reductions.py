"""Sums, moments, norms and extremes over axes. fp16 and bf16 are accumulated in float32."""

import math
from typing import Any

import torch

from poros_py.converters.powers import raised
from poros_py.network import Network, Reduction, Size, Tensor, converter
from poros_py.network.tensor import Axes

aten, prims = torch.ops.aten, torch.ops.prims

Dims = list[int] | int | None


def _axes(dims: Dims) -> Axes:
    """The axes to reduce. To most reductions, an empty list means every axis."""
    return None if dims == [] else dims


def accumulable(net: Network, x: Tensor) -> Tensor:
    """`x` cast to the result's dtype, then to the one that PyTorch accumulates that in."""
    x = x.to(net.result.dtype)
    return x.widened() if x.dtype.is_floating_point else x


@converter(aten.sum.default, aten.sum.dim_IntList)
def total(net: Network, x: Tensor, dims: Dims = None, keepdim: bool = False, **_: Any) -> Tensor:
    x = accumulable(net, x)
    return (x.amax if x.dtype == torch.bool else x.sum)(_axes(dims), keepdim)


@converter(aten.nansum.default)
def nansum(net: Network, x: Tensor, dims: Dims, keepdim: bool, **_: Any) -> Tensor:
    numbers = net.where(x.isnan(), 0.0, x) if x.dtype.is_floating_point else x
    return total(net, numbers, dims, keepdim)


@converter(aten.mean.default, aten.mean.dim)
def mean(net: Network, x: Tensor, dims: Dims = None, keepdim: bool = False, **_: Any) -> Tensor:
    return x.widened().mean(_axes(dims), keepdim)


@converter(aten.prod.default, aten.prod.dim_int)
def product(net: Network, x: Tensor, dim: Dims = None, keepdim: bool = False, **_: Any) -> Tensor:
    x = accumulable(net, x)
    return net.reduce(Reduction.MIN if x.dtype == torch.bool else Reduction.PROD, x, dim, keepdim)


@converter(aten.any.default, aten.any.dim, aten.any.dims, aten._is_any_true.default)
def any_true(net: Network, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return x.to(torch.bool).amax(dims, keepdim)


@converter(aten.all.default, aten.all.dim, aten.all.dims, aten._is_all_true.default)
def all_true(net: Network, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return x.to(torch.bool).amin(dims, keepdim)


@converter(aten.count_nonzero.default, aten.count_nonzero.dim_IntList)
def count_nonzero(net: Network, x: Tensor, dims: Dims) -> Tensor:
    return total(net, x.to(torch.bool), dims)


def _extreme(x: Tensor, operation: Any, dims: Dims, keepdim: bool) -> Tensor:
    """The maximum or minimum, with the NaN that TensorRT skips (REDUCTION_SKIPS_NAN)."""
    found = x.net.reduce(operation, x, _axes(dims), keepdim)
    if not x.dtype.is_floating_point:
        return found
    return x.net.where(x.isnan().amax(_axes(dims), keepdim), math.nan, found)


@converter(aten.amax.default, aten.max.default)
def amax(net: Network, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return _extreme(x, Reduction.MAX, dims, keepdim)


@converter(aten.amin.default, aten.min.default)
def amin(net: Network, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return _extreme(x, Reduction.MIN, dims, keepdim)


@converter(aten.aminmax.default)
def aminmax(net: Network, x: Tensor, *, dim: int | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    return amin(net, x, dim, keepdim), amax(net, x, dim, keepdim)


def positions(x: Tensor, dim: int) -> Tensor:
    """Each element's int32 index along the axis, in a shape that broadcasts against the tensor."""
    shape = [size if axis == x.axis(dim) else 1 for axis, size in enumerate(x.shape)]
    return x.net.arange(Size.product(shape), torch.int32).reshape(shape)


def first_true(mask: Tensor, dim: int) -> Tensor:
    """The int32 index of the first true element, or else the last, with the axis kept."""
    last = mask.shape[dim] - 1 if mask.ndim else 0
    return mask.net.where(mask, positions(mask, dim), last).amin(dim, keepdim=True)


def _extreme_and_index(x: Tensor, operation: Any, dim: int | None) -> tuple[Tensor, Tensor]:
    """The extreme and its index: the first of equals, which TensorRT's top-k does not promise."""
    x, dim = (x.flatten(), 0) if dim is None else (x, dim)
    value = _extreme(x, operation, dim, keepdim=True)
    hits = x.eq(value) | x.isnan() if x.dtype.is_floating_point else x.eq(value)
    shape = x.net.result.shape
    return value.reshape(shape), first_true(hits, dim).reshape(shape).to(torch.int64)


@converter(aten.max.dim)
def max_along(net: Network, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return _extreme_and_index(x, Reduction.MAX, dim)


@converter(aten.min.dim)
def min_along(net: Network, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return _extreme_and_index(x, Reduction.MIN, dim)


@converter(aten.argmax.default)
def argmax(net: Network, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    return _extreme_and_index(x, Reduction.MAX, dim)[1]


@converter(aten.argmin.default)
def argmin(net: Network, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    return _extreme_and_index(x, Reduction.MIN, dim)[1]


@converter(aten.var_mean.correction)
def var_mean(
    net: Network, x: Tensor, dims: Dims, *, correction: float | None, keepdim: bool
) -> tuple[Tensor, Tensor]:
    """The variance and the mean, in two passes, since a mean of squares would cancel."""
    x, axes = x.widened(), x.axes(_axes(dims))
    centre = x.mean(axes, keepdim=True)
    count = net.tensor(Size.product(x.shape[axis] for axis in axes)).widened()
    freedom = (count - (1 if correction is None else correction)).maximum(0)
    variance = raised(x - centre, 2).sum(axes, keepdim) / freedom
    return variance, centre.reshape(variance.shape)


@converter(aten.std_mean.correction)
def std_mean(
    net: Network, x: Tensor, dims: Dims, *, correction: float | None, keepdim: bool
) -> tuple[Tensor, Tensor]:
    variance, centre = var_mean(net, x, dims, correction=correction, keepdim=keepdim)
    return variance.sqrt(), centre


@converter(aten.var.correction)
def var(net: Network, x: Tensor, dims: Dims, *, correction: float | None, keepdim: bool) -> Tensor:
    return var_mean(net, x, dims, correction=correction, keepdim=keepdim)[0]


@converter(aten.std.correction)
def std(net: Network, x: Tensor, dims: Dims, *, correction: float | None, keepdim: bool) -> Tensor:
    return var(net, x, dims, correction=correction, keepdim=keepdim).sqrt()


@converter(aten.linalg_vector_norm.default, aten.norm.Scalar, aten.norm.ScalarOpt_dim)
@converter(aten.norm.ScalarOpt_dtype, aten.norm.ScalarOpt_dim_dtype)
def vector_norm(
    net: Network, x: Tensor, order: float | None, dims: Dims = None, keepdim: bool = False, **_: Any
) -> Tensor:
    x, order = x.widened(), 2 if order is None else order
    if order == 0:
        return x.to(torch.bool).widened().sum(_axes(dims), keepdim)
    if math.isinf(order):
        return (amax if order > 0 else amin)(net, x.abs(), dims, keepdim)
    powers = raised(x if order == 2 else x.abs(), order)
    return raised(powers.sum(_axes(dims), keepdim), 1 / order)


@converter(aten.logsumexp.default)
def logsumexp(net: Network, x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    x, axes = x.widened(), _axes(dims)
    peak = x.amax(axes, keepdim=True)
    peak = net.where(peak.isinf(), 0.0, peak)
    return (peak + (x - peak).exp().sum(axes, keepdim=True).log()).reshape(net.result.shape)
