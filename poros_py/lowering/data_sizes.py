"""The sizes of a graph that depend on data: which op makes each, and how large it can be."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from poros_py.graph.metadata import number_of
from poros_py.graph.symbols import Dim, Range, Ranges, Symbolic, bounds, plain, size_symbol
from poros_py.graph.torch_private import OpOverload, assert_scalar, pytree, size_functions
from poros_py.graph.types import MASK_DTYPES, TensorType, named_arguments, tensor_types, type_of

aten = torch.ops.aten
Min, Max = size_functions.Min, size_functions.Max

GUESSED_BOUND = 2**14
"""For a size that nothing bounds, such as a sum of durations."""

_ENDLESS = 2**62
_ON_NUMBERS: dict[Any, Callable[..., Any]] = {
    **{op: op for op in (operator.add, operator.sub, operator.mul, operator.neg)},
    operator.floordiv: size_functions.FloorDiv,
    operator.mod: size_functions.PythonMod,
    operator.truediv: lambda a, b: (
        size_functions.IntTrueDiv if a.is_integer and b.is_integer else size_functions.FloatTrueDiv
    )(a, b),
    torch.sym_float: size_functions.ToFloat,
    torch.sym_min: Min,
    torch.sym_max: Max,
    torch.sym_sum: lambda *terms: sympy.Add(*pytree.tree_leaves(terms)),
    operator.ge: sympy.Ge,
    operator.gt: sympy.Gt,
    operator.le: sympy.Le,
    operator.lt: sympy.Lt,
    operator.eq: sympy.Eq,
    operator.ne: sympy.Ne,
}
_UNBOUNDED = (aten.repeat_interleave, aten.bincount, aten.one_hot)


@dataclass
class DataSize:
    """A size that is known once its owner has run."""

    owner: Node
    axis: int
    low: int
    high: int
    is_guess: bool


class DataSizes:
    """Gives a symbol of ours to each size that an op makes, and says other sizes in those."""

    def __init__(self, graph: Graph, ranges: Ranges) -> None:
        self._ranges = ranges
        self.made: dict[sympy.Symbol, DataSize] = {}
        self.makers: set[Node] = set()
        self._symbols: dict[sympy.Expr, sympy.Expr] = {}
        """Ours, by the trace's expression for the size."""
        self._dims: dict[Dim, Dim] = {}
        self._numbers: dict[Node, Any] = {}
        """The trace's expression for each number that follows from sizes."""
        self._read: set[Node] = set()
        """Those of them that rest on a tensor's values, and so count only in assertions."""
        self._asserted: list[Any] = []
        for node in graph.nodes:
            if node.target is assert_scalar and node.args[0] in self._numbers:
                self._asserted.append(self._numbers[node.args[0]])
            elif type_of(node) is None and (number := self._evaluated(node)) is not None:
                self._numbers[node] = number
                if number_of(node) is not None or not self._read.isdisjoint(node.all_input_nodes):
                    self._read.add(node)
        for node in graph.nodes:
            self._note(node)

    def type(self, node: Node) -> Any:
        """The node's type, in our symbols."""

        def renamed(each: TensorType) -> TensorType:
            return TensorType(each.dtype, tuple(self._dims.get(dim, dim) for dim in each.shape))

        return pytree.tree_map_only(TensorType, renamed, type_of(node))

    def number(self, node: Node) -> Any:
        """The node's value in our symbols, if it is a number that follows from sizes. Else None."""
        if node not in self._numbers or node in self._read:
            return None
        expr = self._renamed(self._numbers[node])
        return expr if self._is_known(expr) else None

    def symbols(self, node: Node) -> set[sympy.Symbol]:
        """The sizes made by ops that the node's own type or value has."""
        number = self.number(node)
        types = pytree.tree_leaves(self.type(node))
        found = [each.symbols for each in types if isinstance(each, TensorType)]
        return set().union(*found, getattr(number, "free_symbols", ())) & self.made.keys()

    def _evaluated(self, node: Node) -> Any:
        def resolve(argument: Any) -> Any:
            if isinstance(argument, Node):
                return self._numbers[argument]
            return argument.expr if isinstance(argument, Symbolic) else sympy.sympify(argument)

        if node.target in (aten.sym_size.int, aten.sym_numel.default):
            shape: Any = type_of(node.all_input_nodes[0]).shape
            return sympy.sympify(shape[node.args[1]] if node.args[1:] else math.prod(shape))
        if node.target in _ON_NUMBERS and all(x in self._numbers for x in node.all_input_nodes):
            arguments: Any = map_aggregate(node.args, resolve)
            try:
                return _ON_NUMBERS[node.target](*arguments)
            except (TypeError, AssertionError, ZeroDivisionError):
                return None  # Operands that PyTorch's functions do not take, such as floats.
        return number_of(node)

    def _note(self, node: Node) -> None:
        if _selects(node):
            self.makers.add(node)
        for type in tensor_types(node):
            for axis, dim in enumerate(type.shape):
                if isinstance(dim, int) or dim in self._dims:
                    continue
                if node.target is aten.slice.Tensor and not self._is_known(self._renamed(dim)):
                    self._note_slice(node, dim)
                ours = self._renamed(dim)
                if self._is_settled(ours):
                    self._dims[dim] = plain(ours)
                    continue
                self.makers.add(node)
                if type is not type_of(node):
                    continue  # Of several results, the one that is read owns it.
                if (equal := self._asserted_equal(dim)) is not None:
                    self._symbols[dim], self._dims[dim] = equal, plain(equal)
                else:
                    # Engines take no 0, but what is computed from it outside them must.
                    symbol = size_symbol(f"{node.name}, {axis} by data", may_be_zero=True)
                    self.made[symbol] = self._bounded(node, axis, dim, ours)
                    self._dims[dim] = self._symbols[dim] = symbol

    def _note_slice(self, node: Node, dim: Any) -> None:
        """PyTorch 2.11 makes a new symbol for `x[:5]`, though it follows from the size of `x`."""
        given = named_arguments(node)
        start, end = given["start"] or 0, _ENDLESS if given["end"] is None else given["end"]
        if dim.is_Symbol and given["step"] == 1 and type(start) is type(end) is int:
            size = self.type(given["self"]).shape[given["dim"]]
            first, last = (
                size if n >= _ENDLESS else Min(n, size) if n >= 0 else Max(size + n, 0)
                for n in (start, end)
            )
            self._symbols[dim] = Max(last - first, 0)

    def _is_settled(self, size: Any) -> bool:
        """Whether it needs no symbol. A sum does, as a part of it may be empty while it is not."""
        is_sum = size.is_Add and len(size.free_symbols & self.made.keys()) > 1
        return self._is_known(size) and not is_sum

    def _asserted_equal(self, dim: Any) -> Any:
        """An earlier size that each call checks this one to be equal to."""
        gaps = (each.lhs - each.rhs for each in self._asserted if isinstance(each, sympy.Eq))
        others = (dim + sign * gap for gap in gaps for sign in (1, -1))
        apart = (each for each in others if each.free_symbols.isdisjoint(dim.free_symbols))
        simple = (
            each
            for each in map(self._renamed, apart)
            if each in self.made or each.free_symbols <= self._ranges.keys()
        )
        return next(simple, None)

    def _is_known(self, expr: Any) -> bool:
        return all(each in self._ranges or each in self.made for each in expr.free_symbols)

    def _renamed(self, expr: Any) -> Any:
        for whole, symbol in reversed(self._symbols.items()):
            if whole.is_Add and symbol in self.made and isinstance(expr, sympy.Expr):
                term = next(x for x in whole.args if not x.free_symbols <= self._ranges.keys())
                shorter = sympy.expand_mul(expr.xreplace({term: symbol - whole + term}))
                if len(shorter.free_symbols - {symbol}) < len(expr.free_symbols) - (
                    len(whole.free_symbols) > 1
                ):
                    expr = shorter
        return expr.xreplace(self._symbols)

    def _limits(self) -> Ranges:
        made = {s: Range(each.low, each.low, each.high) for s, each in self.made.items()}
        return {**self._ranges, **made}

    def _bounded(self, node: Node, axis: int, dim: Any, ours: Any) -> DataSize:
        """The size with its range. A call outside it runs in PyTorch, so a guess does no harm."""
        low, highs = 1, []
        for each in self._asserted:
            if isinstance(each, sympy.Rel) and each.lhs == dim and each.rhs.is_Integer:
                if each.rel_op in (">=", ">"):
                    low = max(low, int(each.rhs) + (each.rel_op == ">"))
                elif each.rel_op in ("<=", "<"):
                    highs.append(int(each.rhs))
        maker = node.all_input_nodes[0] if node.target is operator.getitem else node
        sources = {s for operand in maker.all_input_nodes for s in self.symbols(operand)}
        if self._is_known(ours):
            high: int | None = bounds(ours, self._limits())[1]
        else:
            high = self._from_operands(maker)
        is_guess = not highs and (high is None or any(self.made[s].is_guess for s in sources))
        high = min([*highs, *([high] if high else [])], default=GUESSED_BOUND)
        return DataSize(node, axis, low, max(low, high), is_guess)

    def _from_operands(self, maker: Node) -> int | None:
        """The most that an op gives if it chooses among its operands' elements, or boxes."""
        op = maker.target
        if not isinstance(op, OpOverload) or op.overloadpacket in _UNBOUNDED:
            return None
        types, limits = list(map(self.type, maker.all_input_nodes)), self._limits()
        if op is not aten.slice.Tensor and None in types:
            return None
        shapes = [each.shape for each in types if isinstance(each, TensorType)]
        if op.name().endswith(("::nms", "::batched_nms")):
            shapes = [shapes[0][:1]]
        return max((math.prod(bounds(n, limits)[1] for n in x) for x in shapes), default=None)


def _selects(node: Node) -> bool:
    """Whether the op makes a size from values, even if the trace learnt that it equals another."""
    if node.target is aten.index.Tensor:
        return any(type_of(each).dtype in MASK_DTYPES for each in node.all_input_nodes[1:])
    return node.target in (aten.nonzero.default, aten.masked_select.default, aten.where.default)
