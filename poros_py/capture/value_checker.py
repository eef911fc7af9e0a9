"""Adds checks on tensors' values to a graph, node by node.

Each check is an integer that the engine computes, such as the largest index, and that must lie
in a range. One op reads them all on the host. Until then a harmless value stands in for a bad
one, so that no fallback trips an assertion on the GPU.
"""

from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, Node

from poros_py.graph.check_op import CHECK, HIGH, LOW, VALUE
from poros_py.graph.metadata import annotate
from poros_py.graph.origin import Origin, origin_of
from poros_py.graph.symbols import Dim, Symbolic, plain
from poros_py.graph.types import TensorType, type_of

aten = torch.ops.aten

_INTEGER = TensorType(torch.int64, ())


class _Check(NamedTuple):
    value: Node
    low: Any
    high: Any
    fault: str
    place: str


class Checker:
    """Adds the checks of one op's operands to the graph, just before its `node`.

    They name the `origin`, or else that node's.
    """

    def __init__(self, graph: Graph, origin: Origin | None = None) -> None:
        self.node, self._origin = graph.output_node(), origin
        self._pending: list[_Check] = []
        self._indices: dict[tuple[Any, ...], Node] = {}

    def require(self, value: Node, low: Dim, high: Dim, fault: str) -> None:
        """Adds a check that a value lies within its bounds.

        `value` is a 0-d int64. `fault` may have the fields VALUE, LOW and HIGH.
        """
        origin = self._origin or origin_of(self.node)
        place = f"{origin.op} at {origin.location}"
        self._pending.append(_Check(value, _argument(low), _argument(high), fault, place))

    def within(
        self, x: Node, low: Dim, high: Dim, noun: str = "index", ignored: int | None = None
    ) -> Node:
        """Requires each integer but `ignored` to be in the range. Gives them, clamped to it."""
        key = (x, low, high, ignored)
        if key not in self._indices:
            safe = seen = self.cast(x, torch.int64)
            if ignored is not None:
                is_ignored = self.compare(aten.eq.Scalar, seen, ignored)
                seen = self.like(aten.masked_fill.Scalar, seen, is_ignored, 0)
            for extreme in (aten.min.default, aten.max.default):
                fault = f"{noun} {VALUE} is out of range ({LOW} to {HIGH})"
                self.require(self.call(extreme, _INTEGER, seen), low, high, fault)
            safe = self.like(aten.clamp.default, safe, _argument(low), _argument(high))
            if ignored is not None:
                safe = self.like(aten.masked_fill.Scalar, safe, is_ignored, ignored)
            is_int32 = type_of(x).dtype == torch.int32
            self._indices[key] = self.cast(safe, torch.int32) if is_int32 else safe
        return self._indices[key]

    def forbid(self, x: Node, is_bad: Node, stand_in: int, fault: str) -> Node:
        """Requires that no element is bad. Gives `x` with the stand-in for those that are."""
        self.require(self.total(is_bad), 0, 0, fault)
        return self.like(aten.masked_fill.Scalar, x, is_bad, stand_in)

    def flush(self, before: Node) -> None:
        """Adds the op that reads the checks made so far, and raises for the first that fails."""
        if self._pending:
            values, *columns = map(list, zip(*self._pending, strict=True))
            self.node, self._pending = before, []
            stacked = self.call(aten.stack.default, TensorType(torch.int64, (len(values),)), values)
            self.call(CHECK, None, stacked, *columns)

    def call(self, op: Any, type: TensorType | None, *args: Any, **kwargs: Any) -> Node:
        graph, origin = self.node.graph, self._origin or origin_of(self.node)
        with graph.inserting_before(self.node):
            made = graph.create_node("call_function", op, args, kwargs, "check")
        annotate(made, type=type, origin=Origin("poros.check", origin.location, made.name))
        return made

    def like(self, op: Any, x: Node, *args: Any) -> Node:
        """An op whose result has the type of its first operand."""
        return self.call(op, type_of(x), x, *args)

    def compare(self, op: Any, x: Node, other: Any) -> Node:
        return self.call(op, TensorType(torch.bool, type_of(x).shape), x, other)

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        if type_of(x).dtype == dtype:
            return x
        return self.call(aten._to_copy.default, TensorType(dtype, type_of(x).shape), x, dtype=dtype)

    def total(self, x: Node) -> Node:
        return self.call(aten.sum.default, _INTEGER, x)

    def expand(self, x: Node, shape: tuple[Dim, ...]) -> Node:
        type = TensorType(type_of(x).dtype, shape)
        return self.call(aten.expand.default, type, x, list(map(_argument, shape)))

    def part(self, x: Node, start: Dim, length: Dim, axis: int = 0) -> Node:
        dtype, shape = type_of(x).dtype, type_of(x).shape
        type = TensorType(dtype, (*shape[:axis], plain(length), *shape[axis + 1 :]))
        return self.call(aten.narrow.default, type, x, axis, _argument(start), _argument(length))


def _argument(size: Dim) -> Any:
    size = plain(size)
    return Symbolic(size) if isinstance(size, sympy.Basic) else size
