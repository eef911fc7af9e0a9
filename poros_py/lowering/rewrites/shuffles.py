"""Sub-pixel convolution: a convolution and then a pixel shuffle."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from poros_py.lowering.rewrites.matching import Rewriter, convolution_of, is_half, shape_of


def shuffled_weights(rewriter: Rewriter, node: Node) -> bool:
    """Orders the convolution's outputs by sub-pixel, so that the shuffle moves whole pixels.

    A map's channels lie last in TensorRT, and the shuffle would gather every fourth of them.
    """
    if node.target is not torch.ops.aten.pixel_shuffle.default or not is_half(node):
        return False
    before = node.all_input_nodes[0]
    conv = convolution_of(before)
    if conv is None or len(before.users) > 1 or shape_of(node)[1] % 8:
        return False
    return rewriter.replace(node, _by_pixels, *conv, node.args[1])


def _by_pixels(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    factor: int,
) -> Tensor:
    def by_pixel(each: Tensor) -> Tensor:
        return torch.unflatten(each, 0, (-1, factor**2)).transpose(0, 1).flatten(0, 1)

    y = F.conv2d(x, by_pixel(weight), None if bias is None else by_pixel(bias), stride, padding)
    batch, channels, height, width = y.shape
    rows = y.permute(0, 2, 3, 1).reshape(batch, height, width, factor, channels // factor)
    pixels = rows.transpose(2, 3).reshape(batch, height * factor, width * factor, -1)
    return pixels.permute(0, 3, 1, 2)
