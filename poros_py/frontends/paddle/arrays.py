"""Tensor arrays: the lists that a Paddle program fills as it runs.

An array is a tuple of values while its length is known. To cross a traced loop or branch it is
packed into tensors.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poros_py.frontends.paddle.values import Index, as_int, as_tensors, is_number
from poros_py.frontends.stand_ins import depends_on_data, same
from poros_py.graph.torch_private import is_recording


class Layout(NamedTuple):
    """What all of an array's elements share. A size is None where they may differ."""

    dtype: torch.dtype
    shape: tuple[Any, ...]

    @classmethod
    def of(cls, x: Tensor) -> "Layout":
        return cls(x.dtype, tuple(None if depends_on_data(size) else size for size in x.shape))

    @property
    def ragged_axis(self) -> int | None:
        axes = [axis for axis, size in enumerate(self.shape) if size is None]
        if len(axes) > 1:
            raise ValueError(
                f"the tensors in a list differ in size on axes {axes}, and only one may; "
                "flatten or pad them before they are appended"
            )
        return axes[0] if axes else None

    def join(self, other: "Layout") -> "Layout":
        if (self.dtype, len(self.shape)) != (other.dtype, len(other.shape)):
            raise ValueError("the tensors in a list differ in dtype or rank; use a list for each")
        sizes = zip(self.shape, other.shape, strict=True)
        return Layout(self.dtype, tuple(a if same(a, b) else None for a, b in sizes))


@dataclass(frozen=True)
class Listed:
    items: tuple[Any, ...] = ()

    @property
    def length(self) -> int:
        return len(self.items)

    def layout(self, device: torch.device) -> Layout | None:
        layouts = [Layout.of(x) for x in self.tensors(device)]
        return reduce(Layout.join, layouts) if layouts else None

    def tensors(self, device: torch.device) -> list[Tensor]:
        if any(item is None for item in self.items):
            raise ValueError("a list has an element that was never set")
        return [as_tensors(item, device) for item in self.items]

    def packed(self, layout: Layout, device: torch.device) -> "Packed":
        tensors, axis = self.tensors(device), layout.ragged_axis
        if axis is None:
            none = torch.zeros((0, *layout.shape), dtype=layout.dtype, device=device)
            return Packed(torch.stack(tensors) if tensors else none)
        shape = [0 if size is None else size for size in layout.shape]
        array = Packed(
            torch.zeros(shape, dtype=layout.dtype, device=device),
            torch.zeros(0, dtype=torch.int64, device=device),
            axis,
        )
        return reduce(Packed.appended, tensors, array)

    def read(self, index: Index, device: torch.device) -> Any:
        if (known := _known(index)) is None:
            return self._for_any_index(device).read(index, device)
        if not -self.length <= known < self.length or self.items[known] is None:
            raise IndexError(f"a list of {self.length} has no element {known}")
        return self.items[known]

    def written(self, index: Index, value: Any, device: torch.device) -> "Array":
        if (known := _known(index)) is None:
            return self._for_any_index(device, value).written(index, value, device)
        items = [*self.items, *[None] * (known + 1 - self.length)]
        items[known] = value
        return Listed(tuple(items))

    def sliced(self, start: Index, end: Index, device: torch.device) -> "Array":
        if None in (bounds := (_known(start), _known(end))):
            return self._for_any_index(device).sliced(start, end, device) if self.items else self
        return Listed(self.items[slice(*bounds)])

    def joined(self, axis: int, stack: bool, device: torch.device) -> tuple[Tensor, Tensor]:
        """The elements as one tensor, and the size of each along the axis."""
        tensors = self.tensors(device)
        if not tensors:
            raise ValueError("its list is empty")
        sizes = [
            _number(x.shape[axis] if x.dim() > max(axis, -1 - axis) else 1, x) for x in tensors
        ]
        return (torch.stack if stack else torch.cat)(tensors, axis), torch.cat(sizes).int()

    def _for_any_index(self, device: torch.device, *more: Any) -> "Packed":
        layout = Listed((*self.items, *more)).layout(device)
        if layout is None:
            raise IndexError("its list is empty")
        return self.packed(layout, device)


