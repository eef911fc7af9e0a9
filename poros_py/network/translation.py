"""Runs the converters over nodes: on a scratch network to learn if one converts, or for good."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from poros_py.errors import Unsupported, first_line
from poros_py.graph.symbols import Ranges, bounds
from poros_py.graph.torch_private import OpOverload
from poros_py.graph.types import (
    TensorType,
    constant_of,
    dtype_name,
    named_arguments,
    tensor_types,
    type_of,
)
from poros_py.network.binding import LOGGER
from poros_py.network.definition import MAX_VOLUME
from poros_py.network.network import Network
from poros_py.network.registry import call_converter, converter_for
from poros_py.network.tensor import Tensor

_COMPUTED = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool)


def why_not(node: Node, ranges: Ranges) -> str | None:
    """The reason that the node does not convert as it is, or None if it does."""
    if reason := beyond_engines(node, ranges):
        return reason
    if converter_for(node.target) is None:
        return "it has no converter"
    if all(0 in each.shape and not each.is_static for each in _used_results(node)):
        return "its result is empty"
    try:
        net = Network(ranges, exact_float32=False, checked=True)
        _convert(net, node, _operands(net, [node]))
    except Unsupported as refusal:
        return str(refusal)
    except Exception as error:
        return f"its converter raised {type(error).__name__}: {first_line(error)}"
    finally:
        LOGGER.take_errors()
    return None


def beyond_engines(node: Node, ranges: Ranges) -> str | None:
    """A reason that holds however the op is converted or decomposed."""
    if not isinstance(node.target, OpOverload):
        return "it is not an ATen op"
    results = _used_results(node)
    computed = [each for each in node.all_input_nodes if constant_of(each) is None]
    if not results:
        return "it brings a tensor's values to the host"
    if not all(isinstance(type_of(operand), TensorType) for operand in computed):
        return "an argument is a number that depends on a tensor's values"
    operands = [type_of(operand) for operand in computed]
    for each in [*operands, *results]:
        if not each.symbols <= ranges.keys():
            return "a size depends on a tensor's values"
        if each.dtype not in _COMPUTED and (each.dtype != torch.uint8 or each in results):
            return f"TensorRT does not compute in {dtype_name(each.dtype)}"
        limits = [bounds(dim, ranges) for dim in each.shape]
        if any(low <= 0 < high for low, high in limits):
            return "a tensor is empty for some of the inputs' sizes"
        if any(high > MAX_VOLUME for _, high in limits):
            return f"a size can exceed TensorRT's {MAX_VOLUME}"
    return None


def _used_results(node: Node) -> list[TensorType]:
    if isinstance(type_of(node), list) and node.users:
        return [each for user in node.users for each in tensor_types(user)]
    return tensor_types(node)


def translate(
    nodes: Sequence[Node], outputs: Sequence[Node], ranges: Ranges, exact_float32: bool
) -> Network:
    """A network whose inputs are `inputs_of(nodes)`, then the sizes that it has to be handed."""
    net = Network(ranges, exact_float32=exact_float32, checked=False)
    values = _operands(net, nodes)
    for node in nodes:
        if node.target is operator.getitem:
            values[node] = values[node.all_input_nodes[0]][node.args[1]]
        else:
            values[node] = _convert(net, node, values)
    for node in outputs:
        net.node_name = node.name
        net.output(values[node])
    return net


def inputs_of(nodes: Sequence[Node]) -> list[Node]:
    inside = set(nodes)
    operands = dict.fromkeys(operand for node in nodes for operand in node.all_input_nodes)
    return [each for each in operands if each not in inside and constant_of(each) is None]


def _operands(net: Network, nodes: Sequence[Node]) -> dict[Node, Any]:
    values: dict[Node, Any] = {each: net.input(type_of(each)) for each in inputs_of(nodes)}
    for node in nodes:
        for operand in node.all_input_nodes:
            if operand not in values and (value := constant_of(operand)) is not None:
                values[operand] = net.constant(value)
    return values


def _convert(net: Network, node: Node, values: dict[Node, Any]) -> Any:
    function = converter_for(node.target)
    assert function is not None and isinstance(node.target, OpOverload)
    several = isinstance(type_of(node), list)
    used = {user.args[1] for user in node.users} if several else {0}
    net.node_name = node.name
    net.results = [
        net.describe(each) if index in used else None
        for index, each in enumerate(type_of(node) if several else [type_of(node)])
    ]
    expected = list(net.results)
    arguments: Any = map_aggregate(
        named_arguments(node), lambda each: values[each] if isinstance(each, Node) else each
    )
    returned = call_converter(function, net, node.target, arguments)
    results = list(returned) if several else [returned]
    if len(results) != len(expected):
        raise Unsupported(f"its converter returns {len(results)} results, not {len(expected)}")
    settled = [
        None if wanted is None else _settle(net, result, wanted)
        for result, wanted in zip(results, expected, strict=True)
    ]
    return settled if several else settled[0]


def _settle(net: Network, result: Any, wanted: Tensor) -> Tensor:
    """The result under PyTorch's own expressions for its sizes, once it is seen to fit them."""
    if not isinstance(result, Tensor):
        raise Unsupported(f"its converter returns a {type(result).__name__}, not a tensor")
    if result.dtype.is_floating_point and wanted.dtype.is_floating_point:
        result = result.to(wanted.dtype)  # A converter may compute fp16 or bf16 in float32.
    sizes = zip(result.shape, wanted.shape, strict=False)
    disjoint = any(a.expr != b.expr and (a.max < b.min or b.max < a.min) for a, b in sizes)
    if disjoint or (result.dtype, result.ndim) != (wanted.dtype, wanted.ndim):
        raise Unsupported(f"its converter returns {result}, where PyTorch gives {wanted}")
    if result.value is not None:
        return net.constant(result.value)
    settled = Tensor(net, wanted.dtype, wanted.shape, result.raw)
    net.sizes.learn(settled)
    return settled
