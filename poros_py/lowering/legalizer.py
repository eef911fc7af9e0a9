"""Decides for each node: a constant, a converter, a decomposition, or PyTorch and why."""

import functools
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch
from torch.fx import Graph, Node

from poros_py.errors import Unsupported
from poros_py.graph.evaluation import CONTROL_FLOW
from poros_py.graph.metadata import (
    Place,
    annotate,
    block_of,
    keep_in_torch,
    key_of,
    metadata,
    place_of,
)
from poros_py.graph.origin import origin_of
from poros_py.graph.symbols import Ranges
from poros_py.graph.torch_private import HigherOrderOperator, OpOverload, pytree
from poros_py.graph.types import (
    TensorType,
    add_constant,
    has_effect,
    is_random,
    remove_dead_nodes,
    tensor_types,
    type_of,
)
from poros_py.lowering.decomposing import Decomposer, Definition, definitions_of
from poros_py.lowering.dtypes import emulation_of, float64, is_emulated
from poros_py.lowering.dtypes.edges import place_edge, skip_stack, widen_cast_operand
from poros_py.lowering.folding import fold, widens_quantized_weight
from poros_py.network.provenance import note_decomposition
from poros_py.network.registry import converter_for, decomposition_for, users_converter_for
from poros_py.network.translation import beyond_engines, note_unconverted, why_not

aten = torch.ops.aten

_ON_NUMBERS = (
    "aten::_assert",
    "aten::sym_",
    "aten::_local_scalar",
    "aten::item",
    "aten::is_nonzero",
    "poros::check",
)
MAX_DEPTH = 12
ASKED_FOR = "torch_ops asks for it in PyTorch"


class Legalizer:
    """Lowers each node of a graph to ops that convert, or marks it as a fallback.

    `kept` gives the reason for each captured node, by its key, that is to stay in PyTorch.
    """

    def __init__(self, ranges: Ranges, kept: Mapping[int, str], torch_ops: Set[str]) -> None:
        self.ranges = ranges
        self._kept = kept
        self._torch_ops = torch_ops
        self._listings: dict[Definition, Definition] = {}
        """Each function as one that returns a list. Traces are kept by their function."""

    @functools.cached_property
    def _decomposer(self) -> Decomposer:
        return Decomposer(self.ranges)

    def run(self, graph: Graph) -> None:
        for node in list(graph.nodes):
            if block := block_of(node):
                if all(user.target in CONTROL_FLOW for user in node.users):
                    self.run(block)
            elif node.op == "placeholder":
                _replace_if_empty(node)
            elif node.op == "call_function" and (node.users or has_effect(node)):
                self._select(node)
        for result in graph.output_node().all_input_nodes:
            if float64.is_widened_result(result):
                self._decompose(result, float64.from_bits, ())
        remove_dead_nodes(graph)

    def replace(self, nodes: Sequence[Node], function: Definition, args: tuple[Any, ...]) -> bool:
        """Puts a function's results in the nodes' places, if all of it converts."""
        graph, types = nodes[0].graph, [type_of(node) for node in nodes]
        with graph.inserting_before(nodes[0]):
            call = graph.call_function(function, args)
            results = [graph.call_function(operator.getitem, (call, i)) for i in range(len(nodes))]
        for operand in call.all_input_nodes:
            if operand.op == "get_attr" and operand > call:
                call.prepend(operand)
        annotate(call, **metadata(nodes[0]))
        annotate(call, type=types)
        for result, type in zip(results, types, strict=True):
            annotate(result, type=type)
        holder = graph.call_function(tuple, (results,))
        listing = self._listings.setdefault(function, _listing(function))
        is_done = self._decompose(call, listing, ()) is None
        replacements: Any = holder.args[0]
        graph.erase_node(holder)
        if is_done:
            for node, replacement in zip(nodes, replacements, strict=True):
                node.replace_all_uses_with(replacement)
        else:
            _erase_readers(call)
            graph.erase_node(call)
        return is_done

    def _select(self, node: Node) -> None:
        if _is_bookkeeping(node):
            annotate(node, place=Place.HOST)
        elif node.target is not operator.getitem and key_of(node) in self._kept:
            keep_in_torch(node, self._kept[key_of(node)])
            note_unconverted(node, self._kept[key_of(node)])
        elif reason := self._lower(node, ()):
            keep_in_torch(node, reason)

    def _lower(self, node: Node, within: tuple[Any, ...]) -> str | None:
        """Puts the node, or what stands for it, in an engine, or says why it cannot."""
        if widens_quantized_weight(node):
            reason = self._place(node, within)
            return None if reason is None or fold(node) else reason
        return None if fold(node) else self._place(node, within)

    def _place(self, node: Node, within: tuple[Any, ...]) -> str | None:
        if node.target is operator.getitem:
            parent: Any = node.args[0]
            annotate(node, place=Place.ENGINE if place_of(parent) is Place.ENGINE else Place.HOST)
            return None
        if self._torch_ops and not self._torch_ops.isdisjoint(_names(node)):
            return ASKED_FOR
        if is_random(node):
            return "it draws random numbers, which only PyTorch can match; is the model in eval()?"
        if has_effect(node):
            return "it writes in place"
        if place_edge(node) or (within and skip_stack(node)):
            return None
        widen_cast_operand(node)
        emulation = emulation_of(node) if len(within) <= MAX_DEPTH else None
        if emulation and (not users_converter_for(node.target) or why_not(node, self.ranges)):
            return self._decompose(node, emulation, (*within, emulation))
        if (reason := why_not(node, self.ranges)) is None:
            annotate(node, place=Place.ENGINE)
            return None
        has_way_round = is_emulated(node) or decomposition_for(node.target)
        is_hopeless = not has_way_round and beyond_engines(node, self.ranges)
        if is_hopeless or node.target in within or len(within) > MAX_DEPTH:
            return reason
        failures = []
        for definition in definitions_of(node.target):
            if (failure := self._decompose(node, definition, (*within, node.target))) is None:
                return None
            failures.append(failure)
        return failures[0] if failures and converter_for(node.target) is None else reason

    def _decompose(self, node: Node, definition: Definition, within: tuple[Any, ...]) -> str | None:
        """Keeps the decomposition only if all of it converts."""
        graph, before = node.graph, node.prev
        try:
            results = _only_read(node, self._decomposer.inline(node, definition))
            with graph.inserting_before(node):
                # It holds the results while the nodes that make them are replaced in their turn.
                holder = graph.call_function(tuple, (results,))
            for inner in _between(before, holder):
                annotate(inner, key=key_of(node))
                note_decomposition(inner, node, definition)
                if inner.op != "call_function" or not inner.users or _is_bookkeeping(inner):
                    continue
                if reason := self._lower(inner, within):
                    raise Unsupported(_blame(inner, reason))
            _substitute(node, holder.args[0])
        except Unsupported as refusal:
            for inner in reversed(_between(before, node)):
                graph.erase_node(inner)
            return str(refusal)
        graph.erase_node(holder)
        for inner in reversed(_between(before, node)):
            if not inner.users:
                graph.erase_node(inner)  # The decomposition's own assertions.
        graph.erase_node(node)
        return None


