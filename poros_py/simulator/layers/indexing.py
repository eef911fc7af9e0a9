"""Layers that read or write at positions given by a tensor."""

import torch
from torch import Tensor

from poros_py.network.records import DYNAMIC, Layer
from poros_py.simulator.layers.common import Fault, along, evaluates


@evaluates("GATHER")
def gather(layer: Layer, x: Tensor, indices: Tensor) -> Tensor:
    axis, batch_rank = layer["axis"], layer["num_elementwise_dims"]
    if layer["mode"] == "ND":
        if x.shape[:batch_rank] != indices.shape[:batch_rank]:
            raise Fault(f"{list(x.shape)} and {list(indices.shape)} differ in a leading size")
        batches = _positions(indices[..., 0])[:batch_rank]
        return _read(layer, x, [*batches, *indices.unbind(-1)])
    if layer["mode"] == "ELEMENT":
        return _read(layer, x, _element_coordinates(x, indices, axis))
    if batch_rank:  # One batch axis, on which either side may broadcast.
        x = x.expand(len(indices) if len(x) == 1 else -1, *x.shape[1:])
    # Each axis up to the gathered one gets a coordinate, laid out as the result's axes are.
    rank = axis + indices.ndim - batch_rank
    leading = [along(torch.arange(x.shape[before]), before, rank) for before in range(axis)]
    spread = (*indices.shape[:batch_rank], *[1] * (axis - batch_rank), *indices.shape[batch_rank:])
    return _read(layer, x, [*leading, indices.reshape(spread)])


@evaluates("SCATTER")
def scatter(layer: Layer, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    if layer["mode"] == "ND":
        coordinates = list(indices.unbind(-1))
        expected = indices.shape[:-1] + x.shape[len(coordinates) :]
    else:
        coordinates = _element_coordinates(x, indices, layer["axis"] % x.ndim)
        expected = indices.shape
    if updates.shape != expected:
        raise Fault(f"the updates are {list(updates.shape)}, not {list(expected)}")
    coordinates, inside = _resolve(layer, x, coordinates)
    if not inside.all():
        raise Fault(f"an index is out of range for {list(x.shape)}, which is undefined")
    result = x.index_put(tuple(coordinates), updates)
    written = result[tuple(coordinates)]
    if not ((written == updates) | (written.isnan() & updates.isnan())).all():
        raise Fault("different values are written to one element, which is undefined")
    return result


def _positions(x: Tensor) -> list[Tensor]:
    return [along(torch.arange(size), axis, x.ndim) for axis, size in enumerate(x.shape)]


def _element_coordinates(x: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    if any(indices.shape[other] > x.shape[other] for other in range(x.ndim) if other != axis):
        raise Fault(f"indices of {list(indices.shape)} reach beyond data of {list(x.shape)}")
    coordinates = _positions(indices)
    coordinates[axis] = indices
    return coordinates


def _resolve(layer: Layer, x: Tensor, coordinates: list[Tensor]) -> tuple[list[Tensor], Tensor]:
    """Coordinates on the leading axes, counted from the front, and where all are in range."""
    declared = layer.input_shapes[0] or ()
    resolved, inside = [], torch.tensor(True)
    for axis, coordinate in enumerate(coordinates):
        index, length = coordinate.long(), x.shape[axis]
        if declared[axis] == DYNAMIC and (index < 0).any():
            raise Fault(f"a negative index on dynamic axis {axis} is undefined; add the size first")
        inside = inside & (index >= -length) & (index < length)
        resolved.append(index % max(length, 1))
    return resolved, inside


def _read(layer: Layer, x: Tensor, coordinates: list[Tensor]) -> Tensor:
    """Out of range, TensorRT documents a zero."""
    coordinates, inside = _resolve(layer, x, coordinates)
    trailing = x.shape[len(coordinates) :]
    if x.numel() == 0:
        return x.new_zeros(inside.shape + trailing)
    result = x[tuple(coordinates)]
    if inside.all():
        return result
    return result.masked_fill(~inside.reshape(*inside.shape, *[1] * len(trailing)), 0)


@evaluates("ONE_HOT")
def one_hot(layer: Layer, indices: Tensor, values: Tensor, depth: Tensor) -> Tensor:
    classes = int(depth)
    if classes <= 0:
        raise Fault(f"the depth is {classes}")
    hot = torch.where(indices < 0, indices + classes, indices)[..., None] == torch.arange(classes)
    return torch.where(hot, values[1], values[0]).movedim(-1, layer["axis"])


@evaluates("REVERSE_SEQUENCE")
def reverse_sequence(layer: Layer, x: Tensor, lengths: Tensor) -> Tensor:
    axis = layer["sequence_axis"]
    if ((lengths < 0) | (lengths > x.shape[axis])).any():
        raise Fault(f"a length is out of range for an axis of {x.shape[axis]}")
    position, ends = _positions(x)[axis], along(lengths.long(), layer["batch_axis"], x.ndim)
    return x.gather(axis, torch.where(position < ends, ends - 1 - position, position).expand_as(x))


@evaluates("NON_ZERO")
def non_zero(layer: Layer, x: Tensor) -> Tensor:
    return x.nonzero().T.to(layer.dtypes[0])
