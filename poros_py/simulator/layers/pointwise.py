"""Layers that work element by element."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from poros_py.network.records import Layer
from poros_py.simulator.layers.common import Fault, along, evaluates

_ACTIVATIONS: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    "RELU": lambda x, alpha, beta: x.relu(),
    "SIGMOID": lambda x, alpha, beta: x.sigmoid(),
    "TANH": lambda x, alpha, beta: x.tanh(),
    "LEAKY_RELU": lambda x, alpha, beta: torch.where(x >= 0, x, alpha * x),
    "ELU": lambda x, alpha, beta: torch.where(x >= 0, x, alpha * (x.exp() - 1)),
    "SELU": lambda x, alpha, beta: beta * torch.where(x > 0, x, alpha * x.exp() - alpha),
    "SOFTSIGN": lambda x, alpha, beta: x / (1 + x.abs()),
    "SOFTPLUS": lambda x, alpha, beta: alpha * torch.nn.functional.softplus(beta * x),
    "CLIP": lambda x, alpha, beta: x.where(x > alpha, alpha).clamp(max=beta).to(x.dtype),
    "HARD_SIGMOID": lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1),
    "SCALED_TANH": lambda x, alpha, beta: alpha * (beta * x).tanh(),
    "THRESHOLDED_RELU": lambda x, alpha, beta: torch.where(x > alpha, x, 0),
    "GELU_ERF": lambda x, alpha, beta: 0.5 * x * (1 + (math.sqrt(0.5) * x).erf()),
    "GELU_TANH": lambda x, alpha, beta: (
        0.5 * x * (1 + (math.sqrt(2 / math.pi) * (0.044715 * x**3 + x)).tanh())
    ),
}
# The other unary operations have the same name in PyTorch.
_UNARY_NAMES = {"RECIP": "reciprocal", "NOT": "logical_not"}


def _divide(a: Tensor, b: Tensor, *, floor: bool) -> Tensor:
    if a.is_floating_point():
        return (a / b).floor() if floor else a / b
    a, b = torch.broadcast_tensors(a, b)
    if (b == 0).any():
        raise Fault("integer division by zero is undefined")
    if ((a == torch.iinfo(a.dtype).min) & (b == -1)).any():
        raise Fault("dividing the lowest integer by -1 overflows")
    return torch.div(a, b, rounding_mode="floor" if floor else "trunc")


_ELEMENTWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "SUB": torch.sub,
    "PROD": torch.mul,
    "DIV": lambda a, b: _divide(a, b, floor=False),
    "FLOOR_DIV": lambda a, b: _divide(a, b, floor=True),
    "POW": lambda a, b: a.float().pow(b).to(a.dtype),
    "MAX": lambda a, b: torch.where(a < b, b, a),
    "MIN": lambda a, b: torch.where(b < a, b, a),
    "AND": torch.logical_and,
    "OR": torch.logical_or,
    "XOR": torch.logical_xor,
    "EQUAL": torch.eq,
    "GREATER": torch.gt,
    "LESS": torch.lt,
}


@evaluates("ACTIVATION", in_float32=True)
def activation(layer: Layer, x: Tensor) -> Tensor:
    return _ACTIVATIONS[layer["type"]](x, layer["alpha"], layer["beta"])


@evaluates("UNARY", in_float32=True)
def unary(layer: Layer, x: Tensor) -> Tensor:
    result: Tensor = getattr(torch, _UNARY_NAMES.get(layer["op"], layer["op"].lower()))(x)
    return result.where(~x.isnan(), x) if layer["op"] == "SIGN" else result


@evaluates("ELEMENTWISE", in_float32=True)
def elementwise(layer: Layer, a: Tensor, b: Tensor) -> Tensor:
    if layer["op"] in ("MAX", "MIN") and layer.dtypes[0] in (torch.float16, torch.bfloat16):
        a, b = b, a  # In fp16 and bf16, it is the second operand's NaN that is kept.
    return _ELEMENTWISE[layer["op"]](a, b)


@evaluates("PARAMETRIC_RELU", in_float32=True)
def parametric_relu(layer: Layer, x: Tensor, slopes: Tensor) -> Tensor:
    return torch.where(x >= 0, x, slopes.expand_as(x) * x)


@evaluates("SELECT")
def select(layer: Layer, condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(condition, then, otherwise)


@evaluates("SCALE", in_float32=True)
def scale(layer: Layer, x: Tensor) -> Tensor:
    axis = layer["channel_axis"]
    for name, apply in (("scale", torch.mul), ("shift", torch.add), ("power", torch.pow)):
        if name in layer.weights:
            values = layer.weights[name].float()
            per_element = layer["mode"] == "ELEMENTWISE"
            x = apply(
                x, values.view(x.shape[axis:]) if per_element else along(values, axis, x.ndim)
            )
    return x


@evaluates("CAST")
def cast(layer: Layer, x: Tensor) -> Tensor:
    dtype = layer.dtypes[0]
    if not x.is_floating_point() or dtype.is_floating_point or dtype == torch.bool:
        return x.to(dtype)
    # A GPU saturates where a CPU wraps around.
    limits, wide = torch.iinfo(dtype), x.double()
    result = wide.nan_to_num(0).clamp(min=limits.min).to(dtype)
    return result.masked_fill(wide >= limits.max, limits.max)


@evaluates("DEQUANTIZE")
def dequantize(layer: Layer, x: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    if scale.ndim or zero_point is not None:
        raise Fault("the simulator dequantizes by one scale, with no zero point; run it on a GPU")
    return (x.float() * scale.float()).to(layer.dtypes[0])


@evaluates("IDENTITY", "CONDITIONAL_INPUT", "ATTENTION_OUTPUT")
def identity(layer: Layer, x: Tensor) -> Tensor:
    return x


@evaluates("ASSERTION")
def assertion(layer: Layer, condition: Tensor) -> list[Tensor]:
    if not condition.all():
        raise Fault(f"assertion failed: {layer['message']}")
    return []