def _listing(function: Definition) -> Definition:
    return functools.wraps(function)(lambda *args: pytree.tree_leaves(function(*args)))


def _names(node: Node) -> list[str]:
    """The op's names, with and without its overload, and those of the source op that it is for."""
    names = [str(node.target), origin_of(node).op.replace("::", ".")]
    return [*names, *(".".join(name.split(".")[:2]) for name in names)]


def _is_bookkeeping(node: Node) -> bool:
    """Host work that is no fallback: control flow, its numbers and views, and writing state."""
    if place_of(node) is Place.HOST:
        return True
    if node.target in CONTROL_FLOW or (node.target is aten.copy_.default and not node.users):
        return True
    if isinstance(node.target, OpOverload):
        is_row_in_turn = node.target is aten.select.int and isinstance(node.args[2], Node)
        return is_row_in_turn or node.target.name().startswith(_ON_NUMBERS)
    return not tensor_types(node) and not isinstance(node.target, HigherOrderOperator)


def _replace_if_empty(placeholder: Node) -> None:
    type = type_of(placeholder)
    if isinstance(type, TensorType) and type.is_static and 0 in type.shape:
        graph = placeholder.graph
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            empty = add_constant(graph, torch.empty(type.shape, dtype=type.dtype))
        placeholder.replace_all_uses_with(empty, lambda user: not has_effect(user))


def _between(first: Node, last: Node) -> list[Node]:
    nodes, node = [], first.next
    while node is not last:
        nodes.append(node)
        node = node.next
    return nodes


def _blame(inner: Node, reason: str) -> str:
    return reason if reason.startswith("it needs ") else f"it needs {inner.target}, and {reason}"


def _only_read(node: Node, results: Any) -> Any:
    """The results, less those that nothing reads, which need not convert."""
    if not (isinstance(type_of(node), list) and isinstance(results, list | tuple)):
        return results
    read = {user.args[1] for user in node.users}
    return [each if index in read else None for index, each in enumerate(results)]


def _matched(node: Node, results: Any) -> list[tuple[Node, Any]]:
    """Each tensor that is read from the node, with what is to stand for it."""
    if not isinstance(type_of(node), list):
        return [(node, results[0] if isinstance(results, list | tuple) else results)]
    if isinstance(results, Node):
        readers = (user for user in results.users if user.target is operator.getitem)
        results = defaultdict(lambda: None, {user.args[1]: user for user in readers})
    return [pair for user in node.users for pair in _matched(user, results[user.args[1]])]


def _substitute(node: Node, results: Any) -> None:
    pairs = _matched(node, results)
    for old, new in pairs:
        if not isinstance(new, Node) or not _same_type(type_of(old), type_of(new)):
            raise Unsupported(f"its decomposition does not give {type_of(old)}")
    for old, new in pairs:
        old.replace_all_uses_with(new)
    _erase_readers(node)


def _erase_readers(node: Node) -> None:
    for user in list(node.users):
        _erase_readers(user)
        node.graph.erase_node(user)


def _same_type(old: TensorType, new: TensorType) -> bool:
    sizes = zip(old.shape, new.shape, strict=False)
    differ = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
    return not differ and (old.dtype, len(old.shape)) == (new.dtype, len(new.shape))
