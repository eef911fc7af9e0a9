"""Reading by index. An index out of range, for which PyTorch raises, reads 0 in an engine.

TensorRT's gather counts a negative index from the end, and promises nothing of one that does not
fit in 32 bits. So it is given only indices that are in range, and the zeros are put in after it.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from poros_py.graph.types import MASK_DTYPES
from poros_py.network import Network, Size, Tensor, Unsupported, converter, trt

aten = torch.ops.aten


@converter(aten.embedding.default)
def embedding(net: Network, weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    return gather_or_zero(weight, 0, indices)


@converter(aten.index_select.default)
def index_select(net: Network, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return gather_or_zero(x.with_rank(1), dim, index.flatten()).reshape(net.result.shape)


@converter(aten.take.default)
def take(net: Network, x: Tensor, index: Tensor) -> Tensor:
    return gather_or_zero(x.flatten(), 0, from_front(index, x.numel()))


@converter(aten.gather.default)
def gather(net: Network, x: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
    return elements_or_zero(x.with_rank(1), dim, index.with_rank(1)).reshape(index.shape)


@converter(aten.take_along_dim.default)
def take_along_dim(net: Network, x: Tensor, index: Tensor, dim: int | None) -> Tensor:
    """Gathers with a broadcast index.

    Along an axis, PyTorch's kernel wraps every index; its decomposition does not.
    """
    if dim is None:
        return gather_or_zero(x.flatten(), 0, index.flatten())
    size, result = x.shape[dim], net.result
    wrapped = (index - index // size * size).expand(result.shape)
    return gather_elements(x.expand(result.shape_with(dim, size)), dim, wrapped)


def gather_or_zero(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`Network.gather` for an index that the model gives: below 0 or past the end, it reads 0."""
    if (inside := _in_range(index, x.shape[dim])) is None:
        return x.net.gather(x, dim, index)
    picked = x.net.gather(x, dim, x.net.where(inside, index, 0))
    return _or_zero(inside.reshape([*index.shape, *[1] * (x.ndim - 1 - x.axis(dim))]), picked)


def elements_or_zero(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`gather_elements` for an index that the model gives."""
    if (inside := _in_range(index, x.shape[dim])) is None:
        return gather_elements(x, dim, index)
    return _or_zero(inside, gather_elements(x, dim, x.net.where(inside, index, 0)))


def _in_range(index: Tensor, size: Size) -> Tensor | None:
    """Whether each index is from 0 to below the size. None if all are known to be."""
    if index.value is not None and bool(((index.value >= 0) & (index.value < size.min)).all()):
        return None
    return (index > -1) & (index < size)


def _or_zero(inside: Tensor, x: Tensor) -> Tensor:
    return inside & x if x.dtype == torch.bool else x.net.where(inside, x, 0)


def gather_elements(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`torch.gather` for indices in range. The index may be smaller than `x` along any axis."""
    x = leading_part(x, index.shape_with(dim, x.shape[dim]))
    mode = trt.GatherMode.ELEMENT
    return x.net.add("gather_v2", x, index, mode, shape=index.shape, axis=x.axis(dim))


def leading_part(x: Tensor, shape: Sequence[Size | int]) -> Tensor:
    return x.net.slice(x, [0] * x.ndim, shape, [1] * x.ndim)


@converter(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(net: Network, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    picked = Selection.of(x, indices)
    return gather_or_zero(picked.merged(), picked.axis, picked.index)


@dataclasses.dataclass
class Selection:
    """What `x[indices]` picks, as one index into one axis that merges the indexed ones."""

    x: Tensor
    """With an axis of size 1 for each 0-d mask."""
    axes: list[int]
    index: Tensor
    """Out of range wherever the index of any one axis is."""

    @staticmethod
    def of(x: Tensor, indices: Sequence[Tensor | None]) -> "Selection":
        by_axis: list[Tensor | None] = []
        for each in indices:
            if each is None or each.dtype not in MASK_DTYPES:
                by_axis.append(each)
                continue
            if each.value is None:
                raise Unsupported("how many elements a mask picks depends on its values")
            x = x if each.ndim else x.unsqueeze(len(by_axis))
            by_axis.extend(map(x.net.constant, each.value.nonzero(as_tuple=True)))
        given = {axis: each for axis, each in enumerate(by_axis) if each is not None}
        parts = [(from_front(each, x.shape[axis]), x.shape[axis]) for axis, each in given.items()]
        (merged, _), *others = parts
        for part, size in others:
            merged = merged.to(torch.int64) * size + part
        tests = [each for each in itertools.starmap(_in_range, parts) if each is not None]
        if others and tests:
            merged = x.net.where(functools.reduce(operator.and_, tests), merged, -1)
        return Selection(x, list(given), merged)

    @property
    def axis(self) -> int:
        """Where the merged axis lies. Indexed axes that are not adjacent move to the front."""
        return self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0

    def merged(self) -> Tensor:
        return self.x.permute(self._order()).flatten(self.axis, self.axis + len(self.axes) - 1)

    def restored(self, merged: Tensor) -> Tensor:
        order = self._order()
        split = merged.reshape([self.x.shape[axis] for axis in order])
        return split.permute([order.index(axis) for axis in range(len(order))])

    def _order(self) -> list[int]:
        rest = [axis for axis in range(self.x.ndim) if axis not in self.axes]
        return rest[: self.axis] + self.axes + rest[self.axis :]


def from_front(index: Tensor, size: Size) -> Tensor:
    """The index, with the size added where it is negative."""
    net = index.net
    if index.value is not None and (size.is_static or bool((index.value >= 0).all())):
        return net.constant(torch.where(index.value < 0, index.value + size.max, index.value))
    return net.where(index < 0, index + size, index)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """The vector, shaped to broadcast along one axis of a tensor of this rank."""
    return vector.reshape([vector.numel() if each == axis % rank else 1 for each in range(rank)])
