"""Runs the converters: on a scratch network to learn if a node converts, or on the real one."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from poros_py.errors import Unsupported
from poros_py.graph.metadata import metadata
from poros_py.graph.origin import origin_of
from poros_py.graph.symbols import Ranges, Sizes, bounds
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
from poros_py.network.crashes import (
    BadResult,
    crash_reason,
    is_crash,
    is_crash_reason,
    raise_if_strict,
)
from poros_py.network.definition import MAX_VOLUME
from poros_py.network.network import Network
from poros_py.network.provenance import note_layers, note_refusal
from poros_py.network.registry import call_converter, converter_for, note_use, users_converter_for
from poros_py.network.tensor import Tensor

_COMPUTED = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool)
BY_DATA = "a size depends on a tensor's values"


class ConversionFailed(Unsupported):
    """A node's converter declined it or crashed. The message is the reason for its fallback."""

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(reason)
        self.node = node


def why_not(node: Node, ranges: Ranges) -> str | None:
    """The reason that the node does not convert as it is, or None if it does."""
    if reason := _try(node, ranges):
        note_unconverted(node, reason)
    return reason


def note_unconverted(node: Node, reason: str) -> None:
    """Keeps the reason for the report if a user's converter was meant for the node."""
    if function := users_converter_for(node.target):
        note_refusal(node, function, reason, is_crash_reason(reason))


def _try(node: Node, ranges: Ranges) -> str | None:
    if reason := beyond_engines(node, ranges):
        return reason
    if converter_for(node.target) is None:
        return "it has no converter"
    if all(0 in each.shape and not each.is_static for each in _used_results(node)):
        return "its result is empty"
    if isinstance(types := type_of(node), list) and any(isinstance(x, list) for x in types):
        return "it returns a list among other results; return one flat list or tuple"
    try:
        net = Network(ranges, exact_float32=False, checked=True)
        _convert(net, node, _operands(net, [node]))
    except Unsupported as refusal:
        return str(refusal)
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
        if not each.symbols <= ranges.keys():  # NON_ZERO_FAILS
            return BY_DATA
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
    nodes: Sequence[Node],
    outputs: Sequence[Node],
    ranges: Ranges,
    exact_float32: bool,
    bound_from: int | None = None,
    pinned: Sequence[Sizes] = (),
) -> Network:
    """A network whose inputs are `inputs_of(nodes)`, then the sizes that it has to be handed.

    Each node is told which layers it became. Raises `ConversionFailed` for one that does not
    convert here, though it did on a scratch network.
    """
    net = Network(ranges, exact_float32=exact_float32, checked=False, bound_from=bound_from)
    net.pinned = pinned
    values = _operands(net, nodes)
    for node in nodes:
        if node.target is operator.getitem:
            values[node] = values[node.all_input_nodes[0]][node.args[1]]
        else:
            first = net.raw.num_layers
            net.exact_float32 = metadata(node).get("exact_float32", exact_float32)
            net.accumulates_fp32 = metadata(node).get("accumulates_fp32", False)
            values[node] = _convert(net, node, values)
            results = values[node] if isinstance(values[node], list) else [values[node]]
            constants = sum(each is not None and each.value is not None for each in results)
            function = converter_for(node.target)
            assert function is not None
            note_layers(node, function, range(first, net.raw.num_layers), constants)
            note_use(function)
    net.exact_float32 = exact_float32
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
    __tracebackhide__ = True
    function = converter_for(node.target)
    assert function is not None
    try:
        return _call(function, net, node, values)
    except Exception as error:  # A converter is the user's code, which may do anything.
        if not is_crash(error):
            raise ConversionFailed(node, str(error) or "its converter declines it") from error
        if users_converter_for(node.target):
            raise_if_strict(f"{node.target} at {origin_of(node).location}", function, error)
        raise ConversionFailed(node, crash_reason(function, error)) from error


def _call(function: Callable[..., Any], net: Network, node: Node, values: dict[Node, Any]) -> Any:
    __tracebackhide__ = True
    assert isinstance(node.target, OpOverload)
    several = isinstance(type_of(node), list)
    read = {user.args[1] for user in node.users} if several else {0}
    net.node_name = node.name
    net.results = [
        net.describe(each) if index in read else None
        for index, each in enumerate(type_of(node) if several else [type_of(node)])
    ]
    expected = list(net.results)
    arguments: Any = map_aggregate(
        named_arguments(node), lambda each: values[each] if isinstance(each, Node) else each
    )
    returned = call_converter(function, net, node.target, arguments)
    results = list(returned) if several and isinstance(returned, Iterable) else [returned]
    if len(results) != len(expected):
        raise BadResult(f"returns {len(results)} of the op's {len(expected)} results")
    settled = [
        None if wanted is None else _settle(net, result, wanted)
        for result, wanted in zip(results, expected, strict=True)
    ]
    return settled if several else settled[0]


def _settle(net: Network, result: Any, wanted: Tensor) -> Tensor:
    """The result under PyTorch's own expressions for its sizes, once it is seen to fit them."""
    if not isinstance(result, Tensor):
        raise BadResult(f"returns {_kind(result)}, not a poros_py.network.Tensor")
    if result.net is not net:
        raise BadResult("returns a tensor of another network, kept from an earlier call")
    if result.dtype.is_floating_point and wanted.dtype.is_floating_point:
        result = result.to(wanted.dtype)  # A converter may compute fp16 or bf16 in float32.
    sizes = zip(result.shape, wanted.shape, strict=False)
    disjoint = any(a.expr != b.expr and (a.max < b.min or b.max < a.min) for a, b in sizes)
    if disjoint or (result.dtype, result.ndim) != (wanted.dtype, wanted.ndim):
        advice = "; cast it, or raise Unsupported" if result.dtype != wanted.dtype else ""
        raise BadResult(f"returns {result}, where PyTorch gives {wanted}{advice}")
    if result.value is not None:
        return net.constant(result.value)
    settled = Tensor(net, wanted.dtype, wanted.shape, result.raw)
    net.sizes.learn(settled)
    return settled


def _kind(result: Any) -> str:
    if isinstance(result, torch.Tensor):
        return "a torch.Tensor (`net.constant` makes one part of the network)"
    return "None" if result is None else f"a {type(result).__name__}"
