"""`Tensor`'s subscripts, and the methods that take a part of it."""

from collections.abc import Sequence
from typing import Any

import torch

from poros_py.errors import Unsupported
from poros_py.network.size import Size, SizeLike
from poros_py.network.tensor_base import T


def subscript(x: T, index: Any) -> T:
    """Basic indexing: integers, sizes, slices with a positive step, None and an ellipsis."""
    items = list(index) if isinstance(index, tuple) else [index]
    for item in items:
        is_basic = item is None or item is ... or isinstance(item, int | Size | slice)
        if not is_basic or isinstance(item, bool):
            raise TypeError(
                f"a subscript is a {type(item).__name__}; use index_select or masked_fill"
            )
    spare = x.ndim - sum(item is not None and item is not ... for item in items)
    if spare < 0 or sum(item is ... for item in items) > 1:
        raise IndexError(f"too many indices for {x}")
    axis = 0
    for item in items:
        if item is ...:
            axis += spare
        elif item is None:
            x, axis = x.unsqueeze(axis), axis + 1
        elif isinstance(item, slice):
            x, axis = _sliced(x, axis, item), axis + 1
        else:
            x = select(x, axis, item)
    return x


def select(x: T, dim: int, index: SizeLike) -> T:
    size = x.shape[dim]
    place = _from_the_front(index, size)
    if place < 0 or place >= size:
        raise IndexError(f"index {index} is out of range for axis {dim} of {x}")
    return x.slice(dim, place, 1).squeeze(dim)


def index_select(x: T, dim: int, index: T | torch.Tensor | Sequence[int]) -> T:
    """The elements at these places along one axis. A list or a `torch.Tensor` is a constant."""
    given = x.net.constant(index) if isinstance(index, Sequence) else x.net.tensor(index)
    return x.net.gather(x, dim, given.flatten())


def chunk(x: T, chunks: int, dim: int = 0) -> list[T]:
    """Splits as PyTorch does: the last part may be shorter, and there may be fewer."""
    size = x.shape[dim]
    length = (size + chunks - 1) // chunks
    starts = [length * index for index in range(chunks) if length * index < size]
    return [x.slice(dim, start, length.at_most(size - start)) for start in starts]


def flip(x: T, dims: int | Sequence[int]) -> T:
    for axis in x.axes(dims):
        x = x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


def _sliced(x: T, axis: int, span: slice) -> T:
    size, step = x.shape[axis], 1 if span.step is None else span.step
    if step <= 0:
        raise ValueError(f"a slice's step is {step}; use flip for a negative one")
    start, stop = (
        default if given is None else _from_the_front(given, size).at_least(0).at_most(size)
        for given, default in ((span.start, Size(0)), (span.stop, size))
    )
    length = (stop - start + step - 1) // step
    if length.min <= 0:
        raise Unsupported(f"a slice of axis {axis} of {x} can be empty")
    return x.slice(axis, start, length, step)


def _from_the_front(index: SizeLike, size: Size) -> Size:
    return size + index if index < 0 else Size.of(index)
