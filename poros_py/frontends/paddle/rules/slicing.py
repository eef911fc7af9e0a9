"""Reading and writing slices. Bounds follow Python's rules."""

from typing import NamedTuple

import torch
from torch import Tensor

from poros_py.frontends.paddle.arrays import require
from poros_py.frontends.paddle.registry import paddle_rule
from poros_py.frontends.paddle.values import SUCCESSORS, Index, Known, as_int, as_tensors, is_number
from poros_py.graph.torch_private import is_recording

_OPEN_END = 2**31 - 1


class _Cut(NamedTuple):
    axis: int
    start: Index
    end: Index
    step: int
    is_dropped: bool
    """A dropped axis is indexed by `start` alone: -1 is saved with an end of 0."""

    def bounds(self) -> tuple[int | None, int | None, int]:
        """The slice's bounds: for a negative step, those on the flipped axis."""
        start, end = as_int(self.start), as_int(self.end)
        if self.step < 0:
            start, end = -1 - start, -1 - end
        # Comparing a symbolic size with an open bound would only add a guard.
        return (
            None if is_number(start) and start <= 1 - _OPEN_END else start,
            None if is_number(end) and end >= _OPEN_END - 1 else end,
            abs(self.step),
        )

    def position(self, x: Tensor) -> Tensor:
        """The position on the axis.

        For a position held in a tensor, which need not be read to be used.
        """
        start = torch.as_tensor(self.start).to(torch.int64).reshape(1)
        return torch.where(start < 0, start + x.shape[self.axis], start)

    @property
    def is_one_row(self) -> bool:
        """Whether it is `i : i + 1` in a trace. That gets a size of 1, which can broadcast."""
        is_traced = isinstance(self.end, Tensor) and self.step == 1 and is_recording()
        return is_traced and not self.is_dropped and SUCCESSORS.get(self.end) is self.start

    def read(self, x: Tensor) -> Tensor:
        if self.is_one_row:
            position = self.position(x)
            inside = position.clamp(0, x.shape[self.axis] - 1)
            message = "a slice [i : i + 1] is empty; keep i inside the axis"
            require((position == inside) & (self.start != -1), message)
            return x.index_select(self.axis, inside)
        if not self.is_dropped:
            x = x.flip(self.axis) if self.step < 0 else x
            part: Tensor = torch.ops.aten.slice(x, self.axis, *self.bounds())
            return part
        if isinstance(self.start, Tensor):
            return x.index_select(self.axis, self.position(x)).squeeze(self.axis)
        return x.select(self.axis, self.start)

    def write(self, x: Tensor, part: Tensor) -> Tensor:
        if self.is_one_row:
            return x.index_copy(self.axis, self.position(x).clamp(0, x.shape[self.axis] - 1), part)
        if self.is_dropped and isinstance(self.start, Tensor):
            return x.index_copy(self.axis, self.position(x), part.unsqueeze(self.axis))
        if self.is_dropped:
            return x.select_scatter(part, self.axis, as_int(self.start))
        if self.step < 0:
            return x.flip(self.axis).slice_scatter(part, self.axis, *self.bounds()).flip(self.axis)
        return x.slice_scatter(part, self.axis, *self.bounds())


def _cuts(
    x: Tensor,
    axes: list[int],
    starts: list[Index],
    ends: list[Index],
    steps: list[int],
    dropped: list[int],
) -> list[_Cut]:
    """Last axis first, so that dropping one does not move the others."""
    cuts = [
        _Cut(axis % x.dim(), start, end, step, axis in dropped or axis % x.dim() in dropped)
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
    ]
    return sorted(cuts, key=lambda cut: -cut.axis)


@paddle_rule("slice")
def slice_(
    x: Tensor, starts: list[Index], ends: list[Index], *, axes: list[int], decrease_axis: list[int]
) -> Tensor:
    for cut in _cuts(x, axes, starts, ends, [1] * len(axes), decrease_axis):
        x = cut.read(x)
    return x


@paddle_rule("strided_slice")
def strided_slice(
    x: Tensor, starts: list[Index], ends: list[Index], steps: list[int], *, axes: list[int]
) -> Tensor:
    for cut in _cuts(x, axes, starts, ends, steps, []):
        x = cut.read(x)
    return x


@paddle_rule("set_value_with_tensor")
def set_value_with_tensor(
    x: Tensor,
    value: Tensor,
    starts: list[Index],
    ends: list[Index],
    steps: list[int],
    *,
    axes: list[int],
    decrease_axes: list[int],
    none_axes: list[int],
) -> Tensor:
    cuts = _cuts(x, axes, starts, ends, steps, decrease_axes)
    parts = [x]
    for cut in cuts:
        parts.append(cut.read(parts[-1]))
    target = parts.pop()
    shape = list(target.shape)
    for axis in sorted(none_axes, reverse=True):
        shape.insert(axis - sum(dropped < axis for dropped in decrease_axes), 1)
    shape = [1] * (value.dim() - len(shape)) + shape
    result = value.to(x.dtype).expand(shape).reshape(target.shape)
    for cut in reversed(cuts):
        result = cut.write(parts.pop(), result)
    return result


@paddle_rule("set_value")
def set_value(
    x: Tensor,
    starts: list[Index],
    ends: list[Index],
    steps: list[int],
    *,
    axes: list[int],
    decrease_axes: list[int],
    none_axes: list[int],
    shape: list[int],
    values: list[float],
) -> Tensor:
    value = as_tensors(Known.of(values, shape, x.dtype), x.device)
    return set_value_with_tensor(
        x, value, starts, ends, steps, axes=axes, decrease_axes=decrease_axes, none_axes=none_axes
    )
