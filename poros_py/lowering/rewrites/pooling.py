"""Averages over the positions of a map."""

import math

import torch
from torch import Tensor
from torch.fx import Node

from poros_py.graph.types import named_arguments, type_of
from poros_py.lowering.rewrites.matching import (
    Rewriter,
    is_half,
    shape_of,
)

aten = torch.ops.aten
MIN_ELEMENTS = 2**20
MIN_AREA = 196
MAX_AREA = 2**14
"""Larger maps have not been timed."""
MAX_TERMS = 200
"""Of one matmul, which sums in fp16. A sum of 4,096 like terms is off by several percent."""
MIN_TERMS = 24
_PRODUCT_ROWS = 8


def mean_as_product(rewriter: Rewriter, node: Node) -> bool:
    """Computes a large global average as a matmul.

    TensorRT's reduction reads a large map, whose channels lie last, at a tenth of the speed.
    """
    if not is_half(node) or not _is_mean_of_maps(node):
        return False
    x = node.all_input_nodes[0]
    batch, channels, height, width = shape_of(x)
    area = height * width
    if not isinstance(area * channels, int) or not MIN_AREA <= area <= MAX_AREA or channels % 8:
        return False
    if rewriter.opt(batch) * channels * area < MIN_ELEMENTS or not _follows_convolution(x):
        return False
    lengths = [n for n in range(MIN_TERMS, MAX_TERMS + 1) if area % n == 0]
    terms = max(lengths, key=lambda n: (n % 8 == 0, n), default=None)
    return terms is not None and rewriter.replace(node, _summed, x, terms, len(shape_of(node)) == 4)


def _is_mean_of_maps(node: Node) -> bool:
    if node.target is aten.adaptive_avg_pool2d.default:
        return shape_of(node)[2:] == (1, 1)
    if node.target is not aten.mean.dim:
        return False
    given = named_arguments(node)
    operand, axes = type_of(given["self"]), {axis % 4 for axis in given["dim"] or ()}
    return len(operand.shape) == 4 and axes == {2, 3} and operand.dtype == type_of(node).dtype


def _follows_convolution(x: Node) -> bool:
    for _ in range(4):
        if "conv" in str(x.target) or not x.all_input_nodes:
            break
        x = x.all_input_nodes[0]
    return "conv" in str(x.target)


def _summed(x: Tensor, terms: int, keeps_axes: bool) -> Tensor:
    batch, channels, height, width = x.shape
    share = 2.0 ** -math.ceil(math.log2(terms))  # Exact, and the sum cannot overflow.
    shares = torch.full((1, _PRODUCT_ROWS, terms), share, dtype=x.dtype)
    sums = (shares @ x.permute(0, 2, 3, 1).reshape(-1, terms, channels)).select(1, 0)
    total = sums.reshape(batch, -1, channels).float().sum(1)
    mean = (total * (1 / (share * height * width))).to(x.dtype)
    return mean.unflatten(1, (-1, 1, 1)) if keeps_axes else mean
