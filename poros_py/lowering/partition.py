"""Groups the nodes into as few engines as their order allows, in time linear in the graph."""

import math
import operator
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass

from torch.fx import Graph, Node

from poros_py.graph.metadata import Place, annotate, keep_in_torch, key_of, place_of
from poros_py.graph.types import has_effect
from poros_py.lowering.precision import MATMULS_AND_CONVOLUTIONS, op_name

MAX_NODES = 1500
"""In one engine. The time of TensorRT's builder grows faster than the network does."""
MAX_TINY = 2
"""An engine of this few cheap ops, between PyTorch ops, costs more than it saves."""
TOO_SMALL = "an engine this small is slower than PyTorch"


@dataclass(frozen=True)
class Part:
    nodes: list[Node]
    is_engine: bool

    @property
    def outputs(self) -> list[Node]:
        inside = set(self.nodes)
        return [node for node in self.nodes if not inside.issuperset(node.users)]


def partition(
    graph: Graph, drop_tiny: bool, min_ops: int | None, cuts: Container[int]
) -> list[Part]:
    """Engines and runs of PyTorch ops, in an order that they can run in.

    With `min_ops`, an engine is tiny if it has fewer ops than that, whatever they are. The
    captured nodes whose keys are in `cuts` each start a new engine.
    """
    parts = _stages(graph)
    tiny = [part for part in parts if drop_tiny and part.is_engine and _is_tiny(part, min_ops)]
    small = TOO_SMALL if min_ops is None else f"an engine this small has fewer than {min_ops} ops"
    for node in (node for part in tiny for node in part.nodes):
        if node.target is operator.getitem:
            annotate(node, place=Place.HOST)
        else:
            keep_in_torch(node, f"it converts, but {small}")
    return [piece for part in (_stages(graph) if tiny else parts) for piece in _pieces(part, cuts)]


def _pieces(part: Part, cuts: Container[int]) -> list[Part]:
    if not part.is_engine:
        return [part]
    count, made = math.ceil(len(part.nodes) / MAX_NODES), set()
    pieces = defaultdict(list)
    piece_of: dict[Node, int] = {}
    for position, node in enumerate(part.nodes):
        if node.target is operator.getitem:
            piece_of[node] = piece_of[node.all_input_nodes[0]]
        else:
            if key_of(node) in cuts:
                made.add(key_of(node))
            piece_of[node] = position * count // len(part.nodes) + len(made)
        pieces[piece_of[node]].append(node)
    return [Part(nodes, is_engine=True) for nodes in pieces.values()]


def _stages(graph: Graph) -> list[Part]:
    """Even stages are engines. A node goes in the first stage of its kind that has its operands."""
    stage: dict[Node, int] = {}
    last_effect = 0
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    for node in nodes:
        earliest = max((stage.get(operand, 0) for operand in node.all_input_nodes), default=0)
        if has_effect(node):  # Random numbers are drawn, and assertions made, in the model's order.
            earliest = max(earliest, last_effect)
        stage[node] = earliest + (earliest % 2 != (place_of(node) is not Place.ENGINE))
        last_effect = stage[node] if has_effect(node) else last_effect
    # Then engine work moves as late as it can, so that side branches join the engine they feed.
    end = max(stage.values(), default=0) | 1
    for node in reversed(nodes):
        if op_name(node) == "copy_":
            stage[node] = end  # State is written back only after every read of it.
        elif place_of(node) is Place.ENGINE:
            latest = min((stage.get(user, stage[node]) for user in node.users), default=0)
            stage[node] = max(stage[node], latest - latest % 2)
    members = defaultdict(list)
    for node in nodes:
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        members[stage[source] if place_of(node) is Place.ENGINE else stage[node]].append(node)
    return [Part(members[number], number % 2 == 0) for number in sorted(members)]


def is_light(nodes: Sequence[Node]) -> bool:
    """Whether the nodes do too little for an engine of their own between PyTorch ops."""
    ops = [op_name(node) for node in nodes if node.target is not operator.getitem]
    return len(ops) <= MAX_TINY and MATMULS_AND_CONVOLUTIONS.isdisjoint(ops)


def _is_tiny(part: Part, min_ops: int | None) -> bool:
    ops = [node for node in part.nodes if node.target is not operator.getitem]
    if min_ops is not None:
        return len(ops) < min_ops
    if not is_light(ops):
        return False
    before = [operand for node in part.nodes for operand in node.all_input_nodes]
    after = [user for node in part.nodes for user in node.users]
    return all(any(map(_is_fallback, side)) for side in (before, after))


def _is_fallback(node: Node) -> bool:
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    return place_of(source) is Place.TORCH
