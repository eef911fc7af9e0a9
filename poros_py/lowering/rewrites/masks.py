"""A padding mask is the same for every query, but models spell it out for each."""

import torch
from torch.fx import Node

from poros_py.graph.types import constant_of, named_arguments, type_of
from poros_py.lowering.rewrites.matching import Rewriter, is_half, is_ours, shape_of, source_of

aten = torch.ops.aten
_ANDS = (aten.__and__.Tensor, aten.bitwise_and.Tensor, aten.logical_and.default)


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
    value = constant_of(node)
    return value is not None and value.dtype == torch.bool and bool(value.all())
