"""Proves that some nodes treat the rows of a batch independently, so that a call may be padded.

Each value is either shared, or has an axis of rows. A shared value depends on no row and not on the
batch size. An element of row `r` depends on shared values, on row `r` of the inputs and on `r`
itself, and on nothing else. An op that is not known to keep this so ends the proof.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from poros_py.graph.symbols import Dim, Symbolic
from poros_py.graph.torch_private import OpOverload, pytree
from poros_py.graph.types import TensorType, named_arguments, type_of
from poros_py.lowering.precision import op_name
from poros_py.lowering.row_rules import RULES, Use, broadcast, einsum_axis

_RESHAPES = {
    *("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("view_as", "reshape_as"),
}
_FILLS = {
    *("zeros", "ones", "full", "zeros_like", "ones_like", "full_like"),
    *("new_zeros", "new_ones", "new_full"),
}
_REPEATS = {"expand", "broadcast_to", "expand_as", "repeat", "tile"}
_KEEP_VALUES = {*_RESHAPES, "expand", "alias", "clone", "contiguous", "detach", "permute"}
_SHAPES = {"size", "sizes", "shape", "repeats", "dims"}
"""The arguments of reshapes, fills and repeats that hold a shape."""


class Rows(NamedTuple):
    """Index `i` along the axis is in row `i // inner % batch`."""

    axis: int
    inner: Dim = 1
    is_numbering: bool = False
    """Whether each element is the number of its row."""


class _Unproved(Exception):
    pass


def first_to_mix(
    nodes: Sequence[Node], outputs: Sequence[Node], batch: sympy.Symbol
) -> Node | None:
    """The first node that may mix rows. With none, rows may be added to the inputs' ends."""
    proof, inside = _Proof(batch), set(nodes)
    for node in nodes:
        try:
            for operand in node.all_input_nodes:
                if operand not in inside and operand not in proof.rows:
                    proof.rows[operand] = proof.in_order(type_of(operand))
            if node.target is operator.getitem:
                source, index = node.args
                proof.rows[node] = proof.of_result(source, type_of(node), index)  # type: ignore[arg-type]
            elif not isinstance(type_of(node), list):
                proof.rows[node] = proof.of_result(node, type_of(node), 0)
            if node in outputs and not _agree(proof.rows[node], proof.in_order(type_of(node))):
                raise _Unproved
        except _Unproved:
            return node.all_input_nodes[0] if node.target is operator.getitem else node
    return None


