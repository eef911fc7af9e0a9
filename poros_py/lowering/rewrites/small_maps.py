"""Convolutions over so few positions that TensorRT's kernels leave most of the GPU idle."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from poros_py.graph.types import type_of
from poros_py.lowering.rewrites.matching import (
    Rewriter,
    convolution_of,
    is_half,
    is_ours,
    only_user,
    shape_of,
)

MAX_POSITIONS = 800
MIN_TERMS = 2048
MAX_TAPS = 9


def one_position(rewriter: Rewriter, node: Node) -> bool:
    """A convolution of a 1x1 map, as in squeeze-and-excite, is a linear layer."""
    conv = convolution_of(node)
    if conv is None or not is_half(node) or not conv.is_pointwise or shape_of(node)[2:] != (1, 1):
        return False
    return rewriter.replace(node, _linear, conv.x, conv.weight, conv.bias)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x.flatten(1), weight.flatten(1), bias).reshape(x.shape[0], -1, 1, 1)


def product_per_tap(rewriter: Rewriter, node: Node) -> bool:
    """One wide matmul gives each tap's share, so a long sum is spread over the whole GPU."""
    conv = convolution_of(node)
    if conv is None or type_of(node).dtype != torch.float16:  # The shares are rounded.
        return False
    batch, _, height, width = shape_of(conv.x)
    taps = math.prod(conv.window)
    if not 1 < taps <= MAX_TAPS or taps * conv.inputs < MIN_TERMS or conv.outputs % 8:
        return False
    if not type_of(conv.x).is_static or batch * height * width > MAX_POSITIONS:
        return False
    if (relu := only_user(node)) is not None and is_ours(relu, torch.ops.aten.relu.default):
        return rewriter.replace(relu, _by_taps, *conv, True)  # Else it sits between two transposes.
    return rewriter.replace(node, _by_taps, *conv, False)


def _by_taps(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    rectifies: bool,
) -> Tensor:
    outputs, _, tall, wide = weight.shape
    shares = F.linear(x.permute(0, 2, 3, 1), weight.permute(2, 3, 0, 1).flatten(0, 2))
    shares = F.pad(shares, (0, 0, padding[1], padding[1], padding[0], padding[0]))
    rows, columns = shares.shape[1] - tall + 1, shares.shape[2] - wide + 1
    total = None if bias is None else bias.float()
    for tap in range(tall * wide):
        top, left = divmod(tap, wide)
        window = shares[:, top : top + rows : stride[0], left : left + columns : stride[1]]
        share = window.narrow(3, tap * outputs, outputs).float()
        total = share if total is None else share + total
    assert total is not None
    return (total.relu() if rectifies else total).to(x.dtype).permute(0, 3, 1, 2)
