"""Layers that rearrange, cut and join tensors."""

import torch
from torch import Tensor

from poros_py.network.records import Layer
from poros_py.simulator.layers.common import Fault, along, evaluates, pad, setting


@evaluates("SHUFFLE")
def shuffle(layer: Layer, x: Tensor, sizes: Tensor | None = None) -> Tensor:
    x = x.permute(layer["first_transpose"][: x.ndim])
    dims = setting(layer, "reshape_dims", sizes)
    if dims is not None:
        if layer["zero_is_placeholder"]:
            dims = [size or x.shape[axis] for axis, size in enumerate(dims)]
        x = x.reshape(dims)
    return x.permute(layer["second_transpose"][: x.ndim])


@evaluates("SQUEEZE")
def squeeze(layer: Layer, x: Tensor, axes: Tensor) -> Tensor:
    dropped = axes.flatten().tolist()
    if any(x.shape[axis] != 1 for axis in dropped):
        raise Fault(f"axes {dropped} of {list(x.shape)} are not all of size 1")
    return x.squeeze(dropped)


@evaluates("UNSQUEEZE")
def unsqueeze(layer: Layer, x: Tensor, axes: Tensor) -> Tensor:
    for axis in sorted((axes.flatten() % max(x.ndim + axes.numel(), 1)).tolist()):
        x = x.unsqueeze(axis)
    return x


@evaluates("CONCATENATION")
def concatenation(layer: Layer, *parts: Tensor) -> Tensor:
    return torch.cat(parts, layer["axis"])


@evaluates("PADDING")
def padding(layer: Layer, x: Tensor) -> Tensor:
    return pad(x, layer["pre_padding_nd"], layer["post_padding_nd"])


@evaluates("SLICE")
def slice_(
    layer: Layer,
    x: Tensor,
    starts: Tensor | None = None,
    sizes: Tensor | None = None,
    strides: Tensor | None = None,
    fill: Tensor | None = None,
    axes: Tensor | None = None,
) -> Tensor:
    sliced = setting(layer, "axes", axes) or range(x.ndim)
    for axis, start, size, stride in zip(
        sliced,
        setting(layer, "start", starts),
        setting(layer, "shape", sizes),
        setting(layer, "stride", strides),
        strict=False,  # TensorRT has checked the lengths.
    ):
        if size < 0:
            raise Fault(f"the size on axis {axis} is {size}")
        x = _slice_axis(x, axis % x.ndim, start, size, stride, layer["mode"], fill)
    return x


def _slice_axis(
    x: Tensor, axis: int, start: int, size: int, stride: int, mode: str, fill: Tensor | None
) -> Tensor:
    length, last = x.shape[axis], start + (size - 1) * stride
    shape = [*x.shape[:axis], size, *x.shape[axis + 1 :]]
    if size == 0:
        return x.new_empty(shape)
    in_bounds = 0 <= start < length and 0 <= last < length
    if in_bounds and stride >= 0:  # A view, which matters for broadcasts and large weights.
        window = (slice(None),) * axis + (slice(start, last + 1, stride or 1),)
        return x[window].expand(shape)
    index = start + torch.arange(size) * stride
    if in_bounds:
        return x.index_select(axis, index)
    if mode == "FILL":
        value = x.new_zeros(()) if fill is None else fill.reshape(()).to(x.dtype)
        if length == 0:
            return value.expand(shape)
        nearest = index.clamp(0, length - 1)
        inside = along(nearest == index, axis, x.ndim)
        return torch.where(inside, x.index_select(axis, nearest), value)
    if mode == "STRICT_BOUNDS" or length == 0:
        raise Fault(f"elements {start} to {last} are out of bounds on axis {axis}, of {length}")
    if mode == "WRAP":
        return x.index_select(axis, index % length)
    if mode == "CLAMP":
        return x.index_select(axis, index.clamp(0, length - 1))
    period = max(2 * length - 2, 1)
    return x.index_select(axis, torch.minimum(index % period, -index % period))