class _Proof:
    def __init__(self, batch: sympy.Symbol) -> None:
        self.batch = batch
        self.rows: dict[Node, Rows | None] = {}

    def in_order(self, type: Any) -> Rows | None:
        """The rows of a tensor that holds them one after another, or None if it is shared."""
        if not isinstance(type, TensorType):
            raise _Unproved
        axes = [axis for axis, size in enumerate(type.shape) if self._varies(size)]
        if len(axes) > 1:
            raise _Unproved
        return Rows(axes[0], self._whole(type.shape[axes[0]], self.batch)) if axes else None

    def of_result(self, node: Node, result: TensorType, index: int) -> Rows | None:
        if not isinstance(node.target, OpOverload):
            raise _Unproved
        name, arguments = op_name(node), named_arguments(node)
        if name in ("view_as", "reshape_as", "expand_as", "type_as", "to"):
            arguments.pop("other", None)  # Its values are not read.
        if name in _FILLS:
            del arguments[next(iter(arguments))]
        takes_shape = name in _RESHAPES or name in _FILLS or name in _REPEATS
        numbers = {k: v for k, v in arguments.items() if not (takes_shape and k in _SHAPES)}
        uses, ordered = list(self._uses(arguments)), self.in_order(result)
        if name == "arange" and ordered and _counts_from_zero(arguments, self.batch):
            return Rows(0, is_numbering=result.dtype in (torch.int32, torch.int64))
        if name == "slice" and _is_whole(arguments, result):
            return self.rows[arguments["self"]]
        if any(map(self._varies, pytree.tree_leaves(numbers))):
            raise _Unproved
        if not uses:
            if ordered and not (name in _FILLS or name in _REPEATS):
                raise _Unproved
            return ordered and self._of_copies(arguments, result, ordered)
        if ordered is None or node.target.namespace not in ("aten", "prims"):
            raise _Unproved
        found = self._of_index(arguments, uses) if name == "index" else []
        for key, position, operand, rows in () if name == "index" else uses:
            shape = type_of(operand).shape
            if name in _RESHAPES and type_of(operand).dtype == result.dtype:
                found.append(self._reshaped(rows, shape, result.shape, ordered.axis))
                continue
            use = Use(arguments, key, rows.axis, len(shape), len(result.shape), index)
            axis = _axis_in_result(node, use, position)
            if axis != ordered.axis or shape[rows.axis] != result.shape[axis]:
                raise _Unproved
            found.append(rows._replace(axis=axis))
        if found[0].axis != ordered.axis or not all(_agree(found[0], each) for each in found):
            raise _Unproved
        keeps_values = name in _KEEP_VALUES and result.dtype == type_of(uses[0][2]).dtype
        return found[0] if keeps_values else found[0]._replace(is_numbering=False)

    def _uses(self, arguments: dict[str, Any]) -> Iterator[tuple[str, int, Node, Rows]]:
        """Each operand that has rows, with its argument's name and its position in a list."""
        for name, value in arguments.items():
            for position, operand in enumerate(
                value if isinstance(value, list | tuple) else [value]
            ):
                if isinstance(operand, Node) and (rows := self.rows[operand]):
                    yield name, position, operand, rows

    def _of_copies(self, arguments: dict[str, Any], result: TensorType, ordered: Rows) -> Rows:
        """The rows of a fill, or of a shared tensor that is repeated for each."""
        source = arguments.get("self")
        shape = type_of(source).shape if source else ()
        axis = ordered.axis + len(shape) - len(result.shape)
        self._whole(ordered.inner, shape[axis] if axis >= 0 else 1)
        return ordered

    def _reshaped(self, rows: Rows, old: Sequence[Dim], new: Sequence[Dim], axis: int) -> Rows:
        stride = rows.inner * math.prod(old[rows.axis + 1 :])
        inner = self._whole(stride, math.prod(new[axis + 1 :]))
        self._whole(new[axis], inner * self.batch)
        return Rows(axis, inner, rows.is_numbering)

    def _of_index(self, arguments: dict[str, Any], uses: Sequence[Any]) -> list[Rows]:
        """`x[i, j]`, where the rows of `x` are passed over or picked by their own numbers."""
        indices = list(arguments["indices"])
        places = [place for place, each in enumerate(indices) if each is not None]
        types = [type_of(indices[place]) for place in places]
        if any(each.dtype in (torch.bool, torch.uint8) for each in types):
            raise _Unproved
        rank = max(len(each.shape) for each in types)
        start = places[0] if places[-1] - places[0] < len(places) else 0
        found = []
        for name, _, operand, rows in uses:
            if name == "indices":
                axis = start + rows.axis + rank - len(type_of(operand).shape)
                found.append(rows._replace(axis=axis))
            elif rows.axis not in places:
                axis = rows.axis - sum(place < rows.axis for place in places)
                found.append(rows._replace(axis=axis + rank * (axis >= start)))
            elif type_of(operand).shape[rows.axis] != self.batch or not (
                (picked := self.rows[indices[rows.axis]]) and picked.is_numbering
            ):
                raise _Unproved
        return found

    def _varies(self, value: Any) -> bool:
        expr = value.expr if isinstance(value, Symbolic) else value
        return isinstance(expr, sympy.Basic) and self.batch in expr.free_symbols

    def _whole(self, size: Dim, divisor: Dim) -> Dim:
        """The quotient, which must be a whole number that is free of the batch size."""
        quotient = sympy.sympify(size) / divisor
        if not quotient.is_integer or self._varies(quotient):
            quotient = sympy.cancel(quotient)
        if not quotient.is_integer or self._varies(quotient):
            raise _Unproved
        return int(quotient) if quotient.is_Integer else quotient


def _axis_in_result(node: Node, use: Use, position: int) -> int | None:
    name = op_name(node)
    if name == "einsum":
        return einsum_axis(use.arguments["equation"], position, use.axis)
    if torch.Tag.pointwise in getattr(node.target, "tags", ()) or name == "expand_as":
        return broadcast(use)
    is_known = name in RULES and str(node.target).startswith("aten.")
    return RULES[name](use) if is_known else None


def _agree(first: Rows | None, second: Rows | None) -> bool:
    if first is None or second is None:
        return first is second
    return first.axis == second.axis and sympy.expand(first.inner - second.inner) == 0


def _counts_from_zero(arguments: dict[str, Any], end: sympy.Symbol) -> bool:
    given = arguments.get("start", 0), arguments["end"], arguments.get("step", 1)
    return given == (0, Symbolic(end), 1)


def _is_whole(arguments: dict[str, Any], result: TensorType) -> bool:
    """Whether a slice takes all of its operand."""
    return bool(type_of(arguments["self"]).shape == result.shape)
