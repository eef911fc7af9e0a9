"""Ops that rearrange, repeat or join tensors."""

import functools
from typing import Any

import torch

from poros_py.network import Network, Size, Tensor, Unsupported, converter
from poros_py.network.registry import decomposition

aten, prims = torch.ops.aten, torch.ops.prims

_CATS = (aten.cat.default, aten.concat.default, aten.concatenate.default, prims.cat)


@converter(aten.reshape.default, aten.view.default, aten.view_copy.default, aten.ravel.default)
@converter(aten._unsafe_view.default, aten._reshape_copy.default, aten._reshape_alias.default)
@converter(aten.reshape_as.default, aten.view_as.default)
@converter(aten.flatten.using_ints, aten.unflatten.int)
@converter(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.squeeze_copy)
@converter(aten.unsqueeze.default, aten.unsqueeze_copy.default)
@converter(aten.atleast_1d.default, aten.atleast_2d.default, aten.atleast_3d.default)
@converter(prims.reshape, prims.collapse, prims.collapse_view, prims.split_dim, prims.squeeze)
@converter(prims.view_of, prims.clone, prims.copy_strided)
def reshape(net: Network, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.reshape(net.result.shape)


@converter(aten.permute.default, aten.permute_copy.default, prims.transpose)
def permute(net: Network, x: Tensor, dims: list[int]) -> Tensor:
    return x.permute(dims)


@converter(aten.transpose.int, aten.transpose_copy.int)
@converter(aten.swapaxes.default, aten.swapdims.default)
def transpose(net: Network, x: Tensor, first: int, second: int) -> Tensor:
    return x.transpose(first, second)


@converter(aten.t.default, aten.t_copy.default, aten.numpy_T.default, aten.matrix_H.default)
def reverse_axes(net: Network, x: Tensor) -> Tensor:
    return x.permute(range(x.ndim)[::-1])


@converter(aten.mT.default, aten.mH.default, aten.adjoint.default)
def transpose_matrices(net: Network, x: Tensor) -> Tensor:
    return x.transpose(-2, -1)


@converter(aten.expand.default, aten.expand_copy.default)
@converter(aten.expand_as.default, aten.broadcast_to.default)
def expand(net: Network, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.expand(net.result.shape)


@converter(prims.broadcast_in_dim)
def broadcast_in_dim(net: Network, x: Tensor, shape: list[Size], dims: list[int]) -> Tensor:
    sizes = dict(zip(dims, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]).expand(shape)


@converter(aten.repeat.default, aten.tile.default)
def repeat(net: Network, x: Tensor, repeats: list[Size]) -> Tensor:
    x = x.with_rank(net.result.ndim)
    for axis, count in enumerate(repeats, start=x.ndim - len(repeats)):
        x = _repeated(x, axis, count, whole=True)
    return x


@converter(aten.repeat_interleave.self_int)
def repeat_interleave(net: Network, x: Tensor, count: Size, dim: int | None, **_: Any) -> Tensor:
    x = x.flatten() if dim is None else x.with_rank(1)
    return _repeated(x, x.axis(dim or 0), count, whole=False)


def _repeated(x: Tensor, axis: int, count: Size, *, whole: bool) -> Tensor:
    """`x` with copies of the whole axis, or of each of its elements, side by side."""
    if count.is_always(1):
        return x
    if x.shape[axis].is_always(1):
        return x.expand(x.shape_with(axis, count))
    new = axis if whole else axis + 1
    x = x.unsqueeze(new)
    return x.expand(x.shape_with(new, count)).flatten(axis, axis + 1)


@converter(*_CATS)
def cat(net: Network, tensors: list[Tensor], dim: int) -> Tensor:
    if any(each.numel().is_always(0) for each in tensors):
        raise Unsupported("an operand is empty")
    return net.concat([each.to(net.result.dtype) for each in tensors], dim)


@decomposition(*_CATS)
def cat_without_empties(tensors: list[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """Concatenates the tensors that are not empty.

    An empty tensor, of whatever rank, has a say in the dtype alone; so nothing need make it.
    """
    dtype = functools.reduce(torch.promote_types, (each.dtype for each in tensors))
    return torch.cat([each.to(dtype) for each in tensors if each.numel() > 0], dim)


@converter(aten.stack.default)
def stack(net: Network, tensors: list[Tensor], dim: int) -> Tensor:
    return cat(net, [each.unsqueeze(dim) for each in tensors], dim)


@converter(aten.flip.default, prims.rev)
def flip(net: Network, x: Tensor, dims: list[int]) -> Tensor:
    axes = x.axes(dims)
    starts = [size - 1 if axis in axes else 0 for axis, size in enumerate(x.shape)]
    return net.slice(x, starts, x.shape, [-1 if axis in axes else 1 for axis in range(x.ndim)])


@converter(aten.roll.default)
def roll(net: Network, x: Tensor, shifts: list[Size], dims: list[int]) -> Tensor:
    rolled = x.with_rank(1) if dims else x.flatten()
    for shift, dim in zip(shifts, dims or [0], strict=True):
        size = rolled.shape[dim]
        start = -shift % size
        if not start.is_static:
            rolled = net.concat([rolled, rolled], dim).slice(dim, start, size)
        elif start:
            parts = [rolled.slice(dim, start, size - start), rolled.slice(dim, 0, start)]
            rolled = net.concat(parts, dim)
    return rolled.reshape(x.shape)


@converter(aten.pixel_shuffle.default)
def pixel_shuffle(net: Network, x: Tensor, factor: int) -> Tensor:
    blocks = x.reshape([Size.product(net.result.shape[:-2]), factor, factor, *x.shape[-2:]])
    return blocks.permute([0, 3, 1, 4, 2]).reshape(net.result.shape)


@converter(aten.pixel_unshuffle.default)
def pixel_unshuffle(net: Network, x: Tensor, factor: int) -> Tensor:
    height, width = net.result.shape[-2:]
    blocks = x.reshape([Size.product(x.shape[:-2]), height, factor, width, factor])
    return blocks.permute([0, 2, 4, 1, 3]).reshape(net.result.shape)


@converter(aten.channel_shuffle.default, aten.native_channel_shuffle.default)
def channel_shuffle(net: Network, x: Tensor, groups: Size) -> Tensor:
    return x.reshape(x.shape_with(1, groups, x.shape[1] // groups)).transpose(1, 2).flatten(1, 2)
