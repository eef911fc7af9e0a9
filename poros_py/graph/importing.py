"""Copies a graph that PyTorch traced into ours, which has no fake tensors and no size nodes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from poros_py.errors import Unsupported
from poros_py.graph.metadata import annotate
from poros_py.graph.origin import Origin
from poros_py.graph.symbols import Symbolic, plain
from poros_py.graph.torch_private import assert_scalar, expression_as_made, storage_id
from poros_py.graph.types import TensorType, add_constant

aten = torch.ops.aten

NUMBER_READS = (aten.item.default, aten._local_scalar_dense.default)
SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NUMBERS = (*SYMBOLIC_TYPES, int, float)

# An engine's results are contiguous whatever PyTorch's were, so no op may rely on a layout.
_LAYOUT_FREE: dict[Any, Any] = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}
_STRIDED = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)
_TRACE_ONLY = (
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)


class Importer:
    """Copies traced graphs into ours.

    `rename` maps the trace's input sizes to ours; any other symbol depends on data.
    """

    def __init__(
        self, rename: Mapping[sympy.Symbol, Any], origin: Callable[[Node], Origin]
    ) -> None:
        self._rename = dict(rename)
        self._origin = origin

    def copy(self, traced: GraphModule, operands: Sequence[Any], graph: Graph) -> Any:
        """Adds the nodes at the graph's insertion point, and returns what they yield."""
        values = dict(zip(traced.graph.find_nodes(op="placeholder"), operands, strict=True))
        owners: dict[int, Node] = {}
        for node in _own_assertions_first(traced.graph):
            if isinstance(example := node.meta.get("val"), torch.Tensor):
                if example.layout != torch.strided:
                    raise Unsupported(f"{node.target} makes a sparse tensor; keep tensors dense")
                owners.setdefault(storage_id(example), node)
            if (number := self._number(example)) is not None:
                values[node] = number
            elif node.op == "get_attr":
                values[node] = self._attribute(getattr(traced, str(node.target)), graph)
            elif node.target is assert_scalar:
                self._as_traced(node, values, graph)
            elif node.target in _STRIDED:
                values[node] = self._strided(node, values, owners, graph)
            elif node.op == "call_function" and node.target not in _TRACE_ONLY:
                target = _LAYOUT_FREE.get(node.target, node.target)
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                type = self.type(example)
                if target is aten.reshape.default and type and len(args) > 1:
                    type = _with_given_sizes(type, args[1])
                values[node] = self._call(graph, node, target, args, kwargs, type)
                if isinstance(example, torch.SymInt) and node.target in NUMBER_READS:
                    annotate(values[node], number=self._expr(example))
        return map_arg(traced.graph.output_node().args[0], values.__getitem__)

    def type(self, example: Any) -> Any:
        if isinstance(example, torch.Tensor):
            return TensorType(example.dtype, tuple(map(self._expr, example.shape)))
        if isinstance(example, list | tuple):
            return [self.type(item) for item in example]
        return None

    def _expr(self, number: Any) -> Any:
        if isinstance(number, SYMBOLIC_TYPES):
            return plain(number.node.expr.xreplace(self._rename))
        return number

    def _number(self, example: Any) -> Any:
        """The value of a number that follows from the inputs' sizes, or None."""
        if not isinstance(example, SYMBOLIC_TYPES):
            return example if isinstance(example, int | float) else None
        if not example.node.expr.free_symbols <= self._rename.keys():
            return None
        expr = self._expr(example)
        if isinstance(expr, sympy.Basic):
            return Symbolic(expr)
        return float(expr) if isinstance(example, torch.SymFloat) else expr

    def _call(
        self, graph: Graph, like: Node, target: Any, args: Any, kwargs: Any, type: Any
    ) -> Node:
        node = graph.create_node("call_function", target, tuple(args), dict(kwargs), like.name)
        annotate(node, type=type, origin=self._origin(like))
        return node

    def _as_traced(self, node: Node, values: dict[Node, Any], graph: Graph) -> Any:
        """An assertion and its operands, without what the trace has learnt from that assertion."""
        if node in values and (isinstance(values[node], Node) or not self._rests_on_data(node)):
            return values[node]
        args, kwargs = map_arg(
            (node.args, node.kwargs), lambda operand: self._as_traced(operand, values, graph)
        )
        return self._call(graph, node, node.target, args, kwargs, None)

    def _rests_on_data(self, node: Node) -> bool:
        """Asks what the number is read from too: PyTorch 2.11 keeps only the value asserted."""
        example, operands = node.meta.get("val"), node.all_input_nodes
        if not isinstance(example, _NUMBERS):
            return False
        numbers = [example]
        if node.target is aten.sym_size.int:
            numbers.append(operands[0].meta["val"].shape[node.args[1]])
        made = [expression_as_made(x) for x in numbers if isinstance(x, SYMBOLIC_TYPES)]
        return (
            node.target in NUMBER_READS
            or any(not each.free_symbols <= self._rename.keys() for each in made)
            or any(map(self._rests_on_data, operands))
        )

    def _attribute(self, value: Any, graph: Graph) -> Node:
        if isinstance(value, torch.Tensor):
            return add_constant(graph, value.detach().cpu())
        node = graph.create_node("get_attr", "block")
        if not isinstance(value, GraphModule):
            annotate(node, object=value)
            return node
        annotate(node, block=(block := Graph()))
        operands = []
        for placeholder in value.graph.find_nodes(op="placeholder"):
            operands.append(block.placeholder(placeholder.name))
            annotate(operands[-1], type=self.type(placeholder.meta.get("val")))
        results = self.copy(value, operands, block)
        block.output(tuple(results) if isinstance(results, list | tuple) else results)
        return node

    def _strided(
        self, node: Node, values: dict[Node, Any], owners: dict[int, Node], graph: Graph
    ) -> Node:
        """Applies the op to the whole storage, laid out as it was in the trace."""
        source: Any = node.args[0]
        owner = owners[storage_id(source.meta["val"])]
        whole = owner.meta["val"]
        order = sorted(range(whole.ndim), key=lambda axis: -_hint(whole.stride(axis)))
        if node.target == aten.as_strided_scatter.default and order != sorted(order):
            raise Unsupported("as_strided_scatter into a transposed tensor; make it contiguous")
        shape = self.type(whole).shape
        dense_type = TensorType(whole.dtype, tuple(shape[axis] for axis in order))
        dense = self._call(
            graph, node, aten.permute.default, (values[owner], order), {}, dense_type
        )
        dense = self._call(
            graph, node, aten.clone.default, (dense,), {"memory_format": torch.contiguous_format},
            dense_type,
        )  # fmt: skip
        count = 4 if node.target == aten.as_strided_scatter.default else 3
        offset = node.args[count] if len(node.args) > count else node.kwargs.get("storage_offset")
        rest = map_arg([*node.args[1:count], offset], values.__getitem__)
        if offset is None:
            rest = [*rest[:-1], map_aggregate(source.meta["val"].storage_offset(), self._number)]
        return self._call(graph, node, node.target, (dense, *rest), {}, self.type(node.meta["val"]))


def _with_given_sizes(type: TensorType, sizes: Any) -> TensorType:
    """A reshape's type. Export spells a size of 64 as `n // (n // 64)`, whose bounds are loose."""
    pairs = zip(sizes, type.shape, strict=True)
    return TensorType(type.dtype, tuple(n if isinstance(n, int) and n > 0 else x for n, x in pairs))


def is_assumption(node: Node) -> bool:
    """Whether it asserts what the trace took for granted of a size that depends on data."""
    return node.target is assert_scalar and str(node.args[1]).startswith("Runtime assertion")


def _own_assertions_first(graph: Graph) -> Iterator[Node]:
    """The nodes, with the model's own assertions moved ahead of export's.

    Export puts a twin, with a message that says little, ahead of each of the model's own.
    """
    twins: list[Node] = []
    for node in graph.nodes:
        if is_assumption(node):
            twins.append(node)
            continue
        if node.target is not assert_scalar and not isinstance(node.meta.get("val"), _NUMBERS):
            yield from twins
            twins = []
        yield node


def _hint(size: Any) -> int:
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)
