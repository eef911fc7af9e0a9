"""Says which converter is at fault for a mismatch, and which layers it made."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from poros_py.conversions import Conversion
from poros_py.errors import MismatchError
from poros_py.graph.metadata import key_of
from poros_py.graph.types import all_nodes, dtype_name
from poros_py.network.provenance import conversion_of, layers_of
from poros_py.network.records import Layer
from poros_py.network.registry import users_converter_for
from poros_py.runtime.executable import Executable
from poros_py.verification.comparison import Tolerance, errors, mismatches

MAX_CONVERTERS = 4
MAX_LAYERS = 40
MAX_SPELLED_OUT = 4


class ResultsDiffer(MismatchError):
    """A mismatch, with the inputs and the two results for whoever wants to keep them."""

    tensors: dict[str, Any]


def worst_error(actual: Any, expected: Any) -> float:
    """The largest difference over the largest magnitude; infinite if a shape or a NaN differs."""
    if any(mismatches(actual, expected, Tolerance(atol=math.inf, strays=1.0))):
        return math.inf
    return errors(actual, expected)[0]


def suspects(executable: Executable, culprit: Node) -> list[Node]:
    """The lowered nodes of a captured one: those with a user's converter, or else all."""
    converted = filter(conversion_of, all_nodes(executable.program.graph))
    nodes = [node for node in converted if key_of(node) == key_of(culprit)]
    return [node for node in nodes if users_converter_for(node.target)] or nodes


def blame(executable: Executable, nodes: Sequence[Node], with_layers: bool = True) -> str:
    """Names each node's converter and lists its layers, where the network was kept."""
    lines = []
    for node in nodes[:MAX_CONVERTERS]:
        conversion = conversion_of(node)
        assert conversion is not None
        layers = _layers(executable, node) if with_layers else []
        lines += [_made_by(conversion) + (":" if layers else "."), *layers]
    if len(nodes) > MAX_CONVERTERS:
        lines.append(f"`poros inspect` shows its {len(nodes) - MAX_CONVERTERS} other parts.")
    return "\n".join(lines)


def _made_by(conversion: Conversion) -> str:
    part = f", a part of {conversion.stands_for} by {conversion.decomposition}"
    return (
        f"The converter {conversion.converter} ({conversion.defined_at}) made "
        f"{conversion.layers} layer{'' if conversion.layers == 1 else 's'} "
        f"for {conversion.op}{part if conversion.stands_for else ''}"
    )


def _layers(executable: Executable, node: Node) -> list[str]:
    span = layers_of(node)
    networks = [x.network for x in executable.engines if x.network and key_of(node) in x.spec.keys]
    if not networks or not span:
        return []
    # The parts of one op may lie in two engines. A layer added to the raw network has no metadata.
    network = max(
        networks,
        key=lambda x: sum(y.metadata == node.name for y in x.layers[span.start : span.stop]),
    )
    names = {
        tensor: f"%{index}" + (f".{slot}" if slot else "")
        for index, layer in enumerate(network.layers)
        for slot, tensor in enumerate(layer.outputs)
    }
    shown = network.layers[span.start : span.stop][:MAX_LAYERS]
    lines = [f"  {names[layer.outputs[0]]} = " if layer.outputs else "  " for layer in shown]
    lines = [line + _described(layer, names) for line, layer in zip(lines, shown, strict=True)]
    return lines + [f"  and {len(span) - MAX_LAYERS} more"] * (len(span) > MAX_LAYERS)


def _described(layer: Layer, names: dict[str, str]) -> str:
    operands = [names.get(each, each) for each in layer.inputs if each is not None]
    types = (
        f"{dtype_name(dtype)}[{', '.join('?' if n < 0 else str(n) for n in shape)}]"
        for dtype, shape in zip(layer.dtypes, layer.shapes, strict=True)
    )
    return f"{layer.type}({', '.join([*operands, *_settings(layer)])}) -> {', '.join(types)}"


def _settings(layer: Layer) -> Iterator[str]:
    if layer.type == "CONSTANT":
        values = layer.weights["weights"].flatten()
        shown = values[:MAX_SPELLED_OUT].to(torch.float64).tolist()
        yield from [f"{each:.6g}" for each in shown] + ["..."] * (len(values) > MAX_SPELLED_OUT)
        return
    for name, value in layer.parameters.items():
        if name == "axes" and isinstance(value, int):  # A bit mask.
            value = [axis for axis in range(value.bit_length()) if value >> axis & 1]
        elif name.endswith("transpose"):  # A permutation has eight entries, whatever the rank.
            rank = len((layer.input_shapes if name.startswith("first") else layer.shapes)[0] or ())
            value = None if list(value[:rank]) == sorted(value[:rank]) else value[:rank]
        if value is not None and name != "zero_is_placeholder":
            yield f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value}"
