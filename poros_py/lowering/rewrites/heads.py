"""Queries, keys and values from one matmul, which one kernel then splits into heads."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from poros_py.graph.types import named_arguments
from poros_py.lowering.rewrites.matching import (
    Rewriter,
    has_constant_weights,
    is_half,
    is_ours,
    only_user,
    shape_of,
)

aten = torch.ops.aten


def merged_heads(rewriter: Rewriter, node: Node) -> bool:
    """Linear layers on one tensor, each followed by the same split into heads."""
    if _heads_of(node) is None or not is_half(node):
        return False
    x = node.all_input_nodes[0]
    found = {heads: user for user in x.users if (heads := _heads_of(user)) and heads.users}
    results = sorted(found)
    layers = [named_arguments(found[each]) for each in results]
    kinds = {(shape_of(each)[3], named_arguments(found[each])["bias"] is None) for each in results}
    if len(results) < 2 or len(kinds) > 1:
        return False
    weights, biases = ([layer[name] for layer in layers] for name in ("weight", "bias"))
    return rewriter.replace_all(results, _merged, x, weights, biases, shape_of(results[0])[3])


def _heads_of(linear: Node) -> Node | None:
    """The node that holds the layer's result as (batch, heads, length, width)."""
    if not is_ours(linear, aten.linear.default) or not has_constant_weights(linear):
        return None
    split = only_user(linear)
    if split is None or not is_ours(split, aten.reshape.default, aten.unflatten.int):
        return None
    shape, moved = shape_of(split), only_user(split)
    if len(shape_of(linear)) != 3 or len(shape) != 4 or shape[:2] != shape_of(linear)[:2]:
        return None
    if moved is not None and is_ours(moved, aten.transpose.int):
        return moved if {axis % 4 for axis in moved.args[1:]} == {1, 2} else None  # type: ignore[operator]
    if moved is not None and is_ours(moved, aten.permute.default):
        return moved if [axis % 4 for axis in moved.args[1]] == [0, 2, 1, 3] else None  # type: ignore[operator,union-attr]
    return None


def _merged(x: Tensor, weights: list[Tensor], biases: list[Tensor], width: int) -> list[Tensor]:
    bias = None if biases[0] is None else torch.cat(biases)
    heads = F.linear(x, torch.cat(weights), bias).unflatten(2, (-1, width)).transpose(1, 2)
    counts = [len(weight) // width for weight in weights]
    return [heads.narrow(1, sum(counts[:index]), count) for index, count in enumerate(counts)]
