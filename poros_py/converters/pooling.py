"""Max, average and adaptive pooling, in one to three dimensions.

TensorRT's pooling layer serves where it is sure to agree. Its way of rounding up differs from
PyTorch's, and it has no dilation, indices or uneven windows: those are gathered tap by tap.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from poros_py.graph.types import HALF_DTYPES
from poros_py.network import Network, Size, Tensor, Unsupported, converter, trt

aten = torch.ops.aten

MAX_WINDOW_VOLUME = 99_999
MAX_SLICES = 9

Maxima = Tensor | tuple[Tensor, Tensor | None]


class Axis(NamedTuple):
    """Windows of one size that slide along an axis."""

    size: Size
    windows: Size
    window: Size
    stride: Size
    padding: int

    @property
    def overhang(self) -> Size:
        """How far the last window reaches past the input."""
        return (self.windows - 1) * self.stride + self.window - self.padding - self.size

    def starts(self, net: Network) -> Tensor:
        return net.arange(self.windows) * self.stride - self.padding


class Taps(NamedTuple):
    """A row for each window: the positions that it reads, and which of them count."""

    positions: Tensor
    inside: Tensor


@converter(aten.max_pool1d.default, aten.max_pool1d_with_indices.default)
@converter(aten.max_pool2d.default, aten.max_pool2d_with_indices.default)
@converter(aten.max_pool3d.default, aten.max_pool3d_with_indices.default)
def max_pool(
    net: Network,
    x: Tensor,
    window: list[Size],
    stride: list[Size],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> Maxima:
    axes = _axes(net, x, window, stride, padding)
    if _wants_indices(net) or max(dilation) > 1 or not _layer_takes(x, axes):
        taps = [_sliding_taps(net, *each) for each in zip(axes, dilation, strict=True)]
        return _gathered_max(net, x, taps)
    if (
        x.dtype in HALF_DTYPES
        and x.ndim == 4
        and len(axes) == 2
        and Size.product(window) <= MAX_SLICES
    ):
        result = _max_of_slices(net, x, axes)
        return result if len(net.results) == 1 else (result, None)
    after = [
        min(max(axis.overhang.max, 0), int(axis.window) - 1) if ceil_mode else axis.padding
        for axis in axes
    ]
    result = _pooled(net, x, trt.PoolingType.MAX, axes, after)
    has_nan = _pooled(net, x.isnan().to(x.dtype), trt.PoolingType.MAX, axes, after)
    result = net.where(has_nan > 0, math.nan, result)  # POOLING_SKIPS_NAN
    return result if len(net.results) == 1 else (result, None)


@converter(aten.avg_pool1d.default, aten.avg_pool2d.default, aten.avg_pool3d.default)
def avg_pool(
    net: Network,
    x: Tensor,
    window: list[Size],
    stride: list[Size],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None = None,
) -> Tensor:
    if not x.dtype.is_floating_point:
        raise Unsupported("TensorRT averages floats only")
    axes, average = _axes(net, x, window, stride, padding), trt.PoolingType.AVERAGE
    if not _layer_takes(x, axes):
        total = x.widened()
        for dim, axis in enumerate(axes, start=-len(axes)):
            total = _gathered_sum(net, total, dim, _sliding_taps(net, axis, 1))
    elif divisor_override or (ceil_mode and any(a.overhang.max > a.padding for a in axes)):
        after = [max(min(axis.overhang.max, int(axis.window) - 1), axis.padding) for axis in axes]
        padded = net.pad(x.widened(), padding, after, fill=0)
        bare = [axis._replace(padding=0) for axis in axes]
        total = _pooled(net, padded, average, bare, [0] * len(axes)) * Size.product(window)
    elif count_include_pad or not any(padding):
        return _pooled(net, x, average, axes, padding)
    else:  # TensorRT's own count is wrong for some windows (AVERAGE_MISCOUNTS_PADDING).
        total = _pooled(net, x, average, axes, padding).widened() * Size.product(window)
    if divisor_override:
        return total / divisor_override
    counts = net.constant(1)
    for axis in axes:
        margin, starts = axis.padding if count_include_pad else 0, axis.starts(net)
        counted = (starts + axis.window).minimum(axis.size + margin) - starts.maximum(-margin)
        counts = counts.unsqueeze(-1) * counted
    return total / counts


@converter(aten.adaptive_avg_pool1d.default)
@converter(aten.adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d.default)
@converter(aten.adaptive_avg_pool3d.default, aten._adaptive_avg_pool3d.default)
def adaptive_avg_pool(net: Network, x: Tensor, output_size: list[Size]) -> Tensor:
    if not x.dtype.is_floating_point:
        raise Unsupported("TensorRT averages floats only")
    wanted = dict(enumerate(output_size, start=-len(output_size)))
    if all(x.shape[dim].is_always(count) for dim, count in wanted.items()):
        return x
    x = x.widened().mean([dim for dim, count in wanted.items() if count.is_always(1)], True)
    for dim, count in wanted.items():
        size = x.shape[dim]
        if size.is_always(count):
            continue
        if size.is_static and count.is_static and size % count == 0:
            x = x.reshape(x.shape_with(dim, count, size // count)).mean(dim)
        else:
            starts, ends = _adaptive_bounds(net, size, count)
            total = _gathered_sum(net, x, dim, _adaptive_taps(net, size, count))
            x = total / (ends - starts).reshape([count] + [1] * (-dim - 1))
    return x


@converter(aten.adaptive_max_pool1d.default)
@converter(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(net: Network, x: Tensor, output_size: list[Size]) -> Maxima:
    sizes = zip(x.shape[-len(output_size) :], output_size, strict=True)
    return _gathered_max(net, x, [_adaptive_taps(net, size, count) for size, count in sizes])


def _axes(
    net: Network, x: Tensor, window: list[Size], stride: list[Size], padding: list[int]
) -> list[Axis]:
    sizes = (each.shape[-len(window) :] for each in (x, net.result))
    return [Axis(*each) for each in zip(*sizes, window, stride or window, padding, strict=True)]


def _wants_indices(net: Network) -> bool:
    return len(net.results) == 2 and net.results[1] is not None


def _layer_takes(x: Tensor, axes: Sequence[Axis]) -> bool:
    is_fixed = all(axis.window.is_static and axis.stride.is_static for axis in axes)
    volume = Size.product(axis.window for axis in axes)
    return x.dtype.is_floating_point and is_fixed and volume <= MAX_WINDOW_VOLUME


def _pooled(
    net: Network,
    x: Tensor,
    kind: object,
    axes: Sequence[Axis],
    after: Sequence[int],
) -> Tensor:
    """TensorRT's pooling layer, rounding down, with room `after` each axis for all windows."""
    outer, sizes = x.shape[: -len(axes)], x.shape[-len(axes) :]
    found = [
        (size + axis.padding + room - axis.window) // axis.stride + 1
        for size, axis, room in zip(sizes, axes, after, strict=True)
    ]
    # The layer needs a batch axis and at least two spatial ones.
    ones, zeros = ([1], [0]) if len(axes) == 1 else ([], [])
    leading: list[Size | int] = [*[1] * (2 - len(outer)), *outer, *ones]
    if Size.of(leading[1]).is_always(1):
        # One channel is read in place, which fails for a slice (ONE_CHANNEL_SLICE_POOLING_FAILS).
        x = x.materialized()
    result = net.add(
        "pooling_nd",
        x.reshape([*leading, *sizes]),
        kind,
        ones + [int(axis.window) for axis in axes],
        shape=[*leading, *found],
        stride_nd=ones + [int(axis.stride) for axis in axes],
        pre_padding=zeros + [axis.padding for axis in axes],
        post_padding=[*zeros, *after],
        average_count_excludes_padding=False,
    ).reshape([*outer, *found])
    for dim, axis in enumerate(axes, start=-len(axes)):
        result = result.slice(dim, 0, axis.windows)
    return result