@dataclass(frozen=True)
class Packed:
    """The elements stacked or, with `sizes`, concatenated along the axis on which they differ."""

    data: Tensor
    sizes: Tensor | None = None
    axis: int = 0

    @property
    def length(self) -> int:
        return (self.data if self.sizes is None else self.sizes).shape[0]

    def layout(self, device: torch.device) -> Layout:
        if self.sizes is None:
            return Layout(self.data.dtype, Layout.of(self.data).shape[1:])
        shape = list(Layout.of(self.data).shape)
        shape[self.axis] = None
        return Layout(self.data.dtype, tuple(shape))

    def packed(self, layout: Layout, device: torch.device) -> "Packed":
        axis = layout.ragged_axis
        if axis is None or self.sizes is not None:
            return self
        sizes = _number(self.data.shape[axis + 1], self.data).repeat(self.length)
        return Packed(_concatenated(self.data, axis), sizes, axis)

    def appended(self, x: Tensor) -> "Packed":
        if self.sizes is None:
            return Packed(torch.cat([self.data, x[None]]))
        sizes = torch.cat([self.sizes, _number(x.shape[self.axis], x)])
        return Packed(torch.cat([self.data, x], self.axis), sizes, self.axis)

    def read(self, index: Index, device: torch.device) -> Tensor:
        position = self._position(index)
        if self.sizes is None:
            return self.data.index_select(0, position).squeeze(0)
        end = self.sizes.cumsum(0).index_select(0, position)
        return self._between(end - self.sizes.index_select(0, position), end)

    def written(self, index: Index, value: Any, device: torch.device) -> "Array":
        x = as_tensors(value, device)
        array = self.packed(self.layout(device).join(Layout.of(x)), device)
        if same(index, self.length):
            return array.appended(x)
        position = self._position(index)
        if array.sizes is None:
            return Packed(_put(array.data, position, x[None]))
        before = array._between(None, array._offset(position))
        after = array._between(array._offset(position + 1), None)
        sizes = _put(array.sizes, position, _number(x.shape[array.axis], x))
        return Packed(torch.cat([before, x, after], array.axis), sizes, array.axis)

    def sliced(self, start: Index, end: Index, device: torch.device) -> "Array":
        first, last = self._position(start), self._position(end)
        if self.sizes is None:
            return Packed(self._between(first, last))
        data = self._between(self._offset(first), self._offset(last))
        return Packed(data, Packed(self.sizes)._between(first, last), self.axis)

    def joined(self, axis: int, stack: bool, device: torch.device) -> tuple[Tensor, Tensor]:
        rank = self.data.dim() - (self.sizes is None)
        axis %= max(rank + stack, 1)
        if self.sizes is not None and not stack and axis == self.axis:
            return self.data, self.sizes.int()
        stacked = self.data if self.sizes is None else self._stacked(self.sizes)
        sizes = _number(stacked.shape[axis + 1] if axis < rank else 1, stacked).repeat(self.length)
        return stacked.movedim(0, axis) if stack else _concatenated(stacked, axis), sizes.int()

    def _stacked(self, sizes: Tensor) -> Tensor:
        size = as_int(sizes.max())
        require(sizes.min() == size, "the tensors in a list differ in size, and cannot be joined")
        torch._check(size >= 0)
        places = torch.arange(self.length, device=sizes.device)[:, None] * size
        places = places + torch.arange(size, device=sizes.device)
        rows: Tensor = torch.ops.aten.index.Tensor(self.data, [None] * self.axis + [places])
        return rows.movedim(self.axis, 0)

    def _position(self, index: Index) -> Tensor:
        position = (
            index.long().reshape(1) if isinstance(index, Tensor) else _number(index, self.data)
        )
        return torch.where(position < 0, position + self.length, position)

    def _offset(self, position: Tensor) -> Tensor:
        """Where the element at a position starts in the data."""
        assert self.sizes is not None
        return (self.sizes * (torch.arange(self.length, device=position.device) < position)).sum()

    def _between(self, start: Tensor | None, end: Tensor | None) -> Tensor:
        bounds = (None if bound is None else as_int(bound) for bound in (start, end))
        part: Tensor = torch.ops.aten.slice.Tensor(self.data, self.axis, *bounds)
        return part


Array = Listed | Packed


def require(condition: Tensor, message: str) -> None:
    """Raises as the model runs, if the condition is false."""
    torch.ops.aten._assert_scalar(condition.item(), message)


def _known(index: Index) -> int | None:
    return as_int(index) if is_number(index) or not is_recording() else None


def _number(value: int, like: Tensor) -> Tensor:
    return torch.full((1,), value, dtype=torch.int64, device=like.device)


def _concatenated(stacked: Tensor, axis: int) -> Tensor:
    return stacked.movedim(0, axis).contiguous().flatten(axis, axis + 1)


def _put(rows: Tensor, position: Tensor, row: Tensor) -> Tensor:
    """`rows` with one replaced, grown as far as the position."""
    missing = as_int((position + 1 - rows.shape[0]).clamp(min=0))
    torch._check(missing >= 0)
    return torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])]).index_copy(0, position, row)
