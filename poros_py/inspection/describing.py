"""Types, arguments and parameters as short text that is the same for two models that agree."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node

from poros_py.graph.symbols import Symbolic
from poros_py.graph.torch_private import OpOverload, pytree, schema_of
from poros_py.graph.types import TensorType, constant_of, dtype_name, named_arguments
from poros_py.network.records import Layer

MAX_SPELLED_OUT = 6

Parameters = tuple[dict[str, str], tuple[str, ...]]
"""The values by name, and the names of those at their default."""

_LAYER_DEFAULTS = {
    "alpha": 0,
    "beta": 0,
    "blend_factor": 0,
    "cubic_coeff": -0.75,
    "dilation_nd": 1,
    "exclude_outside": 0,
    "num_elementwise_dims": 0,
    "num_groups": 1,
    "op0": "NONE",
    "op1": "NONE",
    "padding_mode": "EXPLICIT_ROUND_DOWN",
    "post_padding": 0,
    "pre_padding": 0,
    "stride": 1,
    "stride_nd": 1,
}
_IN_THE_NAME = ("op", "type")
_BOOKKEEPING = ("loop", "conditional", "zero_is_placeholder")


def printable(text: str) -> str:
    """The text without control characters, which a model's file may put in a name."""
    return "".join(each if each.isprintable() else " " for each in text)


def type_text(type: Any) -> str:
    types = [each for each in pytree.tree_leaves(type) if isinstance(each, TensorType)]
    texts = [tensor_text(each.dtype, each.shape) for each in types]
    return ", ".join([*texts[:2], f"{len(texts) - 2} more"] if len(texts) > 3 else texts)


def tensor_text(dtype: torch.dtype, shape: Sequence[Any]) -> str:
    sizes = (str(size) if isinstance(size, int) and size >= 0 else "?" for size in shape)
    return f"{dtype_name(dtype)}[{', '.join(sizes)}]"


def value_text(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        if value.numel() <= MAX_SPELLED_OUT:
            return value_text(value.item() if value.numel() == 1 else value.flatten().tolist())
        # The checksum tells any two weights apart; the norm is the same for a transposed copy.
        checksum = zlib.crc32(value.flatten().clone().view(torch.uint8).numpy().data)
        norm = torch.linalg.vector_norm(value if value.is_complex() else value.double())
        return f"{tensor_text(value.dtype, value.shape)} of norm {norm:.4g} #{checksum:08x}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(value_text, value))}]"
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    return f"{value:.6g}" if isinstance(value, float) else printable(str(value))


def arguments_of(
    node: Node, symbols: Mapping[sympy.Symbol, sympy.Symbol], weights: bool = True
) -> Parameters:
    """An ATen op's arguments, but for computed tensors. `symbols` renames the inputs' sizes."""
    if not isinstance(node.target, OpOverload):
        return {}, ()

    def known(argument: Any) -> Any:
        if isinstance(argument, Symbolic):
            return argument.expr.xreplace(symbols)
        if isinstance(argument, list | tuple):
            return list(map(known, argument))
        if isinstance(argument, Node):
            return "computed" if (value := constant_of(argument)) is None or not weights else value
        return argument

    texts = {name: value_text(known(value)) for name, value in named_arguments(node).items()}
    defaults = [
        each.name
        for each in schema_of(node.target).arguments
        if texts[each.name] == value_text(each.default_value)
    ]
    kept = {
        name: text
        for name, text in texts.items()
        if text.replace("computed", "").strip("[], ") or text == "[]"
        if name not in ("device", "pin_memory", "layout")
    }
    return kept, tuple(name for name in defaults if name in kept)


def layer_name(layer: Layer) -> str:
    return " ".join([layer.type, *(layer[key] for key in _IN_THE_NAME if key in layer.parameters)])


def parameters_of(layer: Layer, fixed: Mapping[str, str]) -> Parameters:
    """A layer's parameters, with its inputs that `fixed` describes: constants and sizes."""
    values = {**layer.parameters, **layer.weights}
    defaults = [
        name
        for name, value in values.items()
        if name in _LAYER_DEFAULTS and set(pytree.tree_leaves(value)) == {_LAYER_DEFAULTS[name]}
    ]
    if layer.type == "SHUFFLE":  # A permutation has eight entries, whatever the rank.
        ranks = {"first_transpose": layer.input_shapes[0], "second_transpose": layer.shapes[0]}
        for name, shape in ranks.items():
            values[name] = values[name][: len(shape or ())]
            defaults += [name] if list(values[name]) == sorted(values[name]) else []
    if isinstance(mask := values.get("axes"), int):
        values["axes"] = [axis for axis in range(mask.bit_length()) if mask >> axis & 1]
    texts = {
        name: value_text(value)
        for name, value in values.items()
        if value is not None and name not in (*_IN_THE_NAME, *_BOOKKEEPING)
    }
    for slot, tensor in enumerate(layer.inputs):
        if tensor is not None and tensor in fixed:
            texts[f"input{slot}"] = fixed[tensor]
    return texts, tuple(defaults)
