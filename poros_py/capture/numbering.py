"""Value numbering, which tells whether two graphs do the same work."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from poros_py.graph.metadata import attribute_of, block_of, names_of
from poros_py.graph.symbols import Sizes, Symbolic, evaluate
from poros_py.graph.types import TensorType, constant_of, has_effect, named_arguments, type_of

aten = torch.ops.aten

ZEROS = "zeros"
_ZEROS = (aten.zeros, aten.zeros_like, aten.new_zeros)
# Each does nothing if its result has its operand's type.
_RENAMINGS = (
    *(aten.alias, aten.clone, aten.contiguous, aten.detach, aten.to, aten._to_copy),
    *(aten.expand, aten.reshape, aten.slice),
)


class Numbering:
    """Numbers values so that those computed alike, at these sizes, get the same number."""

    def __init__(self, points: Sequence[Sizes]) -> None:
        self._points = points
        self._numbers: dict[Any, int] = {}
        self._tensors: dict[Any, list[torch.Tensor]] = {}
        self._size = functools.lru_cache(maxsize=None, typed=True)(self._evaluated)

    def of(self, graph: Graph) -> tuple[int, ...]:
        """The numbers of the graph's results and effects."""
        values = self.values(graph, {})
        return tuple(values[n] for n in graph.nodes if n.op == "output" or has_effect(n))

    def named(self, name: Any, type: TensorType) -> int:
        """The number of a value that is known by a name, such as `ZEROS`."""
        return self._number("named", name, self._described(type, {}))

    def values(self, graph: Graph, inputs: Mapping[Node, int]) -> dict[Node, int]:
        """The number of each node. A placeholder that is not in `inputs` goes by its position."""
        values = dict(inputs)
        for position, node in enumerate(graph.find_nodes(op="placeholder")):
            values.setdefault(node, self._number(position, self._described(type_of(node), values)))
        for node in graph.nodes:
            if node not in values:
                values[node] = self._value(node, values)
        return values

    def _value(self, node: Node, values: dict[Node, int]) -> int:
        type = self._described(type_of(node), values)
        if block := block_of(node):
            return self._number(self.of(block))
        if node.op == "get_attr":
            return self._number(self._identity(node))
        if getattr(node.target, "overloadpacket", None) in _ZEROS:
            return self.named(ZEROS, type_of(node))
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
