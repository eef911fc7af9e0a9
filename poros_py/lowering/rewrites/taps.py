"""Convolutions as a sum of shifted shares, for shapes that TensorRT's kernels do badly.

The shares are rounded to fp16, so bf16 is left alone.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from poros_py.graph.types import type_of
from poros_py.lowering.rewrites.matching import (
    Convolution,
    Rewriter,
    convolution_of,
    convolve,
    float32_sum,
    is_ours,
    only_user,
    per_axis,
    shape_of,
)

MAX_TAPS = 9
MIN_TERMS = 2048
MAX_POSITIONS = 800
MIN_DILATION = 8
"""An estimate of where TensorRT starts to take an older GPU's kernel."""
FEW_OUTPUTS = 4
MIN_POSITIONS = 2**16
"""For few outputs: an estimate of where adding the shares costs what the matmul saves."""
ROW_LIMITS = ((4096, 44 * 128 * 128), (5120, 85 * 128 * 128))
"""The least terms and the most results, where the rows' tiles fill an H100 once, and twice."""


def product_per_tap(rewriter: Rewriter, node: Node) -> bool:
    """One wide matmul gives each tap's share."""
    conv = convolution_of(node, may_dilate=True)
    if conv is None or not _is_static_fp16(node) or not 1 < math.prod(conv.window) <= MAX_TAPS:
        return False
    dilation = per_axis(node, "dilation")
    if not _is_faster_by_taps(node, conv, dilation):
        return False
    last = _with_relu(node)
    return rewriter.replace(last, _by_taps, *conv, dilation, last is not node)


def _is_faster_by_taps(node: Node, conv: Convolution, dilation: tuple[int, ...]) -> bool:
    batch, _, height, width = shape_of(conv.x)
    positions, taps = batch * height * width, math.prod(conv.window)
    if conv.outputs <= FEW_OUTPUTS:  # As a super-resolution model ends. Its tiles are mostly empty.
        is_narrower = taps * conv.outputs <= conv.inputs and conv.inputs % 8 == 0
        return is_narrower and conv.stride == (1, 1) and positions >= MIN_POSITIONS
    if taps * conv.inputs < MIN_TERMS or conv.outputs % 8:
        return False
    if min(dilation) >= MIN_DILATION and conv.stride == (1, 1) and 4 * conv.outputs <= conv.inputs:
        return True
    may_go_by_rows = max(dilation) == 1 and _is_faster_by_rows(node, conv)
    # The long sum is spread over the whole GPU.
    return bool(positions <= (MAX_POSITIONS // 2 if may_go_by_rows else MAX_POSITIONS))


def _by_taps(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    rectifies: bool,
) -> Tensor:
    outputs, _, tall, wide = weight.shape
    by_tap = weight.permute(2, 3, 0, 1).flatten(0, 2)
    shares = F.linear(x.permute(0, 2, 3, 1), F.pad(by_tap, (0, 0, 0, -len(by_tap) % 8)))
    shares = F.pad(shares, (0, 0, padding[1], padding[1], padding[0], padding[0]))
    rows = shares.shape[1] - (tall - 1) * dilation[0]
    columns = shares.shape[2] - (wide - 1) * dilation[1]
    windows = []
    for tap in range(tall * wide):
        top, left = tap // wide * dilation[0], tap % wide * dilation[1]
        window = shares[:, top : top + rows : stride[0], left : left + columns : stride[1]]
        windows.append(window.narrow(3, tap * outputs, outputs))
    return _total(windows, bias, rectifies)


def product_per_row(rewriter: Rewriter, node: Node) -> bool:
    """One wider convolution gives the share of each row of the window, or each frame in 3-D."""
    conv = convolution_of(node, ranks=(2, 3))
    if conv is None or not _is_static_fp16(node) or not _is_faster_by_rows(node, conv):
        return False
    last = _with_relu(node)
    return rewriter.replace(last, _by_rows, *conv, last is not node)


def _is_faster_by_rows(node: Node, conv: Convolution) -> bool:
    if conv.window[0] != 3 or conv.stride[0] != 1 or conv.outputs % 32:
        return False
    terms, results = math.prod(conv.window) * conv.inputs, math.prod(shape_of(node))
    return any(terms >= least and results <= most for least, most in ROW_LIMITS)


def _by_rows(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    rectifies: bool,
) -> Tensor:
    outputs, tall = weight.shape[0], weight.shape[2]
    by_row = torch.cat(weight.split(1, 2))
    shares = convolve(x, by_row, None, stride, (0, *padding[1:])).movedim(1, -1)
    shares = F.pad(shares, (0, 0) * len(stride) + (padding[0], padding[0]))
    rows = shares.shape[1] - tall + 1
    windows = [shares.narrow(1, n, rows).narrow(-1, n * outputs, outputs) for n in range(tall)]
    return _total(windows, bias, rectifies)


def _is_static_fp16(node: Node) -> bool:
    is_static = all(type_of(each).is_static for each in (node, node.all_input_nodes[0]))
    return is_static and type_of(node).dtype == torch.float16


def _with_relu(node: Node) -> Node:
    """The ReLU that follows, if one does. Left out, it would sit between two transposes."""
    relu = only_user(node)
    return relu if relu is not None and is_ours(relu, torch.ops.aten.relu.default) else node


def _total(shares: list[Tensor], bias: Tensor | None, rectifies: bool) -> Tensor:
    """The sum of shares whose channels lie last, with its channels second."""
    total = float32_sum(shares, bias)
    return (total.relu() if rectifies else total).to(shares[0].dtype).movedim(-1, 1)
