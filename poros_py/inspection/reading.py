"""Reads the three levels out of a compilation: source ops, ATen ops and TensorRT layers."""

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from poros_py.graph.bounded import run_bounded
from poros_py.graph.metadata import Place, block_of, key_of, metadata, place_of, reason_of
from poros_py.graph.origin import UNKNOWN, origin_of
from poros_py.graph.signature import Signature
from poros_py.graph.symbols import size_symbol
from poros_py.graph.types import all_nodes, type_of
from poros_py.inspection import describing, records
from poros_py.inspection.describing import printable, type_text
from poros_py.inspection.divergence.sites import SourceAttributes
from poros_py.inspection.records import Op
from poros_py.network.records import Layer
from poros_py.program import Block
from poros_py.runtime.engine import Engine
from poros_py.runtime.executable import Executable

_PLACES: dict[Place | None, records.Place] = {Place.ENGINE: "engine", Place.TORCH: "pytorch"}
_SIZES = "computed from sizes"


def read_levels(
    captured: Graph, executable: Executable, signature: Signature, attributes: SourceAttributes
) -> tuple[dict[str, list[Op]], dict[int, int]]:
    """The ops of each level, and the position of each captured node's source op by its key."""
    lowered = executable.program.graph
    source, by_key = _source_ops(captured, lowered, signature, attributes)
    aten, by_node = _aten_ops(lowered, by_key, signature)
    for op in aten:
        if op.parent is not None and source[op.parent].place != "pytorch":
            source[op.parent].place, source[op.parent].note = op.place, op.note
    layers = _layers(executable, aten, by_node, signature)
    return {"source": source, "aten": aten, "layers": layers}, by_key


class _Level:
    """The ops of one level, between the model's inputs and its outputs."""

    def __init__(self, graph: Graph, signature: Signature) -> None:
        self._graph = graph
        self.ops: list[Op] = []
        self.makers: dict[Hashable, tuple[int, ...]] = {}
        """The ops that make each node or tensor. A constant has none."""
        for node, name in zip(graph.find_nodes(op="placeholder"), signature.inputs, strict=True):
            self.add(Op("input", type_text(type_of(node)), (), "boundary", printable(name)), node)

    def add(self, op: Op, *made: Hashable) -> int:
        self.makers.update(dict.fromkeys(made, (len(self.ops),)))
        self.ops.append(op)
        return len(self.ops) - 1

    def makers_of(self, values: Iterable[Hashable]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(op for value in values for op in self.makers.get(value, ())))

    def nodes(self) -> Iterator[tuple[Node, tuple[int, ...]]]:
        """Each node and the makers of its operands. One that is not added passes them on."""
        for node, operands in _flow(self._graph):
            self.makers[node] = self.makers_of(operands)
            yield node, self.makers[node]

    def finish(self) -> list[Op]:
        results: Any = self._graph.output_node().args[0]
        for result in results:
            type = type_text(type_of(result)) if isinstance(result, Node) else ""
            makers = self.makers_of([result] if isinstance(result, Node) else [])
            self.add(Op("output", type, makers, "boundary"))
        return self.ops


def _flow(graph: Graph) -> Iterator[tuple[Node, Sequence[Node]]]:
    """The nodes with their operands. Those of a branch or a loop come just before its own node."""
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        operands = node.all_input_nodes
        passed = [each for arg in node.args if isinstance(arg, list | tuple) for each in arg]
        blocks = list(filter(None, map(block_of, operands)))
        # The second block of a bounded call only repeats the first, as it was captured.
        for block in blocks[:1] if node.target is run_bounded else blocks:
            for inner, outer in zip(block.find_nodes(op="placeholder"), passed, strict=False):
                yield inner, [outer] if isinstance(outer, Node) else []
            yield from _flow(block)
            operands = [*operands, *block.output_node().all_input_nodes]
        yield node, operands


def _is_op(node: Node) -> bool:
    return node.op == "call_function" and node.target is not operator.getitem


def _location(node: Node) -> str:
    location = origin_of(node).location
    return "" if location == UNKNOWN else printable(location)


def _op_name(op: Any) -> str:
    if op is run_bounded:
        return "poros.bounded"
    return printable(str(op).removeprefix("<built-in function ").removesuffix(">"))


def _source_ops(
    captured: Graph, lowered: Graph, signature: Signature, attributes: SourceAttributes
) -> tuple[list[Op], dict[int, int]]:
    level, by_key, previous = _Level(captured, signature), {}, None
    survivors = {metadata(node).get("key") for node in all_nodes(lowered) if _is_op(node)}
    for node, operands in level.nodes():
        if not _is_op(node) or not (operands or key_of(node) in survivors):
            continue  # What is computed from constants alone shows as its users' parameter.
        origin = origin_of(node)
        if (origin, node.graph) != previous:
            level.add(Op(_op_name(origin.op), "", (), "folded", _location(node)))
            level.ops[-1].parameters, level.ops[-1].defaults = _own_attributes(node, attributes)
        position, op, previous = len(level.ops) - 1, level.ops[-1], (origin, node.graph)
        op.operands = tuple(sorted({*op.operands, *operands} - {position}))
        op.result = type_text(type_of(node)) or op.result
        level.makers[node], by_key[key_of(node)] = (position,), position
    return level.finish(), by_key


