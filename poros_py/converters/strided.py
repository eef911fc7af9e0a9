"""Ops that walk a tensor in strides: windows, diagonals and triangles."""

import torch

from poros_py.converters.scatter_duplicates import scattered
from poros_py.converters.slicing import overwritten
from poros_py.network import Network, Size, Tensor, converter

aten = torch.ops.aten


@converter(aten.as_strided.default, aten.as_strided_copy.default)
def as_strided(
    net: Network, storage: Tensor, shape: list[Size], strides: list[Size], offset: Size
) -> Tensor:
    return net.gather(storage.flatten(), 0, _addresses(net, shape, strides, offset))


@converter(aten.as_strided_scatter.default)
def as_strided_scatter(
    net: Network,
    storage: Tensor,
    source: Tensor,
    shape: list[Size],
    strides: list[Size],
    offset: Size,
) -> Tensor:
    addresses = _addresses(net, shape, strides, offset).flatten()
    written = scattered(storage.flatten(), 0, addresses, source.to(storage.dtype).flatten())
    return written.reshape(storage.shape)


def _addresses(net: Network, shape: list[Size], strides: list[Size], offset: Size) -> Tensor:
    addresses = net.tensor(offset).to(torch.int64)
    for size, stride in zip(shape, strides, strict=True):
        addresses = addresses.unsqueeze(-1) + net.arange(size) * stride
    return addresses


@converter(aten.unfold.default, aten.unfold_copy.default)
def unfold(net: Network, x: Tensor, dim: int, length: Size, step: Size) -> Tensor:
    if not x.ndim:
        return x.reshape(net.result.shape)
    axis = x.axis(dim)
    addresses = _addresses(net, [net.result.shape[axis], length], [step, Size(1)], Size(0))
    return net.gather(x, axis, addresses).movedim(axis + 1, -1)


@converter(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(net: Network, x: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    start, step = _diagonal_walk(x.shape[columns], offset)
    matrices = x.permute(_matrices_last(x, rows, columns))
    return matrices.flatten(-2).slice(-1, start, net.result.shape[-1], step)


@converter(aten.diagonal_scatter.default)
def diagonal_scatter(
    net: Network, x: Tensor, source: Tensor, offset: int, rows: int, columns: int
) -> Tensor:
    order = _matrices_last(x, rows, columns)
    matrices = x.permute(order)
    flat = overwritten(matrices.flatten(-2), source, -1, *_diagonal_walk(x.shape[columns], offset))
    return flat.reshape(matrices.shape).permute([order.index(axis) for axis in range(x.ndim)])


@converter(aten.diag_embed.default)
def diag_embed(net: Network, x: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    return diagonal_scatter(net, net.full(net.result.shape, 0, x.dtype), x, offset, rows, columns)


def _matrices_last(x: Tensor, rows: int, columns: int) -> list[int]:
    last = [x.axis(rows), x.axis(columns)]
    return [axis for axis in range(x.ndim) if axis not in last] + last


def _diagonal_walk(width: Size, offset: int) -> tuple[Size, Size]:
    """The start and the step of a diagonal in a flattened matrix."""
    return Size(offset) if offset >= 0 else width * -offset, width + 1


@converter(aten.tril.default)
def tril(net: Network, x: Tensor, offset: Size) -> Tensor:
    return net.where(_diagonal_numbers(x) > offset, False, x)


@converter(aten.triu.default)
def triu(net: Network, x: Tensor, offset: Size) -> Tensor:
    return net.where(_diagonal_numbers(x) < offset, False, x)


def _diagonal_numbers(x: Tensor) -> Tensor:
    rows, columns = (x.net.arange(size, torch.int32) for size in x.shape[-2:])
    return columns - rows.unsqueeze(1)
