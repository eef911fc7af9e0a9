"""A model's first convolution has too few channels for the tensor cores' kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from poros_py.lowering.rewrites.matching import Rewriter, convolution_of, convolve, is_half

FEW_CHANNELS = 4
MIN_OUTPUTS = 64
"""With fewer, TensorRT's own kernel for few channels is as fast."""
CHANNEL_STEP = 16


def patches_as_product(rewriter: Rewriter, node: Node) -> bool:
    """Windows that do not overlap are the rows of a matmul."""
    conv = convolution_of(node)
    if conv is None or not is_half(node) or conv.inputs > FEW_CHANNELS:
        return False
    if conv.window != conv.stride or any(conv.padding) or min(conv.window) < 4:
        return False
    is_permuted = any(user.target is torch.ops.aten.permute.default for user in node.users)
    return rewriter.replace(node, _patches, conv.x, conv.weight, conv.bias, is_permuted)


def _patches(x: Tensor, weight: Tensor, bias: Tensor | None, is_permuted: bool) -> Tensor:
    outputs, channels, tall, wide = weight.shape
    batch, rows, columns = x.shape[0], x.shape[2] // tall, x.shape[3] // wide
    whole = x.narrow(2, 0, rows * tall).narrow(3, 0, columns * wide)
    patches = whole.reshape(batch, channels, rows, tall, columns, wide).permute(0, 2, 4, 1, 3, 5)
    product = F.linear(patches.reshape(batch, rows * columns, -1), weight.flatten(1), bias)
    # TensorRT cancels either only against its exact inverse.
    if is_permuted:
        return product.reshape(batch, rows, columns, outputs).permute(0, 3, 1, 2)
    return product.transpose(1, 2).reshape(batch, outputs, rows, columns)


def taps_as_channels(rewriter: Rewriter, node: Node) -> bool:
    """Space to depth along the rows: each tap of a row of the window becomes channels.

    Unlike square blocks, this adds no zero taps, which would spread a NaN to its neighbours.
    """
    conv = convolution_of(node, ranks=(2, 3))
    if conv is None or not is_half(node) or conv.inputs > FEW_CHANNELS:
        return False
    if conv.outputs < MIN_OUTPUTS or not 3 <= conv.window[-1] <= 8:
        return False
    return rewriter.replace(node, _by_rows, *conv)


def _by_rows(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int]
) -> Tensor:
    outputs, channels, *window, wide = weight.shape
    padded, step = F.pad(x, (padding[-1], padding[-1])), stride[-1]
    reach = (padded.shape[-1] - wide) // step * step + 1
    taps = torch.cat([padded[..., tap : tap + reach : step] for tap in range(wide)], 1)
    kernel = weight.movedim(-1, 1).reshape(outputs, wide * channels, *window, 1)
    more = (0, 0) * len(stride) + (0, -(wide * channels) % CHANNEL_STEP)
    moves = (*stride[:-1], 1), (*padding[:-1], 0)
    return convolve(F.pad(taps, more), F.pad(kernel, more), bias, *moves)
