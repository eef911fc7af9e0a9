"""Gives an op the tensor that a number was read from, so that it need not go through the host."""

import operator
from collections.abc import Container
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from poros_py.graph.evaluation import run_node
from poros_py.graph.importing import NUMBER_READS
from poros_py.graph.metadata import annotate, key_of
from poros_py.graph.origin import origin_of
from poros_py.graph.symbols import Symbolic
from poros_py.graph.torch_private import OpOverload, pytree
from poros_py.graph.types import (
    HALF_DTYPES,
    TensorType,
    constant_of,
    has_effect,
    named_arguments,
    put_values,
    remove_dead_nodes,
    tensor_types,
    type_of,
)

aten = torch.ops.aten

_ARITHMETIC: dict[Any, Any] = {
    operator.add: aten.add.Tensor,
    operator.sub: aten.sub.Tensor,
    operator.mul: aten.mul.Tensor,
    operator.neg: aten.neg.default,
}
_FILLS = (aten.full, aten.new_full, aten.full_like, aten.fill, aten.scalar_tensor)
_COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)
_PROMOTING = (aten.add, aten.sub, aten.mul, aten.div, aten.clamp, aten.clamp_min, aten.clamp_max)


def keep_numbers_in_tensors(graph: Graph, kept: Container[int]) -> None:
    """Replaces a number that is read from a weight by its value, and others by 0-d tensors.

    `kept` holds the keys of the nodes that are to stay as they are.
    """
    if not any(graph.find_nodes(op="call_function", target=read) for read in NUMBER_READS):
        return
    constants = _Constants(graph)
    for node in list(graph.nodes):
        numbers = [each for each in node.all_input_nodes if _is_number(each)]
        if not numbers or not isinstance(node.target, OpOverload) or not tensor_types(node):
            continue
        if key_of(node) not in kept:
            values = {each: constants.value(each) for each in numbers if each in constants}
            put_values(node, values)
            if len(values) < len(numbers) and isinstance(type_of(node), TensorType):
                _Rewriter(node).run()
    remove_dead_nodes(graph)


def count_without_picking(graph: Graph, kept: Container[int]) -> None:
    """Sums a mask where the model only checks how many it picks, as `x[mask].numel() == n` does."""
    for node in graph.find_nodes(op="call_function", target=aten.index.Tensor):
        masks: Any = node.args[1]
        if len(masks) != 1 or type_of(masks[0]).dtype != torch.bool or key_of(node) in kept:
            continue
        is_counted = all(
            user.target is aten.sym_size.int and user.args[1] == 0 for user in node.users
        )
        if is_counted and node.users and _only_feeds_assertions(node):
            with graph.inserting_before(node):
                total = graph.call_function(aten.sum.default, (masks[0],))
                count = graph.call_function(aten.item.default, (total,))
            for made, type in ((total, TensorType(torch.int64, ())), (count, None)):
                annotate(made, type=type, key=key_of(node), origin=origin_of(node))
            for user in list(node.users):
                user.replace_all_uses_with(count)
                graph.erase_node(user)
            graph.erase_node(node)


def _only_feeds_assertions(node: Node) -> bool:
    return all(_is_number(user) and _only_feeds_assertions(user) for user in node.users)


def _is_number(node: Node) -> bool:
    return node.op == "call_function" and type_of(node) is None


class _Constants:
    """The nodes that follow from weights alone. Only those that are asked for are computed."""

    def __init__(self, graph: Graph) -> None:
        self._values = {n: value for n in graph.nodes if (value := constant_of(n)) is not None}
        self._nodes = set(self._values)
        for node in graph.nodes:
            is_built_in = getattr(node.target, "namespace", "aten") == "aten"
            if node.op == "call_function" and is_built_in and not has_effect(node):
                is_fixed = Symbolic not in map(type, pytree.tree_leaves((node.args, node.kwargs)))
                if is_fixed and self._nodes.issuperset(node.all_input_nodes):
                    self._nodes.add(node)

    def __contains__(self, node: Node) -> bool:
        return node in self._nodes

    def value(self, node: Node) -> Any:
        needed, pending = set(), [node]
        while pending:
            if (each := pending.pop()) not in self._values and each not in needed:
                needed.add(each)
                pending += each.all_input_nodes
        for each in sorted(needed):
            self._values[each] = run_node(each, self._values, {})
        return self._values[node]


