"""Lets one graph serve the sizes of another, where the two do the same work.

A model often asks about a size, most often whether it is 1, and goes on alike for both answers.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from poros_py.graph.guards import all_hold, probe_points
from poros_py.graph.metadata import attribute_of, block_of, names_of
from poros_py.graph.symbols import Sizes, Symbolic, evaluate
from poros_py.graph.types import TensorType, constant_of, has_effect, named_arguments, type_of
from poros_py.graph.variant import Variant

aten = torch.ops.aten

# Each does nothing if its result has its operand's type.
_RENAMINGS = (
    *(aten.alias, aten.clone, aten.contiguous, aten.detach, aten.to, aten._to_copy),
    *(aten.expand, aten.reshape, aten.slice),
)


def merged(known: Variant, other: Variant) -> Variant | None:
    """`known`, holding where `other` does too; None if it would do something else there."""
    points = [sizes for sizes in probe_points(known.ranges) if all_hold(other.guards, sizes)]
    broken = {guard for guard in known.guards if not all(map(guard.holds, points))}
    shapes_the_engine = any(guard.on_emptiness or guard.ties_two_sizes for guard in broken)
    if not points or shapes_the_engine or known.outputs != other.outputs:
        return None
    work = _Work(points)
    try:
        if work.of(known.graph) != work.of(other.graph):
            return None
    except ZeroDivisionError:
        return None
    guards = tuple(
        dataclasses.replace(guard, unless=(*guard.unless, other.guards))
        if guard in broken
        else guard
        for guard in known.guards
    )
    return dataclasses.replace(known, guards=guards)


class _Work:
    """Numbers values so that those computed alike, at these sizes, get the same number."""

    def __init__(self, points: Sequence[Sizes]) -> None:
        self._points = points
        self._numbers: dict[Any, int] = {}
        self._tensors: dict[Any, list[torch.Tensor]] = {}
        self._size = functools.lru_cache(maxsize=None, typed=True)(self._evaluated)

    def of(self, graph: Graph) -> tuple[int, ...]:
        values: dict[Node, int] = {}
        for position, node in enumerate(graph.find_nodes(op="placeholder")):
            values[node] = self._number("input", position, self._described(type_of(node), values))
        for node in graph.nodes:
            if node not in values:
                values[node] = self._value(node, values)
        return tuple(values[n] for n in graph.nodes if n.op == "output" or has_effect(n))

    def _value(self, node: Node, values: dict[Node, int]) -> int:
        type = self._described(type_of(node), values)
        if block := block_of(node):
            return self._number(self.of(block))
        if node.op == "get_attr":
            return self._number(self._identity(node))
        if getattr(node.target, "overloadpacket", None) in _RENAMINGS:
            operand = node.all_input_nodes[0]
            if self._described(type_of(operand), values) == type:
                return values[operand]
        arguments: Any = (node.args, sorted(node.kwargs.items()))
        if node.target is aten.slice.Tensor:  # Export spells fixed and varying bounds differently.
            given = named_arguments(node)
            arguments = (given["self"], given["dim"], given["start"] or 0, given["step"])
        return self._number(node.target, self._described(arguments, values), type)

    def _described(self, value: Any, values: dict[Node, int]) -> Any:
        if isinstance(value, list | tuple):
            return tuple(self._described(item, values) for item in value)
        if isinstance(value, TensorType):
            return value.dtype, tuple(map(self._size, value.shape))
        if isinstance(value, Node):
            return "value", values[value]
        if isinstance(value, Symbolic):
            return self._size(value.expr)
        return self._size(value) if type(value) in (int, float) else repr(value)

    def _evaluated(self, expr: Any) -> int:
        if not getattr(expr, "free_symbols", set()) <= self._points[0].keys():
            return self._number(expr)
        return self._number(repr([evaluate(expr, sizes) for sizes in self._points]))

    def _identity(self, node: Node) -> Any:
        value = constant_of(node)
        if value is None:
            return "object", id(attribute_of(node))
        # Weights that are equal now may be given different values later.
        alike = self._tensors.setdefault((type_of(node), *names_of(node)), [])
        found = next((each for each in alike if each is value or each.equal(value)), None)
        if found is None:
            alike.append(found := value)
        return "constant", id(found)

    def _number(self, *parts: Any) -> int:
        return self._numbers.setdefault(parts, len(self._numbers))