def _max_of_slices(net: Network, x: Tensor, axes: Sequence[Axis]) -> Tensor:
    """Max pooling as the maximum of strided slices.

    One fused kernel, as fast as the layer, that keeps NaN. Padding repeats the window's edge.
    """
    last = x.permute([0, 2, 3, 1])  # As convolutions lay fp16 and bf16 out.
    shape = [x.shape[0], *(axis.windows for axis in axes), x.shape[1]]
    steps = [1, *(int(axis.stride) for axis in axes), 1]
    mode = trt.SampleMode.CLAMP if any(a.padding or a.overhang.max > 0 for a in axes) else None
    starts = itertools.product(*(range(-a.padding, int(a.window) - a.padding) for a in axes))
    taps = [net.slice(last, [0, *start, 0], shape, steps, mode) for start in starts]
    return functools.reduce(Tensor.maximum, taps).permute([0, 3, 1, 2])


def _sliding_taps(net: Network, axis: Axis, dilation: int) -> Taps:
    """The taps of sliding windows.

    A window that begins in the padding is read from its first position in the input.
    """
    starts = axis.starts(net).unsqueeze(1)
    first = starts.maximum(starts - starts // dilation * dilation)
    positions = first + net.arange(axis.window) * dilation
    return Taps(positions, positions < (starts + axis.window * dilation).minimum(axis.size))


def _adaptive_bounds(net: Network, size: Size, count: Size) -> tuple[Tensor, Tensor]:
    scaled = net.arange(count) * size
    return scaled // count, (scaled + (size + count - 1)) // count


def _adaptive_taps(net: Network, size: Size, count: Size) -> Taps:
    starts, ends = _adaptive_bounds(net, size, count)
    widest = (size + 2 * count - 2) // count
    positions = starts.unsqueeze(1) + net.arange(widest)
    return Taps(positions, positions < ends.unsqueeze(1))


def _gathered_sum(net: Network, x: Tensor, dim: int, taps: Taps) -> Tensor:
    """Each window's sum along one axis, which is counted from the end."""
    values = net.gather(x, dim, net.where(taps.inside, taps.positions, 0))
    inside = taps.inside.reshape([*taps.inside.shape] + [1] * (-dim - 1))
    return net.where(inside, values, 0.0).sum(dim)


def _gathered_max(net: Network, x: Tensor, taps: Sequence[Taps]) -> Maxima:
    """Each window's maximum, and its index.

    As in PyTorch, the first of equal maxima wins, unless there are NaNs: then the last one.
    """
    if x.dtype == torch.bool:
        raise Unsupported("PyTorch does not pool bools")
    positions, inside = taps[0]
    for size, more in zip(x.shape[x.ndim - len(taps) + 1 :], taps[1:], strict=True):
        positions = _merged(_spread(positions * size) + more.positions.unsqueeze(1))
        inside = _merged(_spread(inside) & more.inside.unsqueeze(1))
    is_float = x.dtype.is_floating_point
    values = net.gather(x.flatten(-len(taps)), -1, net.where(inside, positions, 0))
    values = net.where(inside, values, -math.inf if is_float else torch.iinfo(x.dtype).min)
    positions, peak = positions.to(torch.int32), values.amax(-1, keepdim=True)
    index = net.where(values.eq(peak), positions, torch.iinfo(torch.int32).max).amin(-1, True)
    if is_float:
        last_nan = net.where(values.isnan(), positions, -1).amax(-1, keepdim=True)
        peak, index = (
            net.where(last_nan < 0, peak, math.nan),
            net.where(last_nan < 0, index, last_nan),
        )
    peak = peak.reshape(net.result.shape)
    if len(net.results) == 1:
        return peak
    return peak, index.to(torch.int64).reshape(peak.shape) if _wants_indices(net) else None


def _spread(table: Tensor) -> Tensor:
    """A table of windows by taps, ready to be crossed with the next axis's."""
    return table.reshape([table.shape[0], 1, table.shape[1], 1])


def _merged(crossed: Tensor) -> Tensor:
    return crossed.reshape([Size.product(crossed.shape[:2]), Size.product(crossed.shape[2:])])
