"""Turns `x[torch.where(mask)] = value` into `x[mask] = value`, where no size depends on data."""

import math
import operator
from collections.abc import Container
from typing import Any

import torch
from torch.fx import Graph, Node

from poros_py.graph.metadata import key_of
from poros_py.graph.symbols import Ranges, bounds
from poros_py.graph.torch_private import assert_scalar
from poros_py.graph.types import remove_dead_nodes, type_of

aten = torch.ops.aten


def put_by_masks(graph: Graph, ranges: Ranges, kept: Container[int]) -> None:
    puts = graph.find_nodes(op="call_function", target=aten.index_put.default)
    if [node for node in puts if key_of(node) not in kept and _took_its_mask(node, ranges)]:
        remove_dead_nodes(graph)


def _took_its_mask(put: Node, ranges: Ranges) -> bool:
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
    fits &= mask.symbols <= ranges.keys()
    if not (is_whole and is_one_value and fits):
        return False
    put.update_arg(1, [positions.args[0]])
    _drop_sure_checks(positions, bounds(math.prod(mask.shape), ranges)[1])
    return True


def _drop_sure_checks(positions: Node, most: int) -> None:
    """Export asserts that their count is between 0 and the mask's size, which would keep them."""
    counts = [x for each in positions.users for x in each.users if x.target is aten.sym_size.int]
    for test in [each for count in counts for each in count.users if each.args[0] is count]:
        bound = test.args[-1]
        is_low = test.target is operator.ge and bound == 0
        is_high = test.target is operator.le and type(bound) is int and bound >= most
        for check in list(test.users) if is_low or is_high else ():
            if check.target is assert_scalar:
                check.graph.erase_node(check)
