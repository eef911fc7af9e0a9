"""Matmuls with a long sum and so few results that their tiles leave most of the GPU idle."""

import math

import torch
from torch import Tensor
from torch.fx import Node

from poros_py.graph.types import named_arguments, type_of
from poros_py.lowering.rewrites.matching import (
    Rewriter,
    float32_sum,
    has_constant_weights,
    shape_of,
)

PIECES = 4
MIN_TERMS = 2048
MIN_ROWS = 48
"""An estimate. With few, as in decoding, reading the weights is what takes the time."""
MAX_RESULTS = 33 * 128 * 128
"""The pieces' tiles of 128x128 then fill an H100's 132 multiprocessors once."""


def split_k(rewriter: Rewriter, node: Node) -> bool:
    """Cuts a linear layer's sum into pieces, which one batched matmul computes side by side."""
    if node.target is not torch.ops.aten.linear.default or type_of(node).dtype != torch.float16:
        return False
    x, weight, bias = named_arguments(node).values()
    if len(shape_of(weight)) != 2 or not has_constant_weights(node):
        return False
    outputs, terms = shape_of(weight)
    rows = rewriter.opt(math.prod(shape_of(x)[:-1]))
    if terms < max(MIN_TERMS, 2 * outputs) or terms % (8 * PIECES) or outputs % 8:
        return False
    if rows < MIN_ROWS or rows * outputs > MAX_RESULTS:
        return False
    return rewriter.replace(node, _in_pieces, x, weight, bias)


def _in_pieces(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, terms = weight.shape
    pieces = x.reshape(-1, PIECES, terms // PIECES).transpose(0, 1)
    shares = pieces @ weight.t().reshape(PIECES, -1, outputs)
    total = float32_sum([shares[piece] for piece in range(PIECES)], bias)
    return total.to(x.dtype).reshape(*x.shape[:-1], outputs)