def _own_attributes(node: Node, attributes: SourceAttributes) -> describing.Parameters:
    """A source op's attributes, which lowering may fold away, as it does a batch norm's `eps`."""
    origin = origin_of(node)
    if origin.call in attributes:
        given = attributes[origin.call].items()
        return {printable(name): describing.value_text(value) for name, value in given}, ()
    return (
        describing.arguments_of(node, {}, weights=False)
        if origin.op == str(node.target)
        else ({}, ())
    )


def _aten_ops(
    lowered: Graph, by_key: dict[int, int], signature: Signature
) -> tuple[list[Op], dict[Node, int]]:
    level, by_node = _Level(lowered, signature), {}
    symbols = {  # By position, since two models seldom name their inputs alike.
        dim: size_symbol(f"input{index}, {axis}")
        for index, type in enumerate(signature.inputs.values())
        for axis, dim in enumerate(type.shape)
        if not isinstance(dim, int)
    }
    for node, operands in level.nodes():
        if _is_op(node):
            op = Op(
                _op_name(node.target),
                type_text(type_of(node)),
                operands,
                _PLACES.get(place_of(node), "host"),
                _location(node),
                printable(reason_of(node)),
                by_key.get(metadata(node).get("key", -1)),
                *describing.arguments_of(node, symbols),
            )
            by_node[node] = level.add(op, node)
    return level.finish(), by_node


@dataclass(eq=False)
class _Network:
    """One engine's tensors, by name."""

    nodes: dict[str, Node]
    """Those that are its inputs and outputs."""
    fixed: dict[str, str]
    """Those that are constants or sizes, described."""

    def key(self, tensor: str | None) -> Hashable:
        return self.nodes.get(tensor or "", (self, tensor))


def _layers(
    executable: Executable, aten: Sequence[Op], by_node: dict[Node, int], signature: Signature
) -> list[Op]:
    """The layers, with the ops that run outside the engines so that the graph holds together."""
    level = _Level(executable.program.graph, signature)
    layers: dict[Node, list[tuple[_Network, Layer]]] = defaultdict(list)
    for node, network, layer in _networks(
        executable.program.graph, executable.program.block, executable.engines
    ):
        layers[node].append((network, layer))
    for node, operands in level.nodes():
        parent = by_node.get(node)
        if parent is not None and place_of(node) is not Place.ENGINE:
            outside = {**vars(aten[parent]), "operands": operands, "parent": parent}
            level.add(Op(**outside), node)
        for network, layer in layers[node]:
            makers = level.makers_of(map(network.key, layer.inputs))
            made = list(map(network.key, layer.outputs))
            if node in made:
                level.makers[node] = makers  # It only marks an output of the engine.
            elif (text := _as_fixed(layer, network.fixed)) is not None:
                network.fixed.update(dict.fromkeys(layer.outputs, text))
            else:
                result = ", ".join(map(describing.tensor_text, layer.dtypes, layer.shapes))
                described = describing.parameters_of(layer, network.fixed)
                name, location = describing.layer_name(layer), _location(node)
                level.add(
                    Op(name, result, makers, "engine", location, "", parent, *described), *made
                )
    return level.finish()


def _as_fixed(layer: Layer, fixed: dict[str, str]) -> str | None:
    """A description of the layer's result, if that is a constant or arithmetic on sizes."""
    if layer.type == "CONSTANT":
        return describing.value_text(layer.weights["weights"])
    operands = [fixed.get(tensor) for tensor in layer.inputs if tensor is not None]
    is_short = all(len(shape) <= 1 and min(shape, default=0) >= 0 for shape in layer.shapes)
    follows_sizes = is_short and _SIZES in operands and None not in operands
    return _SIZES if layer.type == "SHAPE" or follows_sizes else None


def _networks(
    graph: Graph, block: Block, engines: Sequence[Engine]
) -> Iterator[tuple[Node, _Network, Layer]]:
    """Each layer with its node. A node's name is unique only within its own block."""
    named = {node.name: node for node in graph.nodes}
    for step in block.steps:
        if isinstance(step.op, int):
            engine = engines[step.op]
            inputs = zip(engine.spec.inputs, step.args, strict=False)
            nodes = {name: named[arg.name] for name, arg in inputs if hasattr(arg, "name")}
            nodes.update(
                zip(engine.spec.outputs, map(named.__getitem__, step.results), strict=True)
            )
            network = _Network(nodes, {})
            layers = engine.simulation.layers
            # A layer that a converter adds to the raw network has no metadata.
            owner = next(named[layer.metadata] for layer in layers if layer.metadata in named)
            for layer in layers:
                owner = named.get(layer.metadata, owner)
                yield owner, network, layer
        else:
            for operand, argument in zip(named[step.results[0]].args, step.args, strict=True):
                if isinstance(argument, Block) and isinstance(operand, Node):
                    yield from _networks(metadata(operand)["block"], argument, engines)
