"""What ops need of their operands' shapes, where PyTorch checks it only on real tensors.

A trace has no guard for these, so an engine would answer calls that PyTorch refuses.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from poros_py.errors import PorosError
from poros_py.graph.guards import Guard
from poros_py.graph.origin import origin_of
from poros_py.graph.symbols import Ranges, Sizes, Symbolic, corner, evaluate
from poros_py.graph.torch_private import pytree
from poros_py.graph.types import MASK_DTYPES, TensorType, all_nodes, named_arguments, type_of
from poros_py.network.size import Size
from poros_py.network.slices import slice_bound

aten = torch.ops.aten

Pairs = Iterator[tuple[Size, Size]]
"""Sizes that must be equal."""


def shape_checks(graph: Graph, ranges: Ranges, sizes: Sizes) -> Iterator[Guard]:
    """Guards for the sizes that must fit. Raises if some do not at the traced sizes."""
    for node in all_nodes(graph):
        rule = _RULES.get(getattr(node.target, "overloadpacket", None))
        if rule is None or not _is_checkable(node, ranges, sizes):
            continue
        call, origin = _Call(node, ranges, sizes), origin_of(node)
        for given, needed in rule(call):
            if call.value(given) != call.value(needed):
                shapes = [list(type_of(each).shape_at(sizes)) for each in node.all_input_nodes]
                raise PorosError(
                    f"the operands of {node.target} at {origin.location} have shapes that do not "
                    f"fit, {', '.join(map(str, shapes))}, with {call.value(given)} in place of "
                    f"{call.value(needed)}; check that the model runs on such inputs"
                )
            if not given.is_always(needed):
                yield Guard(sympy.Eq(given.expr, needed.expr), origin.location, inside_op=True)


def always_fits(node: Node, ranges: Ranges) -> bool:
    """Whether the node's operands are sure to fit each other, over all of the ranges."""
    rule = _RULES.get(getattr(node.target, "overloadpacket", None))
    sizes = corner(ranges, "opt")
    if rule is None or not _is_checkable(node, ranges, sizes):
        return True
    return all(given.is_always(needed) for given, needed in rule(_Call(node, ranges, sizes)))


def _is_checkable(node: Node, ranges: Ranges, sizes: Sizes) -> bool:
    """Whether the node's sizes are all known and none is 0.

    PyTorch's kernels check less of empty tensors.
    """
    for leaf in pytree.tree_leaves((node.args, node.kwargs)):
        if isinstance(leaf, Symbolic) and not leaf.expr.free_symbols <= ranges.keys():
            return False
        if isinstance(leaf, Node):
            held = type_of(leaf)
            is_known = isinstance(held, TensorType) and held.symbols <= ranges.keys()
            if not is_known or 0 in held.shape_at(sizes):
                return False
    return True


class _Call:
    """The arguments of a node, as sizes."""

    def __init__(self, node: Node, ranges: Ranges, sizes: Sizes) -> None:
        self.arguments = named_arguments(node)
        self._ranges, self._sizes = ranges, sizes

    def shape_of(self, operand: Node) -> list[Size]:
        return [Size(dim, self._ranges) for dim in type_of(operand).shape]

    def shape(self, name: str) -> list[Size]:
        """An argument's shape. A 0-d tensor counts as a vector of one."""
        return self.shape_of(self.arguments[name]) or [Size(1)]

    def number(self, name: str) -> Size:
        given = self.arguments[name]
        return Size(given.expr if isinstance(given, Symbolic) else given, self._ranges)

    def value(self, size: Size) -> Any:
        return evaluate(size.expr, self._sizes)

    def stretched(self, shape: Sequence[Size], place: Sequence[Size | None]) -> Pairs:
        """The sizes that must be equal for `shape` to broadcast to `place`.

        None in `place` is a size that depends on values.
        """
        padded = itertools.chain(reversed(place), itertools.repeat(Size(1)))
        for size, room in zip(reversed(shape), padded, strict=False):
            if room is not None and not size.is_always(1):
                is_repeated = self.value(size) == 1 != self.value(room)
                yield size, Size(1) if is_repeated else room


def _index_put(call: _Call) -> Pairs:
    shape, axis = call.shape("self"), 0
    indexed: list[int] = []
    positions, has_mask = [], False
    for index in call.arguments["indices"]:
        is_mask = index is not None and type_of(index).dtype in MASK_DTYPES
        taken = len(type_of(index).shape) if is_mask else 1
        if is_mask:
            yield from zip(call.shape_of(index), shape[axis:], strict=False)
        elif index is not None:
            positions.append(call.shape_of(index))
        indexed += range(axis, axis + taken) if index is not None else ()
        axis, has_mask = axis + taken, has_mask or is_mask
    if not indexed:
        return
    columns = itertools.zip_longest(*map(reversed, positions), fillvalue=Size(1))
    picked: list[Size | None] = [
        max(column, key=lambda size: (call.value(size), not size.is_always(1)))
        for column in reversed(list(columns))
    ]
    for each in positions:
        yield from call.stretched(each, picked)
    if has_mask:
        picked[-1:] = [None]
    rest = [size for axis, size in enumerate(shape) if axis not in indexed]
    first = indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0
    yield from call.stretched(call.shape("values"), [*rest[:first], *picked, *rest[first:]])


def _index_reduce(call: _Call) -> Pairs:
    place = call.shape("self")
    place[call.arguments["dim"]] = Size.product(call.shape("index"))
    return zip(call.shape("source"), place, strict=False)


def _put(call: _Call) -> Pairs:
    yield Size.product(call.shape("source")), Size.product(call.shape("index"))


def _select_scatter(call: _Call) -> Pairs:
    place = call.shape("self")
    del place[call.arguments["dim"]]
    return zip(call.shape("src"), place, strict=False)


def _slice_scatter(call: _Call) -> Pairs:
    place, dim = call.shape("self"), call.arguments["dim"]
    length, step = place[dim], call.number("step")
    start, end = (
        default if call.arguments[name] is None else slice_bound(call.number(name), length)
        for name, default in (("start", Size(0)), ("end", length))
    )
    place[dim] = (end - start + step - 1).at_least(0) // step
    return zip(call.shape("src"), place, strict=False)


def _diagonal_scatter(call: _Call) -> Pairs:
    shape, offset = call.shape("self"), call.number("offset")
    rows, columns = (call.arguments[name] % len(shape) for name in ("dim1", "dim2"))
    length = (shape[rows] + offset.at_most(0)).at_most(shape[columns] - offset.at_least(0))
    rest = [size for axis, size in enumerate(shape) if axis not in (rows, columns)]
    return zip(call.shape("src"), [*rest, length], strict=False)


def _attention(call: _Call) -> Pairs:
    yield call.shape("value")[-2], call.shape("key")[-2]


_RULES: dict[Any, Callable[[_Call], Pairs]] = {
    **dict.fromkeys((aten.index_put, aten._unsafe_index_put, aten._index_put_impl), _index_put),
    **dict.fromkeys((aten.index_add, aten.index_reduce), _index_reduce),
    aten.put: _put,
    aten.select_scatter: _select_scatter,
    aten.slice_scatter: _slice_scatter,
    aten.diagonal_scatter: _diagonal_scatter,
    aten.scaled_dot_product_attention: _attention,
}
