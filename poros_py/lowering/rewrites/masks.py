"""Attention masks that models spell out for every query, though they say less."""

import torch
from torch.fx import Node

from poros_py.graph.types import constant_of, named_arguments, type_of
from poros_py.lowering.folding import value_of
from poros_py.lowering.rewrites.matching import Rewriter, is_half, is_ours, shape_of, source_of

aten = torch.ops.aten
_ANDS = (aten.__and__.Tensor, aten.bitwise_and.Tensor, aten.logical_and.default)
_KEEP_VALUES = (aten.unsqueeze.default, aten.expand.default, aten.to.dtype_layout, aten.to.device)
"""Given that their operand has their result's dtype."""


def causal_mask(rewriter: Rewriter, node: Node) -> bool:
    """Gives attention `is_causal` in place of a constant mask that means just that."""
    if node.target is not aten.scaled_dot_product_attention.default or not is_half(node):
        return False
    mask = named_arguments(node)["attn_mask"]
    value = None if mask is None else value_of(_unrepeated(mask))
    if value is None or not _is_causal(value):
        return False
    users = [each for each in mask.users if _takes_as_square_mask(each, mask, value.shape[-1])]
    for user in users:  # All at once, so that the mask is computed once.
        given = named_arguments(user) | {"attn_mask": None, "is_causal": True}
        user.kwargs = {name: given.pop(name) for name in ("scale", "enable_gqa")}
        user.args = tuple(given.values())
    return bool(users)


def _is_causal(mask: torch.Tensor) -> bool:
    if mask.ndim < 2 or mask.shape[-1] != mask.shape[-2]:
        return False
    seen = torch.ones(mask.shape[-2:], dtype=torch.bool).tril()
    return bool((mask == (seen if mask.dtype == torch.bool else seen.log())).all())


def _takes_as_square_mask(node: Node, mask: Node, length: int) -> bool:
    if not is_ours(node, aten.scaled_dot_product_attention.default):
        return False
    given = named_arguments(node)
    lengths = {shape_of(given[name])[-2] for name in ("query", "key")}
    return given["attn_mask"] is mask and lengths == {length}


def narrow_mask(rewriter: Rewriter, node: Node) -> bool:
    """Gives attention its mask as it was before it was repeated, since attention broadcasts it."""
    if node.target is not aten.scaled_dot_product_attention.default or not is_half(node):
        return False
    mask = named_arguments(node)["attn_mask"]
    if mask is None or mask in node.args[:3]:
        return False
    narrow = _unrepeated(mask)
    if type_of(narrow) == type_of(mask) or len(shape_of(narrow)) < 2:
        return False
    node.replace_input_with(mask, narrow)
    return True


def _unrepeated(mask: Node) -> Node:
    mask = source_of(mask)
    if is_ours(mask, aten.expand.default):
        return _unrepeated(mask.all_input_nodes[0])
    if is_ours(mask, *_ANDS):
        others = [each for each in mask.all_input_nodes if not _is_all_true(each)]
        if len(others) == 1 and type_of(others[0]).dtype == torch.bool:
            return _unrepeated(others[0])
    return mask


def _is_all_true(node: Node) -> bool:
    """Whether it is a constant that is, or is `arange(n) >= 0`, as transformers spells one."""
    if getattr(type_of(node), "dtype", None) != torch.bool:
        return False
    if (value := constant_of(node)) is not None:
        return bool(value.all())
    if is_ours(node, aten.ge.Scalar):
        return bool(node.args[1] == 0) and _is_positions(node.all_input_nodes[0])
    return is_ours(node, *_ANDS, *_KEEP_VALUES) and all(map(_is_all_true, node.all_input_nodes))


def _is_positions(node: Node) -> bool:
    """Whether it is an `arange` from 0, on any axis."""
    if type_of(node).dtype != torch.int64:
        return False
    if is_ours(node, *_KEEP_VALUES) or (is_ours(node, aten.add.Tensor) and node.args[1] == 0):
        return _is_positions(node.all_input_nodes[0])
    return is_ours(node, aten.arange.default)
