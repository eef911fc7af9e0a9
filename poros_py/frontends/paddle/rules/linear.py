"""Matmuls."""

import torch
from torch import Tensor
from torch.nn import functional as F

from poros_py.frontends.paddle.registry import paddle_rule


@paddle_rule("matmul", "bmm")
def matmul(x: Tensor, y: Tensor, *, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    x = x.transpose(-1, -2) if transpose_x and x.dim() > 1 else x
    y = y.transpose(-1, -2) if transpose_y and y.dim() > 1 else y
    return torch.matmul(x, y)


@paddle_rule("linear_v2")
def linear(x: Tensor, weight: Tensor, bias: Tensor, *, transpose_weight: bool = False) -> Tensor:
    return F.linear(x, weight if transpose_weight else weight.t(), bias)


@paddle_rule("einsum")
def einsum(operands: list[Tensor], *, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)
