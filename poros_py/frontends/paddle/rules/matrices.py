"""Products other than matmul, norms and diagonals."""

import torch
from torch import Tensor
from torch.nn import functional as F

from poros_py.frontends.paddle.registry import paddle_rule


@paddle_rule("addmm", "baddbmm")
def addmm(bias: Tensor, x: Tensor, y: Tensor, *, beta: float, alpha: float) -> Tensor:
    return x @ y * alpha + bias * beta if beta else x @ y * alpha


@paddle_rule("mv")
def mv(x: Tensor, vector: Tensor) -> Tensor:
    return x @ vector


@paddle_rule("dot")
def dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(-1, dtype=x.dtype)


@paddle_rule("bilinear")
def bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.bilinear(x, y, weight, None if bias is None else bias.flatten())


@paddle_rule("kron")
def kron(x: Tensor, y: Tensor) -> Tensor:
    return torch.kron(x.contiguous(), y.contiguous())


@paddle_rule("cross")
def cross(x: Tensor, y: Tensor, *, axis: int) -> Tensor:
    if axis >= x.dim():  # Paddle's default, which means the first axis of size 3.
        axis = list(x.shape).index(3)
    product: Tensor = torch.linalg.cross(x, y, dim=axis)
    return product


@paddle_rule("frobenius_norm")
def frobenius_norm(x: Tensor, axes: list[int], *, keep_dim: bool, reduce_all: bool) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, 2, None if reduce_all else axes or None, keep_dim)
    return norm


@paddle_rule("dist")
def dist(x: Tensor, y: Tensor, *, p: float) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x - y, p)
    return norm


@paddle_rule("renorm")
def renorm(x: Tensor, *, p: float, axis: int, max_norm: float) -> Tensor:
    others = [each for each in range(x.dim()) if each != axis % x.dim()]
    norms = torch.linalg.vector_norm(x, p, others, True) if others else x.abs()
    return torch.where(norms > max_norm, x * (max_norm / norms), x)


@paddle_rule("diagonal")
def diagonal(x: Tensor, *, offset: int, axis1: int, axis2: int) -> Tensor:
    return x.diagonal(offset, axis1, axis2)


@paddle_rule("trace")
def trace(x: Tensor, *, offset: int, axis1: int, axis2: int) -> Tensor:
    return x.diagonal(offset, axis1, axis2).sum(-1, dtype=x.dtype)


@paddle_rule("diag")
def diag(x: Tensor, *, offset: int, padding_value: float) -> Tensor:
    if x.dim() == 2:
        return x.diagonal(offset)
    x = x.reshape(-1)
    is_on = torch.ones_like(x, dtype=torch.bool).diag_embed(offset)
    return x.diag_embed(offset).masked_fill(~is_on, padding_value)


@paddle_rule("diag_embed")
def diag_embed(x: Tensor, *, offset: int, dim1: int, dim2: int) -> Tensor:
    return x.diag_embed(offset, dim1, dim2)


@paddle_rule("fill_diagonal_tensor")
def fill_diagonal_tensor(x: Tensor, y: Tensor, *, offset: int, dim1: int, dim2: int) -> Tensor:
    return x.diagonal_scatter(y.reshape(x.diagonal(offset, dim1, dim2).shape), offset, dim1, dim2)


@paddle_rule("tril_indices")
def tril_indices(
    *, rows: int, cols: int, offset: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    return torch.tril_indices(rows, cols, offset, dtype=dtype, device=device)


@paddle_rule("triu_indices")
def triu_indices(
    *, row: int, col: int, offset: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    return torch.triu_indices(row, col, offset, dtype=dtype, device=device)
