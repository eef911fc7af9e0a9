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
from poros_py.network.binding import MERGES_POINTWISE_CONVOLUTIONS

MERGED_FROM_CHANNELS = 256
_MAX_FUSED_STEPS = 12
_CONVOLUTIONS = frozenset({"conv1d", "conv2d", "conv3d", "convolution", "_convolution"})
_UNTAGGED = frozenset({"alias", "hardsigmoid", "hardswish", "hardtanh", "prelu", "relu6", "silu"})


def _hidden(x: Tensor) -> Tensor:
    return x.masked_fill(x.isnan(), math.nan)


def pointwise_convolutions(rewriter: Rewriter, node: Node) -> bool:
    """Two wide ones in a row, which some versions would merge into one."""
    second = convolution_of(node) if MERGES_POINTWISE_CONVOLUTIONS else None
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


def second_tensor_after_convolution(rewriter: Rewriter, node: Node) -> bool:
    """Where sizes vary, a convolution's generated epilogue reads any other tensor wrongly.

    A sum that follows it at once has a kernel of its own, which is right.
    """
    operands = _computed(node)
    if len(operands) < 2 or not _is_pointwise(node) or type_of(node).is_static or node.kwargs:
        return False
    if rewriter.exact_float32 and not is_half(node):
        return False  # True float32 has its own barriers.
    least = 1 if op_name(node) == "add" else 0
    fused = [x for x in operands if _steps_from_convolution(x, _MAX_FUSED_STEPS) >= least]
    hides = [each in fused for each in node.args]
    return any(hides) and rewriter.replace(node, _operands_apart, node.target, node.args, hides)


def _computed(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if constant_of(each) is None]


def _is_pointwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return is_ours(node) and (torch.Tag.pointwise in tags or op_name(node) in _UNTAGGED)


def _steps_from_convolution(node: Node, limit: int) -> int:
    """Through pointwise ops whose results nothing else reads; -1 if there is no such way."""
    if len(node.users) > 1 or not limit:
        return -1
    if op_name(node) in _CONVOLUTIONS and is_ours(node):
        return 0
    before = _computed(node) if _is_pointwise(node) else []
    steps = max((_steps_from_convolution(each, limit - 1) for each in before), default=-1)
    return steps + 1 if steps >= 0 else -1


def _operands_apart(op: Callable[..., Tensor], args: list[Any], hides: list[bool]) -> Tensor:
    pairs = zip(args, hides, strict=True)
    return op(*(_hidden(x) if hide and x.is_floating_point() else x for x, hide in pairs))
