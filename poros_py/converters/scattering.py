"""The ops that write by index or by mask."""

from typing import Any

import torch

from poros_py.converters.cumulative import running_sum
from poros_py.converters.indexing import (
    Selection,
    along,
    from_front,
    leading_part,
)
from poros_py.converters.scatter_duplicates import scattered
from poros_py.graph.types import MASK_DTYPES
from poros_py.network import Network, Size, Tensor, converter

aten = torch.ops.aten

_OLD_NAMES = {"add": "sum", "multiply": "prod"}


@converter(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(
    net: Network, x: Tensor, dim: int, index: Tensor, source: Tensor, *, reduce: str = ""
) -> Tensor:
    return scatter_reduce(net, x, dim, index, source, _OLD_NAMES.get(reduce))


@converter(aten.scatter_add.default)
def scatter_add(net: Network, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter_reduce(net, x, dim, index, source, "sum")


@converter(aten.scatter_reduce.two)
def scatter_reduce(
    net: Network,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str | None,
    *,
    include_self: bool = True,
) -> Tensor:
    if index.numel().is_always(0):
        return x
    data, index, source = x.with_rank(1), index.with_rank(1), source.to(x.dtype)
    source = leading_part(source, index.shape) if source.ndim else source.expand(index.shape)
    # The index may be smaller than the data along any axis.
    before, full = [0] * index.ndim, data.shape_with(dim, index.shape[dim])
    after = [wanted - size for wanted, size in zip(full, index.shape, strict=True)]
    index, source = net.pad(index, before, after, fill=-1), net.pad(source, before, after, fill=0)
    return scattered(data, data.axis(dim), index, source, reduce, include_self).reshape(x.shape)


@converter(aten.index_copy.default, aten.index_reduce.default)
def index_reduce(
    net: Network,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Tensor:
    """Whole slices of the source go to those of `x` that a vector picks."""
    if index.numel().is_always(0):
        return x
    data, axis = x.with_rank(1), x.axis(dim)
    index, source = along(index.flatten(), axis, data.ndim), source.with_rank(data.ndim)
    source = source.expand(source.shape_with(axis, index.numel()))
    return scattered(data, axis, index, source, reduce, include_self).reshape(x.shape)


@converter(aten.index_add.default)
def index_add(
    net: Network, x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Tensor
) -> Tensor:
    if index.numel().is_always(0):
        return x
    return index_reduce(net, x, dim, index, source * alpha.to(x.dtype), "sum")


@converter(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(net: Network, x: Tensor, dim: int, index: Tensor, value: Tensor) -> Tensor:
    size = x.with_rank(1).shape[dim]
    return index_reduce(net, x, dim, from_front(index, size), value.to(x.dtype))


@converter(aten.put.default)
def put(net: Network, x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    flat = index_put(net, x.flatten(), [index.flatten()], source.flatten(), accumulate)
    return flat.reshape(x.shape)


@converter(aten.index_put.default, aten._unsafe_index_put.default, aten._index_put_impl.default)
def index_put(
    net: Network,
    x: Tensor,
    indices: list[Tensor | None],
    values: Tensor,
    accumulate: bool,
    *_: Any,
) -> Tensor:
    given = [(axis, each) for axis, each in enumerate(indices) if each is not None]
    if len(given) == 1 and given[0][1].dtype in MASK_DTYPES:
        return _put_by_mask(x, *given[0], values.to(x.dtype), accumulate)
    picked = Selection.of(x, indices)
    data, axis, index = picked.merged(), picked.axis, picked.index
    shape = data.shape_with(axis, *index.shape)
    values = _at_rank(values.to(x.dtype), len(shape))
    lanes = [*values.shape[:axis], *values.shape[axis + index.ndim :]]
    source = values.expand([*lanes[:axis], *index.shape, *lanes[axis:]])
    source = source.reshape([*lanes[:axis], index.numel(), *lanes[axis:]])
    result = index_reduce(net, data, axis, index, source, "sum" if accumulate else None)
    return picked.restored(result).reshape(x.shape)


def _put_by_mask(x: Tensor, axis: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    if values.numel().is_always(0):
        return x
    data = x.reshape([*x.shape[:axis], mask.numel(), *x.shape[axis + mask.ndim :]])
    mask, values = mask.to(torch.bool).flatten(), _at_rank(values, data.ndim)
    if not values.shape[axis].is_always(1):
        turn = running_sum(mask.to(torch.int32), 0) - 1
        values = x.net.gather(values, axis, turn.maximum(0).minimum(values.shape[axis] - 1))
    written = data + values if accumulate else values
    return x.net.where(along(mask, axis, data.ndim), written, data).reshape(x.shape)


def _at_rank(values: Tensor, rank: int) -> Tensor:
    """The values at the rank of their place.

    What is assigned may have more axes than its place has, if they are of size 1.
    """
    return values.squeeze(range(values.ndim - rank)).with_rank(rank)


@converter(aten.masked_scatter.default)
def masked_scatter(net: Network, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = net.result.shape
    return _put_by_mask(x.expand(shape), 0, mask.expand(shape), source.flatten(), False)


@converter(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(net: Network, x: Tensor, indices: Tensor, size: list[Size], *_: Any) -> Tensor:
    first = x.ndim - len(size)
    zeros = net.full([*x.shape[:first], Size.product(size)], 0, x.dtype)
    return scattered(zeros, first, indices.flatten(first), x.flatten(first)).reshape(
        net.result.shape
    )
