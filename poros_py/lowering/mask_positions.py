"""Turns `x[torch.where(mask)] = value` into `x[mask] = value`, where no size depends on data."""

import operator
from collections.abc import Container
from typing import Any

import torch
from torch.fx import Graph, Node

from poros_py.graph.metadata import key_of
from poros_py.graph.types import remove_dead_nodes, type_of

aten = torch.ops.aten


def put_by_masks(graph: Graph, kept: Container[int]) -> None:
    puts = graph.find_nodes(op="call_function", target=aten.index_put.default)
    if [node for node in puts if key_of(node) not in kept and _took_its_mask(node)]:
        remove_dead_nodes(graph)


def _took_its_mask(put: Node) -> bool:
    arguments: Any = put.args
    x, indices, value = arguments[:3]
    if not all(each is not None and each.target is operator.getitem for each in indices):
        return False
    positions = indices[0].args[0]
    if positions.target not in (aten.where.default, aten.nonzero_numpy.default):
        return False
    mask, rank = type_of(positions.args[0]), len(indices)
    is_whole = [each.args for each in indices] == [(positions, axis) for axis in range(rank)]
    is_one_value = len(type_of(value).shape) <= len(type_of(x).shape) - rank
    fits = mask.dtype == torch.bool and mask.shape == type_of(x).shape[:rank]
    if is_whole and is_one_value and fits:
        put.update_arg(1, [positions.args[0]])
    return is_whole and is_one_value and fits
