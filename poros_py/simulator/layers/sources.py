"""Layers that make values without reading any data."""

import torch
from torch import Tensor

from poros_py.network.records import Layer
from poros_py.simulator.layers.common import Fault, along, evaluates, setting


@evaluates("CONSTANT")
def constant(layer: Layer) -> Tensor:
    value = layer.weights.get("weights", torch.empty(0, dtype=layer.dtypes[0]))
    return value.reshape(layer["shape"])


@evaluates("WEIGHT_PARTS")
def weight_parts(layer: Layer) -> Tensor:
    """The value of an input that the runtime binds. TensorRT has no such layer."""
    value: Tensor = layer["parts"].value(torch.device("cpu"))
    return value


@evaluates("SHAPE")
def shape(layer: Layer, x: Tensor) -> Tensor:
    return torch.tensor(x.shape, dtype=torch.int64)


@evaluates("FILL")
def fill(
    layer: Layer,
    sizes: Tensor | None = None,
    start: Tensor | None = None,
    deltas: Tensor | None = None,
) -> Tensor:
    if layer["operation"] != "LINSPACE":
        raise Fault("the simulator cannot reproduce TensorRT's random numbers; run it on a GPU")
    dims, dtype = setting(layer, "shape", sizes), layer.dtypes[0]
    steps = [layer["beta"]] if deltas is None else deltas.tolist()
    if len(steps) != len(dims):
        raise Fault(f"{len(dims)} dimensions need as many deltas, not {len(steps)}")
    result = torch.full(dims, setting(layer, "alpha", start), dtype=dtype)
    for axis, (size, step) in enumerate(zip(dims, torch.tensor(steps, dtype=dtype), strict=True)):
        result += along(torch.arange(size, dtype=dtype) * step, axis, len(dims))
    return result
