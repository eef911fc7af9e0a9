"""Matmuls, and what is made of them."""

from typing import Any

import torch

from poros_py.network import Network, Tensor, Unsupported, converter
from poros_py.network.registry import decomposition

aten = torch.ops.aten

MAX_INTEGER_TERMS = 2**26


@converter(aten.matmul.default, aten.linalg_matmul.default, aten.mm.default, aten.bmm.default)
@converter(aten.mv.default, aten.dot.default, aten.vdot.default)
def matmul(net: Network, a: Tensor, b: Tensor) -> Tensor:
    if b.ndim == 1:
        return linear(net, a, b, None)
    product = matrix_product(net, a.with_rank(2), b)
    return product.squeeze(-2) if a.ndim == 1 else product


@converter(aten.linear.default)
def linear(net: Network, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # TensorRT fails to build the matmuls of one vector with operands of two ranks
    # (VECTOR_MATMUL_FAILS).
    rows = x.reshape([-1, x.shape[-1]]) if weight.ndim == 1 else x.with_rank(2)
    product = matrix_product(net, rows, weight.with_rank(2), transpose_b=True)
    product = product.reshape([*x.shape[:-1], *weight.shape[:-1]])
    return product if bias is None else product + bias


@converter(aten.addmm.default, aten.addmv.default, aten.baddbmm.default)
def addmm(net: Network, x: Tensor, a: Tensor, b: Tensor, *, beta: float, alpha: float) -> Tensor:
    if not a.dtype.is_floating_point:
        beta, alpha = int(beta), int(alpha)
    elif alpha != 1:
        a, b = (
            a.widened(),
            b.widened(),
        )  # The matmul may fit in fp16 or bf16 only once it is scaled.
    product = matmul(net, a, b) if alpha == 1 else matmul(net, a, b) * alpha
    if beta == 0:
        return product  # Not even a NaN is taken from x.
    return product + (x if beta == 1 else x.to(product.dtype) * beta)


@converter(aten.addbmm.default)
def addbmm(net: Network, x: Tensor, a: Tensor, b: Tensor, *, beta: float, alpha: float) -> Tensor:
    return addmm(net, x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@converter(aten.bilinear.default)
def bilinear(net: Network, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    a, b, weight = (
        each.widened() if each.dtype.is_floating_point else each for each in (a, b, weight)
    )
    # With one batch axis, since TensorRT-RTX 1.7 fails to build it with two.
    a, b = (each.reshape([-1, each.shape[-1]]) for each in (a, b))
    rows = linear(net, b, weight.flatten(0, 1), None).reshape([b.shape[0], *weight.shape[:2]])
    result = (rows * a.unsqueeze(-2)).sum(-1).reshape(net.result.shape)
    return result if bias is None else result + bias


@decomposition(aten.cdist.default, aten._cdist_forward.default)
def cdist(a: torch.Tensor, b: torch.Tensor, p: float = 2.0, *_: Any) -> Any:
    """Pairwise distances, from the differences.

    The matmul that PyTorch may use loses half the digits near 0.
    """
    differences = a.unsqueeze(-2) - b.unsqueeze(-3)
    return torch.linalg.vector_norm(differences, p, dim=differences.ndim - 1)


@decomposition(aten.pdist.default, aten._pdist_forward.default)
def pdist(x: torch.Tensor, p: float = 2.0) -> Any:
    rows = x.shape[0]
    index = torch.arange(rows)
    starts = index * rows - index * (index + 1) // 2  # Where each row's pairs begin.
    pair = torch.arange(rows * (rows - 1) // 2)
    first = (pair.unsqueeze(1) >= starts).sum(1) - 1
    second = pair - starts.index_select(0, first) + first + 1
    return torch.linalg.vector_norm(x.index_select(0, first) - x.index_select(0, second), p, dim=1)


def matrix_product(net: Network, a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
    """`Network.matmul`, for integers too."""
    if a.dtype.is_floating_point:
        return net.matmul(a, b, transpose_b)
    terms = a.unsqueeze(-2) * (b if transpose_b else b.transpose(-1, -2)).unsqueeze(-3)
    if terms.numel().max > MAX_INTEGER_TERMS:
        raise Unsupported("TensorRT has no integer matmul, and this one is too large to sum")
    return terms.amax(-1) if a.dtype == torch.bool else terms.sum(-1)
