"""Turns `cat([x, zeros])` into a pad where the zeros may be empty, as no engine's tensor may be."""

from collections.abc import Container
from typing import Any

import torch
from torch.fx import Graph, Node

from poros_py.graph.metadata import key_of
from poros_py.graph.symbols import Ranges, Symbolic, bounds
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
    if len(parts) != 2 or any(
        (type_of(x).dtype, len(type_of(x).shape)) != (result.dtype, rank) for x in parts
    ):
        return False
    axis = given["dim"] % rank
    for side, filler in enumerate(parts):
        count = type_of(filler).shape[axis]
        if filler.target not in _FILLS or isinstance(count, int):
            continue
        value = named_arguments(filler).get("fill_value", _FILLS[filler.target])
        is_known = isinstance(value, int | float) and count.free_symbols <= ranges.keys()
        if is_known and bounds(count, ranges)[0] <= 0:
            pads: list[Any] = [0] * 2 * (rank - axis)
            pads[side - 2] = Symbolic(count)
            cat.target, cat.kwargs = aten.constant_pad_nd.default, {}
            cat.args = (parts[1 - side], pads, value)
            return True
    return False
