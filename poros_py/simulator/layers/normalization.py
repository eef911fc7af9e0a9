"""Layers that divide by a statistic of their input."""

from torch import Tensor

from poros_py.network.records import Layer
from poros_py.simulator.layers.common import axes_of, evaluates, pad


@evaluates("SOFTMAX", in_float32=True)
def softmax(layer: Layer, x: Tensor) -> Tensor:
    (axis,) = axes_of(layer["axes"])
    return x.softmax(axis)


@evaluates("NORMALIZATION", in_float32=True)
def normalization(layer: Layer, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    axes, groups = axes_of(layer["axes"]), layer["num_groups"]
    if groups == 1:
        return _standardize(x, axes, layer["epsilon"]) * scale.expand_as(x) + bias.expand_as(x)
    within_group = [2, *(axis + 1 for axis in axes if axis > 1)]
    grouped = _standardize(x.unflatten(1, (groups, -1)), within_group, layer["epsilon"])
    if layer.parameters.get("is_v2"):  # A scale and bias for each channel, not for each group.
        return grouped.flatten(1, 2) * scale + bias
    return (grouped * scale.unsqueeze(2) + bias.unsqueeze(2)).flatten(1, 2)


def _standardize(x: Tensor, axes: list[int], epsilon: float) -> Tensor:
    centred = x - x.mean(axes, keepdim=True)
    return centred / (centred.square().mean(axes, keepdim=True) + epsilon).sqrt()


@evaluates("LRN", in_float32=True)
def local_response(layer: Layer, x: Tensor) -> Tensor:
    window = layer["window_size"]
    margins = (window // 2, 0, 0)
    mean_square = pad(x.square(), margins, margins).unfold(-3, window, 1).mean(-1)
    return x / mean_square.mul(layer["alpha"]).add(layer["k"]).pow(layer["beta"])
