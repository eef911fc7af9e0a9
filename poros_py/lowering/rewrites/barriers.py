"""Keeps apart what TensorRT-RTX would fuse wrongly. These are never skipped."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from poros_py.graph.types import constant_of, type_of
from poros_py.lowering.precision import op_name
from poros_py.lowering.rewrites.matching import (
    Rewriter,
    convolution_of,
    is_half,
    is_ours,
    source_of,
)
from poros_py.network.known_bugs import MERGES_POINTWISE_CONVOLUTIONS

MERGED_FROM_CHANNELS = 256
_MAX_FUSED_STEPS = 12
_CONVOLUTIONS = frozenset({"conv1d", "conv2d", "conv3d", "convolution", "_convolution"})
_UNTAGGED = frozenset({"alias", "hardsigmoid", "hardswish", "hardtanh", "prelu", "relu6", "silu"})


def _hidden(x: Tensor) -> Tensor:
    return x.masked_fill(x.isnan(), math.nan)


def pointwise_convolutions(rewriter: Rewriter, node: Node) -> bool:
    """Two wide ones in a row, which some versions would merge into one."""
    second = convolution_of(node) if MERGES_POINTWISE_CONVOLUTIONS.is_present else None
    first = second and convolution_of(source_of(second.x))
    if first is None or second is None or not first.window == second.window == (1, 1):
        return False
    if min(first.outputs, second.outputs) < MERGED_FROM_CHANNELS:
        return False
    return rewriter.replace(node, _second_apart, *second)


def _second_apart(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int]
) -> Tensor:
    return F.conv2d(_hidden(x), weight, bias, stride, padding)


def second_tensor_in_epilogue(rewriter: Rewriter, node: Node) -> bool:
    """The generated epilogue of a matmul or convolution can read another tensor wrongly.

    That is EPILOGUE_READS_WRONGLY. It was seen with dynamic shapes, for a convolution's own input
    and for sums of convolutions.
    A sum that follows a convolution at once has a kernel of its own, which is right.
    """
    operands = _computed(node)
    if len(operands) < 2 or not _is_pointwise(node) or node.kwargs:
        return False
    if rewriter.exact_float32 and not is_half(node):
        return False  # True float32 has its own barriers.

    def is_at_risk(operand: Any) -> bool:
        product = _fusing_product(operand, _MAX_FUSED_STEPS) if operand in operands else None
        if product is None:
            return False
        is_convolution = op_name(product) in _CONVOLUTIONS
        if is_convolution and product is operand and op_name(node) == "add":
            return False
        reads_twice = source_of(product.args[0]) in map(source_of, operands)
        return reads_twice or (is_convolution and not type_of(node).is_static)

    hides = list(map(is_at_risk, node.args))
    return any(hides) and rewriter.replace(node, _operands_apart, node.target, node.args, hides)


def _computed(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if constant_of(each) is None]


def _is_pointwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return is_ours(node) and (torch.Tag.pointwise in tags or op_name(node) in _UNTAGGED)


def _fusing_product(node: Node, limit: int) -> Node | None:
    """The matmul or convolution that leads here through pointwise ops with one user each."""
    if len(node.users) > 1 or not limit:
        return None
    if op_name(node) in (*_CONVOLUTIONS, "linear") and is_ours(node):
        return node
    before = _computed(node) if _is_pointwise(node) else []
    return next(filter(None, (_fusing_product(each, limit - 1) for each in before)), None)


def _operands_apart(op: Callable[..., Tensor], args: list[Any], hides: list[bool]) -> Tensor:
    pairs = zip(args, hides, strict=True)
    return op(*(_hidden(x) if hide and x.is_floating_point() else x for x, hide in pairs))
