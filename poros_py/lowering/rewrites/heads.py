"""Queries, keys and values from one matmul, which one kernel then splits into heads."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from poros_py.graph.types import named_arguments, type_of
from poros_py.lowering.rewrites.matching import (
    Rewriter,
    has_constant_weights,
    is_half,
    is_ours,
    only_user,
    shape_of,
)

aten = torch.ops.aten
_VIEWS = (aten.reshape.default, aten.unflatten.int)
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default)


def merged_heads(rewriter: Rewriter, node: Node) -> bool:
    """Linear layers on one tensor, each followed by the same split into heads."""
    if not _is_linear(node) or _heads_of(node) is None or not is_half(node):
        return False
    x = node.all_input_nodes[0]
    linears = filter(_is_linear, x.users)
    found = {heads: user for user in linears if (heads := _heads_of(user)) and heads.users}
    results = sorted(found)
    layers = [named_arguments(found[each]) for each in results]
    kinds = {(shape_of(each)[3], named_arguments(found[each])["bias"] is None) for each in results}
    if len(results) < 2 or len(kinds) > 1:
        return False
    weights, biases = ([layer[name] for layer in layers] for name in ("weight", "bias"))
    return rewriter.replace_all(results, _merged, x, weights, biases, shape_of(results[0])[3])


def packed_heads(rewriter: Rewriter, node: Node) -> bool:
    """A matmul whose result is cut into parts, which attention takes as heads.

    TensorRT would cut the matmul instead, and add the bias and move the heads once for each part.
    """
    if not is_ours(node, aten.linear.default, aten.reshape.default) or not is_half(node):
        return False
    matmul = node if node.target is aten.linear.default else node.all_input_nodes[0]
    if not is_ours(matmul, aten.linear.default, aten.addmm.default) or len(shape_of(node)) != 3:
        return False
    parts = _split_then_moved(node) or _moved_then_split(node)
    widths = {shape_of(each)[3] for each in parts}
    counts = [shape_of(each)[1] for each in parts]
    if len(widths) != 1 or not all(isinstance(each, int) for each in (*widths, *counts)):
        return False
    if not any(is_ours(x, aten.scaled_dot_product_attention.default) for x in parts[-1].users):
        return False
    ordered = sorted(parts)
    spans = [(sum(counts[:index]), counts[index]) for index in map(parts.index, ordered)]
    return rewriter.replace_all(ordered, _narrowed, node, *widths, spans)


def _split_then_moved(packed: Node) -> list[Node]:
    """The heads of each of `packed.split(sizes, -1)`, in their order there."""
    split = only_user(packed)
    if split is None or not is_ours(split, *_SPLITS) or named_arguments(split)["dim"] % 3 != 2:
        return []
    parts = [_heads_of(each) for each in _results(split)]
    return list(filter(None, parts)) if all(parts) else []


def _moved_then_split(packed: Node) -> list[Node]:
    """Each of `packed.view(batch, length, parts, heads, width).permute(2, 0, 3, 1, 4)`."""
    view = only_user(packed)
    if view is None or not is_ours(view, *_VIEWS) or shape_of(view)[:2] != shape_of(packed)[:2]:
        return []
    moved = only_user(view)
    if moved is None or _order_of(moved) != [2, 0, 3, 1, 4]:
        return []
    split = only_user(moved)
    if split is None or not is_ours(split, aten.unbind.int) or named_arguments(split)["dim"] % 5:
        return []
    return _results(split)


def _results(split: Node) -> list[Node]:
    """The node that reads each result, or none unless each has just one."""
    readers = sorted(split.users, key=lambda each: cast(int, each.args[1]))
    is_whole = [each.args[1] for each in readers] == list(range(len(type_of(split))))
    return readers if is_whole else []


def _is_linear(node: Node) -> bool:
    return is_ours(node, aten.linear.default) and has_constant_weights(node)


def _heads_of(x: Node) -> Node | None:
    """The node that holds `x` as (batch, heads, length, width)."""
    split = only_user(x)
    if split is None or not is_ours(split, *_VIEWS):
        return None
    shape, moved = shape_of(split), only_user(split)
    if len(shape_of(x)) != 3 or len(shape) != 4 or shape[:2] != shape_of(x)[:2]:
        return None
    return moved if moved is not None and _order_of(moved) == [0, 2, 1, 3] else None


def _order_of(node: Node) -> list[int]:
    """The axes of a transpose or a permute."""
    if not is_ours(node, aten.transpose.int, aten.permute.default):
        return []
    given, order = named_arguments(node), list(range(len(shape_of(node))))
    if node.target is aten.permute.default:
        return [order[axis] for axis in given["dims"]]
    first, second = given["dim0"], given["dim1"]
    order[first], order[second] = order[second], order[first]
    return order


def _narrowed(packed: Tensor, width: int, spans: list[tuple[int, int]]) -> list[Tensor]:
    heads = packed.unflatten(2, (-1, width)).transpose(1, 2)
    return [heads.narrow(1, start, count) for start, count in spans]


def _merged(x: Tensor, weights: list[Tensor], biases: list[Tensor], width: int) -> list[Tensor]:
    bias = None if biases[0] is None else torch.cat(biases)
    counts = [len(weight) // width for weight in weights]
    spans = [(sum(counts[:index]), count) for index, count in enumerate(counts)]
    return _narrowed(F.linear(x, torch.cat(weights), bias), width, spans)
