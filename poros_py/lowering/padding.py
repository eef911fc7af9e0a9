"""Turns a `cat` with zeros into a pad where they may be empty, as no engine's tensor may be."""

from collections.abc import Container
from typing import Any

import torch
from torch.fx import Graph, Node

from poros_py.graph.metadata import key_of
from poros_py.graph.symbols import Dim, Ranges, Symbolic, bounds
from poros_py.graph.types import named_arguments, remove_dead_nodes, type_of

aten = torch.ops.aten

_FILLS: dict[Any, int | None] = {
    **dict.fromkeys((aten.zeros.default, aten.new_zeros.default), 0),
    **dict.fromkeys((aten.ones.default, aten.new_ones.default), 1),
    **dict.fromkeys((aten.full.default, aten.new_full.default)),
}


def pad_for_cat(graph: Graph, ranges: Ranges, kept: Container[int]) -> None:
    cats = graph.find_nodes(op="call_function", target=aten.cat.default)
    if [node for node in cats if key_of(node) not in kept and _made_a_pad(node, ranges)]:
        remove_dead_nodes(graph)


def _made_a_pad(cat: Node, ranges: Ranges) -> bool:
    given, result = named_arguments(cat), type_of(cat)
    parts, rank = given["tensors"], len(result.shape)
    if any((type_of(x).dtype, len(type_of(x).shape)) != (result.dtype, rank) for x in parts):
        return False
    axis = given["dim"] % rank
    for position, operand in enumerate(parts if len(parts) in (2, 3) else ()):
        sides = parts[:position], parts[position + 1 :]
        values = [_fill_value(filler) for side in sides for filler in side]
        sizes = [[type_of(filler).shape[axis] for filler in side] for side in sides]
        is_one_fill = None not in values and len(set(map(repr, values))) == 1
        if is_one_fill and not result.is_static and _may_be_empty([*sizes[0], *sizes[1]], ranges):
            pads = [
                count if isinstance(count, int) else Symbolic(count) for count in map(sum, sizes)
            ]
            cat.target, cat.kwargs = aten.constant_pad_nd.default, {}
            cat.args = (operand, [0] * 2 * (rank - axis - 1) + pads, values[0])
            return True
    return False


def _fill_value(node: Node) -> float | None:
    if node.target not in _FILLS:
        return None
    value = named_arguments(node).get("fill_value", _FILLS[node.target])
    return value if isinstance(value, int | float) else None


def _may_be_empty(sizes: list[Dim], ranges: Ranges) -> bool:
    """Whether one of the sizes may be 0. All must follow from the inputs' sizes."""
    is_known = all(isinstance(x, int) or x.free_symbols <= ranges.keys() for x in sizes)
    return is_known and any(bounds(size, ranges)[0] <= 0 for size in sizes)
