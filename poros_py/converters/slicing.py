"""Slices of a tensor: reading them, splitting into them, and writing to them."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from poros_py.converters.indexing import along
from poros_py.network import Network, Size, Tensor, Unsupported, converter
from poros_py.network.registry import decomposition
from poros_py.network.slices import position, slice_bound

aten = torch.ops.aten


@converter(aten.slice.Tensor, aten.slice_copy.Tensor)
def slice_(
    net: Network, x: Tensor, dim: int, start: Size | None, end: Size | None, step: Size
) -> Tensor:
    size = x.shape[dim]
    return x.slice(dim, slice_bound(start, size), net.result.shape[dim], step.at_most(size.max))


@converter(aten.narrow.default, aten.narrow_copy.default)
def narrow(net: Network, x: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    return x.slice(dim, position(start, x.shape[dim]), length)


@converter(aten.select.int, aten.select_copy.int)
def select(net: Network, x: Tensor, dim: int, index: Size) -> Tensor:
    return narrow(net, x, dim, index, Size(1)).squeeze(dim)


@converter(aten.split.Tensor, aten.split_copy.Tensor, aten.unsafe_split.Tensor)
def split(net: Network, x: Tensor, length: Size, dim: int) -> list[Tensor | None]:
    return _pieces(net, x, dim, [length * index for index in range(len(net.results))])


@converter(aten.split.sizes, aten.split_with_sizes.default)
@converter(aten.split_with_sizes_copy.default, aten.unsafe_split_with_sizes.default)
def split_with_sizes(net: Network, x: Tensor, lengths: list[Size], dim: int) -> list[Any]:
    return _pieces(net, x, dim, list(itertools.accumulate(lengths[:-1], initial=Size(0))))


@converter(aten.chunk.default, aten.unsafe_chunk.default)
def chunk(net: Network, x: Tensor, chunks: int, dim: int) -> list[Tensor | None]:
    return split(net, x, (x.shape[dim] + chunks - 1) // chunks, dim)


@converter(aten.unbind.int, aten.unbind_copy.int)
def unbind(net: Network, x: Tensor, dim: int) -> list[Tensor | None]:
    return [
        None if wanted is None else select(net, x, dim, Size(index))
        for index, wanted in enumerate(net.results)
    ]


def _pieces(net: Network, x: Tensor, dim: int, starts: Sequence[Size]) -> list[Tensor | None]:
    def piece(start: Size, wanted: Tensor) -> Tensor:
        if wanted.numel().is_always(0):
            return net.constant(torch.empty([int(size) for size in wanted.shape], dtype=x.dtype))
        return x.slice(dim, start, wanted.shape[dim])

    pairs = zip(starts, net.results, strict=True)
    return [None if wanted is None else piece(start, wanted) for start, wanted in pairs]


@converter(aten.slice_scatter.default)
def slice_scatter(
    net: Network,
    x: Tensor,
    source: Tensor,
    dim: int,
    start: Size | None,
    end: Size | None,
    step: Size,
) -> Tensor:
    return overwritten(x, source, dim, slice_bound(start, x.shape[dim]), step)


@converter(aten.select_scatter.default)
def select_scatter(net: Network, x: Tensor, source: Tensor, dim: int, index: Size) -> Tensor:
    return overwritten(x, source.unsqueeze(dim), dim, position(index, x.shape[dim]), Size(1))


@decomposition(aten.slice_scatter.default, aten.diagonal_scatter.default)
def scatter_nothing(x: torch.Tensor, source: torch.Tensor, *_: Any) -> Any:
    """Drops an empty source from the graph, so that nothing need make it."""
    return x.clone() if source.numel() == 0 else NotImplemented


def overwritten(x: Tensor, source: Tensor, dim: int, start: Size, step: Size) -> Tensor:
    """`x` with the source at `start`, `start + step`, ... along an axis."""
    if source.numel().is_always(0):
        raise Unsupported("an operand is empty")
    net, source = x.net, source.to(x.dtype)
    size, length = x.shape[dim], source.shape[dim]
    sides = [(Size(0), start), (start + length, size - start - length)]
    if step.is_always(1) and all(count.min > 0 or count.is_always(0) for _, count in sides):
        before, after = ([x.slice(dim, *side)] if side[1] else [] for side in sides)
        return net.concat([*before, source, *after], dim)
    offset = net.arange(size) - start
    nearest = (offset // step).maximum(0).minimum(length - 1)
    written = along((nearest * step).eq(offset), dim, x.ndim)
    return net.where(written, net.gather(source, dim, nearest), x)
