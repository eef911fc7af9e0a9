"""Layers that sample between elements. Coordinates are float32, as in a GPU kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from poros_py.network.records import Layer
from poros_py.simulator.layers.common import Fault, along, evaluates, setting

_GRID_INTERPOLATIONS = {"NEAREST": "nearest", "LINEAR": "bilinear", "CUBIC": "bicubic"}
_GRID_BORDERS = {"FILL": "zeros", "CLAMP": "border", "REFLECT": "reflection"}


@evaluates("RESIZE", in_float32=True)
def resize(layer: Layer, x: Tensor, sizes: Tensor | None = None) -> Tensor:
    shape = setting(layer, "shape", sizes)
    if not shape:  # TensorRT multiplies in float32: 10 times 0.7 is 7, where float64 gives 6.
        scales = torch.tensor(layer["scales"], dtype=torch.float32)
        shape = (torch.tensor(x.shape) * scales).long().tolist()
    innermost = 2 if layer["resize_mode"] == "CUBIC" else 3
    if tuple(shape[:-innermost]) != x.shape[:-innermost]:
        raise Fault(f"only the last {innermost} axes may change: {list(x.shape)} to {list(shape)}")
    if 0 in shape:
        return x.new_empty(shape)
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
            x = _resize_axis(layer, x, axis, _coordinates(layer, x.shape[axis], size))
    return x


def _coordinates(layer: Layer, length: int, size: int) -> Tensor:
    """Where each of `size` results lies among `length` elements."""
    index, transformation = (
        torch.arange(size, dtype=torch.float32),
        layer["coordinate_transformation"],
    )
    if size == 1 and layer["selector_for_single_pixel"] == "UPPER":
        return index
    if transformation == "ALIGN_CORNERS":
        return index * ((length - 1) / max(size - 1, 1))
    if transformation == "HALF_PIXEL":
        return (index + 0.5) * (length / size) - 0.5
    return index * (length / size)


def _resize_axis(layer: Layer, x: Tensor, axis: int, coordinates: Tensor) -> Tensor:
    last = x.shape[axis] - 1
    if layer["resize_mode"] == "NEAREST":
        nearest = _round(coordinates, layer["nearest_rounding"])
        return x.index_select(axis, nearest.long().clamp(0, last))
    if layer["resize_mode"] == "LINEAR":
        coordinates = coordinates.clamp(0, last)
        taps = coordinates.floor() + torch.arange(2)[:, None]
        weights = 1 - (taps - coordinates).abs()
    else:
        taps = coordinates.floor() + torch.arange(-1, 3)[:, None]
        weights = _cubic((taps - coordinates).abs(), layer["cubic_coeff"])
        if layer["exclude_outside"]:
            weights = weights * ((taps >= 0) & (taps <= last))
            weights = weights / weights.sum(0)
    terms = [
        x.index_select(axis, tap) * along(weight, axis, x.ndim)
        for tap, weight in zip(taps.long().clamp(0, last), weights, strict=True)
    ]
    return sum(terms[1:], terms[0])


def _round(coordinates: Tensor, rounding: str) -> Tensor:
    if rounding == "HALF_UP":
        return (coordinates + 0.5).floor()
    if rounding == "HALF_DOWN":
        return (coordinates - 0.5).ceil()
    return coordinates.floor() if rounding == "FLOOR" else coordinates.ceil()


def _cubic(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return torch.where(distance <= 1, near, far)


@evaluates("GRID_SAMPLE", in_float32=True)
def grid_sample(layer: Layer, x: Tensor, grid: Tensor) -> Tensor:
    """Samples at a grid's points.

    TensorRT implements ONNX's GridSample, which takes its definition from PyTorch's.
    """
    if layer["sample_mode"] not in _GRID_BORDERS:
        raise Fault(f"a grid sample has no {layer['sample_mode']} mode")
    mode = _GRID_INTERPOLATIONS[layer["interpolation_mode"]]
    return F.grid_sample(x, grid, mode, _GRID_BORDERS[layer["sample_mode"]], layer["align_corners"])