class _Rewriter:
    """Says one op in ops that take tensors, with the dtypes that PyTorch gives a number."""

    def __init__(self, node: Node) -> None:
        self._node, self._type = node, type_of(node)

    def run(self) -> None:
        node, dtype = self._node, self._type.dtype
        packet, given = node.target.overloadpacket, named_arguments(node)  # type: ignore[union-attr]
        scalars = {name: x for name, x in given.items() if isinstance(x, Node) and _is_number(x)}
        count = sum(map(_is_number, node.all_input_nodes))
        if len(set(scalars.values())) < count or not all(map(_dtype_of, scalars.values())):
            return
        if packet in _FILLS and self._is_shaped_by_inputs():
            (value,) = scalars.values()
            sizes = [Symbolic(n) if isinstance(n, sympy.Basic) else n for n in self._type.shape]
            made = self._call(aten.expand.default, self._type, self._tensor(value, dtype), sizes)
            made = self._call(aten.clone.default, self._type, made)
        elif packet is aten.narrow and scalars.keys() == {"start"} and self._is_shaped_by_inputs():
            if not all(each.name.startswith("size(") for each in type_of(given["self"]).symbols):
                return
            made = self._gathered(given["self"], given["dim"], given["start"], given["length"])
        elif packet is aten.masked_fill:
            value = self._tensor(given["value"], dtype)
            made = self._call(aten.where.self, self._type, given["mask"], value, given["self"])
        elif packet in (*_COMPARISONS, *_PROMOTING) and scalars.keys() <= {"other", "min", "max"}:
            if given.get("alpha", 1) != 1 or given.get("rounding_mode"):
                return
            made = self._pointwise(packet, given)
        else:
            return
        node.replace_all_uses_with(made)

    def _is_shaped_by_inputs(self) -> bool:
        return all(symbol.name.startswith("size(") for symbol in self._type.symbols)

    def _gathered(self, x: Node, dim: int, start: Node, length: Any) -> Node:
        """`narrow`, whose start may count from the end."""
        type, size = TensorType(torch.int64, (self._type.shape[dim],)), type_of(x).shape[dim]
        places = self._call(aten.arange.default, type, length)
        places = self._call(aten.add.Tensor, type, places, self._tensor(start, torch.int64))
        size = size if isinstance(size, int) else Symbolic(size)
        places = self._call(aten.remainder.Scalar, type, places, size)
        return self._call(aten.index_select.default, self._type, x, dim, places)

    def _pointwise(self, packet: Any, given: dict[str, Any]) -> Node:
        x, others = given["self"], [given[n] for n in ("other", "min", "max") if n in given]
        dtype = self._type.dtype
        if packet in _COMPARISONS:
            kind = _dtype_of(others[0])
            example = 0.0 if kind is torch.float32 else 0 if kind is torch.int64 else False
            dtype = torch.result_type(torch.empty(1, dtype=type_of(x).dtype), example)
        elif dtype in HALF_DTYPES:
            dtype = torch.float32  # The number may be past fp16's range while the result is not.
        operands = [None if each is None else self._tensor(each, dtype) for each in others]
        is_wider = packet not in _COMPARISONS and dtype != self._type.dtype
        type = TensorType(dtype, self._type.shape) if is_wider else self._type
        made = self._call(packet.Tensor, type, self._cast(x, dtype), *operands)
        return self._cast(made, self._type.dtype)

    def _tensor(self, number: Any, dtype: torch.dtype) -> Node:
        """The number as a 0-d tensor."""
        if not isinstance(number, Node):
            return self._call(
                aten.scalar_tensor.default, TensorType(dtype, ()), number, dtype=dtype
            )
        own = _dtype_of(number)
        assert own is not None
        if number.target in NUMBER_READS:
            (source,) = number.all_input_nodes
            scalar = TensorType(type_of(source).dtype, ())
            made = self._call(aten.reshape.default, scalar, source, [])
        elif number.target is torch.sym_float:
            made = self._tensor(number.args[0], own)
        else:
            operands = [self._tensor(each, own) for each in number.args]
            made = self._call(_ARITHMETIC[number.target], TensorType(own, ()), *operands)
        return self._cast(made, dtype)

    def _cast(self, x: Node, dtype: torch.dtype) -> Node:
        if type_of(x).dtype == dtype:
            return x
        return self._call(
            aten._to_copy.default, TensorType(dtype, type_of(x).shape), x, dtype=dtype
        )

    def _call(self, op: Any, type: TensorType, *args: Any, **kwargs: Any) -> Node:
        with self._node.graph.inserting_before(self._node):
            made = self._node.graph.call_function(op, args, kwargs)
        annotate(made, type=type, key=key_of(self._node), origin=origin_of(self._node))
        return made


def _dtype_of(number: Any) -> torch.dtype | None:
    """The dtype that holds the number in an engine. None if an engine cannot compute it."""
    if isinstance(number, Symbolic):
        return torch.int64 if getattr(number.expr, "is_integer", False) else None
    if not isinstance(number, Node):
        return {bool: torch.bool, int: torch.int64, float: torch.float32}.get(type(number))
    if number.target in NUMBER_READS:
        dtype: torch.dtype = type_of(number.all_input_nodes[0]).dtype
        if dtype.is_complex or dtype == torch.float64:
            return None
        return (
            dtype
            if dtype == torch.bool
            else torch.float32
            if dtype.is_floating_point
            else torch.int64
        )
    kinds = set(map(_dtype_of, number.args))
    if number.target is torch.sym_float and None not in kinds:
        return torch.float32
    # Python computes floats in float64, so only arithmetic on ints is the same in an engine.
    return torch.int64 if number.target in _ARITHMETIC and kinds == {torch.int64} else None
