"""Convolutions of a map that has one position."""

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from poros_py.lowering.rewrites.matching import Rewriter, convolution_of, is_half, shape_of


def one_position(rewriter: Rewriter, node: Node) -> bool:
    """A convolution of a 1x1 map, as in squeeze-and-excite, is a linear layer."""
    conv = convolution_of(node)
    if conv is None or not is_half(node) or not conv.is_pointwise or shape_of(node)[2:] != (1, 1):
        return False
    return rewriter.replace(node, _linear, conv.x, conv.weight, conv.bias)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x.flatten(1), weight.flatten(1), bias).reshape(x.shape[0], -1, 1, 1)
