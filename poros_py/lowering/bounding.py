"""Moves the ops whose sizes depend on data into blocks, which are lowered for a range of them.

The op that makes such a size stays in PyTorch. What follows it becomes two blocks of a
`run_bounded` node: one to lower, and one with the ops as they were captured, for the calls that no
engine can take, as when a mask picks nothing.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from poros_py.graph.bounded import run_bounded
from poros_py.graph.metadata import Place, annotate, key_of
from poros_py.graph.origin import origin_of
from poros_py.graph.symbols import Range, Ranges, Symbolic, bounds, plain
from poros_py.graph.torch_private import OpOverload, pytree
from poros_py.graph.types import (
    TensorType,
    constant_of,
    has_effect,
    put_values,
    tensor_types,
    type_of,
)
from poros_py.lowering.data_sizes import DataSizes
from poros_py.lowering.partition import TOO_SMALL, is_light
from poros_py.network.shape_checks import always_fits
from poros_py.network.translation import BY_DATA

aten = torch.ops.aten

MAX_VOLUME, MAX_GUESSED_VOLUME = 2**28, 2**24
"""The elements of one tensor at the top of the range; the second where that is a guess."""
_OPT = 32
_MAX_RAISED_MIN = 4
_UNCHECKED = BY_DATA + ", so only PyTorch checks that its operands' {}"


def bound_data_sizes(graph: Graph, ranges: Ranges, kept: dict[int, str], checks: bool) -> None:
    """Makes the blocks. `kept` has the reason for each node that stays in PyTorch, and gains some.

    With `checks`, bad values must raise, which capture leaves to PyTorch for such ops.
    """
    if any(not x.symbols <= ranges.keys() for node in graph.nodes for x in tensor_types(node)):
        _Bounder(graph, ranges, kept, checks).run()


class _Bounder:
    def __init__(self, graph: Graph, ranges: Ranges, kept: dict[int, str], checks: bool) -> None:
        self._graph, self._ranges, self._kept = graph, ranges, kept
        self._sizes = sizes = DataSizes(graph, ranges)
        self._constants: set[Node] = set()
        """What follows from weights alone. Each block has a copy, so that it folds there."""
        self._needs: dict[Node, set[sympy.Symbol]] = {}
        """The sizes that each node of a block needs."""
        for node in graph.nodes:
            operands = node.all_input_nodes
            is_op = isinstance(node.target, OpOverload) and not has_effect(node)
            if node.target is operator.getitem:
                is_op = operands[0] in self._needs or operands[0] in self._constants
            needs = set().union(*map(sizes.symbols, [node, *operands]))
            if sizes.number(node) is not None:
                if any(each in self._needs for each in operands):
                    self._needs[node] = needs
            elif is_op and node.target is operator.getitem and operands[0] in self._needs:
                self._needs[node] = needs
            elif is_op and tensor_types(node) and node not in sizes.makers:
                is_fed = all(tensor_types(x) or sizes.number(x) is not None for x in operands)
                if needs and is_fed and key_of(node) not in kept:
                    self._needs[node] = needs
                    if checks and _may_refuse_values(node):
                        kept[key_of(node)] = _UNCHECKED.format("values are valid")
                elif self._constants.issuperset(operands):
                    self._constants.add(node)
            elif constant_of(node) is not None:
                self._constants.add(node)

    def run(self) -> None:
        stage = self._stages()
        for node in sorted(stage, key=stage.__getitem__):
            self._graph.output_node().prepend(node)
        built = []
        for nodes in self._groups(stage):
            ops = [node for node in nodes if tensor_types(node)]
            feeds_a_maker = any(user in self._sizes.makers for node in ops for user in node.users)
            if feeds_a_maker and is_light(ops):
                self._kept.update(dict.fromkeys(map(key_of, ops), TOO_SMALL))
            elif ops:
                built.append((nodes, self._call_for(nodes, _last_of(stage, stage[nodes[0]]))))
        for _, results in built:
            for node, result in results.items():
                node.replace_all_uses_with(result)
        for node in reversed([node for nodes, _ in built for node in nodes]):
            self._graph.erase_node(node)
        self._settle(stage)

    def _settle(self, nodes: Container[Node]) -> None:
        """Gives the ops outside the blocks those sizes that turn out to follow from the inputs'."""
        for node in self._graph.nodes:
            type = self._sizes.type(node)
            if node.op != "call_function" or not tensor_types(node):
                continue
            is_settled = all(_is_checkable(x, self._ranges) for x in pytree.tree_leaves(type))
            if node in self._sizes.makers:
                if is_settled and type != type_of(node) and node.target is not operator.getitem:
                    self._kept.setdefault(key_of(node), BY_DATA)
            elif node in nodes:
                put_values(node, self._values(node.all_input_nodes, self._ranges))
            if is_settled:
                annotate(node, type=type)

    def _values(self, nodes: Iterable[Node], ranges: Ranges) -> dict[Node, Any]:
        """An expression for each number among the nodes that follows from sizes in the ranges."""
        numbers = ((node, self._sizes.number(node)) for node in nodes)
        return {
            node: Symbolic(number) if number.free_symbols else plain(number)
            for node, number in numbers
            if number is not None and number.free_symbols <= ranges.keys()
        }

    def _stages(self) -> dict[Node, int]:
        """Odd stages are blocks. A node goes in the first stage of its kind that can take it."""
        stage: dict[Node, int] = {}
        inside, last_effect = self._needs, 0
        for node in (node for node in self._graph.nodes if node.op == "call_function"):
            owners = [self._sizes.made[symbol].owner for symbol in inside.get(node, ())]
            earliest = max((stage.get(x, 0) for x in (*node.all_input_nodes, *owners)), default=0)
            if has_effect(node):
                earliest = max(earliest, last_effect)
            if node.target is aten.copy_.default:
                earliest = max(stage.values(), default=0)  # After every read of what it writes.
            stage[node] = earliest + (earliest % 2 != (node in inside))
            last_effect = stage[node] if has_effect(node) else last_effect
        for node in reversed(stage):  # A side branch joins the block that it feeds.
            if node in inside and node.users and all(user in inside for user in node.users):
                stage[node] = min(stage[user] for user in node.users)
        for node in stage:
            if node in inside and node.target is operator.getitem:
                stage[node] = stage[node.all_input_nodes[0]]
        return stage

    def _groups(self, stage: dict[Node, int]) -> list[list[Node]]:
        """The nodes of each block. Unrelated sizes get a block each, as one may be 0 alone."""
        leaders: dict[Any, Any] = {}

        def leader(item: Any) -> Any:
            while leaders.setdefault(item, item) != item:
                leaders[item] = item = leaders[leaders[item]]
            return item

        for node, needs in self._needs.items():
            operands = [x for x in node.all_input_nodes if stage.get(x) == stage[node]]
            for other in (*operands, *((stage[node], symbol) for symbol in needs)):
                leaders[leader(other)] = leader(node)
        groups = defaultdict(list)
        for node in sorted(self._needs, key=stage.__getitem__):
            groups[leader(node)].append(node)
        return list(groups.values())

    def _call_for(self, nodes: list[Node], last: Node) -> dict[Node, Node]:
        """Adds the node that runs these. Gives what is to stand for each that is read outside."""
        graph, sizes, inside = self._graph, self._sizes, set(nodes)
        outputs = [node for node in nodes if not inside.issuperset(node.users)]
        copied = sorted({*nodes, *_ancestors(nodes, self._constants)})
        made = {s: x for s, x in sizes.made.items() if any(s in self._needs[n] for n in nodes)}
        read = (operand for node in nodes for operand in node.all_input_nodes)
        outside = (each for each in read if each not in inside and each not in self._constants)
        operands = list(dict.fromkeys([*(each.owner for each in made.values()), *outside]))
        ranges = self._ranges_for(nodes, [*nodes, *operands], made)
        types = list(map(sizes.type, operands))
        kwargs: dict[str, Any] = {
            "sources": [
                (symbol, operands.index(x.owner), x.axis, ranges[symbol].min, ranges[symbol].max)
                for symbol, x in made.items()
            ],
            "types": [each if _is_checkable(each, ranges) else None for each in types],
            "known": [(symbol, Symbolic(symbol)) for symbol in self._ranges],
        }
        lowered, captured = _block(copied, operands, outputs), _block(copied, operands, outputs)
        for copy in captured[0].nodes:
            if copy.op == "call_function":
                annotate(copy, place=Place.HOST)
        self._specialize(*lowered, ranges)
        with graph.inserting_before(last.next):
            blocks = [graph.create_node("get_attr", "block") for _ in range(2)]
            call = graph.call_function(run_bounded, (*blocks, tuple(operands)), kwargs)
            results = [
                graph.call_function(operator.getitem, (call, i)) for i in range(len(outputs))
            ]
        annotate(blocks[0], block=lowered[0], ranges=ranges)
        annotate(blocks[1], block=captured[0])
        for node in (*blocks, call, *results):
            annotate(node, key=key_of(nodes[0]), origin=origin_of(nodes[0]))
        annotate(call, type=list(map(type_of, outputs)), place=Place.HOST)
        for result, output in zip(results, outputs, strict=True):
            annotate(result, type=type_of(output))
        return dict(zip(outputs, results, strict=True))

    def _specialize(self, block: Graph, copies: dict[Node, Node], ranges: Ranges) -> None:
        """Puts the block's types in our symbols, and expressions in place of its numbers."""
        numbers = {copies[node]: value for node, value in self._values(copies, ranges).items()}
        for node, copy in copies.items():
            annotate(copy, type=self._sizes.type(node))
        for node in block.nodes:
            put_values(node, numbers)
            if not always_fits(node, ranges):
                self._kept[key_of(node)] = _UNCHECKED.format("sizes fit")

    def _ranges_for(self, nodes: list[Node], typed: Sequence[Node], made: Any) -> Ranges:
        """The inputs' ranges, and for each size that an op makes, the part that engines take."""
        ranges = {**self._ranges, **{s: Range(x.low, x.low, x.high) for s, x in made.items()}}
        leaves = pytree.tree_leaves(list(map(self._sizes.type, typed)))
        types = [each for each in dict.fromkeys(leaves) if _is_checkable(each, ranges)]
        floors = [(dim, 1) for each in types for dim in each.shape]
        for node in nodes:  # The trace took it that a size which depends on data is not 1.
            if getattr(node.target, "overloadpacket", None) is aten.squeeze:
                shape = self._sizes.type(node.all_input_nodes[0]).shape
                axes: Any = pytree.tree_leaves(node.args[1:]) or range(len(shape))
                floors += [(shape[axis], 2) for axis in axes if shape]
        for dim, floor in floors:
            for symbol in getattr(dim, "free_symbols", set()) & made.keys():
                low, _, high = ranges[symbol]
                for least in range(low, min(low + _MAX_RAISED_MIN, high) + 1):
                    raised = {**ranges, symbol: Range(least, least, high)}
                    if bounds(dim, raised)[0] >= floor:
                        ranges = raised
                        break
        for type in types:
            symbols = [symbol for symbol in made if symbol in type.symbols]
            limit = MAX_GUESSED_VOLUME if any(made[s].is_guess for s in symbols) else MAX_VOLUME
            while symbols and math.prod(bounds(dim, ranges)[1] for dim in type.shape) > limit:
                low, _, high = ranges[symbol := max(symbols, key=lambda s: ranges[s].max)]
                if high // 2 < max(low, _OPT):
                    break
                ranges[symbol] = Range(low, low, high // 2)
        for symbol in made:
            low, _, high = ranges[symbol]
            ranges[symbol] = Range(low, min(max(low, _OPT), high), high)
        return ranges


def _may_refuse_values(node: Node) -> bool:
    operands = (each for operand in node.all_input_nodes for each in tensor_types(operand))
    return "cross_entropy" in str(node.target) or not all(
        x.dtype.is_floating_point for x in operands
    )


def _is_checkable(type: Any, ranges: Ranges) -> bool:
    return isinstance(type, TensorType) and type.symbols <= ranges.keys()


def _last_of(stage: dict[Node, int], number: int) -> Node:
    return next(node for node in reversed(stage) if stage[node] == number)


def _ancestors(nodes: Iterable[Node], among: set[Node]) -> set[Node]:
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        new = among.intersection(pending.pop().all_input_nodes) - found
        found |= new
        pending += new
    return found


def _block(
    nodes: Sequence[Node], operands: Sequence[Node], outputs: Sequence[Node]
) -> tuple[Graph, dict[Node, Node]]:
    """A graph of copies of the nodes, and the copy of each node and operand."""
    block = Graph()
    copies = {operand: block.placeholder(operand.name) for operand in operands}
    for operand, placeholder in copies.items():
        annotate(placeholder, type=type_of(operand))
    for node in nodes:
        copies[node] = block.node_copy(node, copies.__getitem__)
    block.output(tuple(copies[node] for node in outputs))
    return block, copies
