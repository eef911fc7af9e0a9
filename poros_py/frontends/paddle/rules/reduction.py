"""Reductions, scans and sorting. An empty list of axes means all of them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from poros_py.frontends.paddle.registry import paddle_rule


def _axes(x: Tensor, axes: list[int], reduce_all: bool = False) -> list[int]:
    return list(range(x.dim())) if reduce_all or not axes else axes


@paddle_rule("sum")
def sum_(x: Tensor, axes: list[int], *, dtype: torch.dtype | None, keepdim: bool) -> Tensor:
    return x.sum(_axes(x, axes), keepdim, dtype=dtype)


@paddle_rule("mean")
def mean(x: Tensor, axes: list[int], *, keepdim: bool) -> Tensor:
    if x.is_floating_point():
        return x.mean(_axes(x, axes), keepdim)
    return x.to(torch.float32).mean(_axes(x, axes), keepdim).to(x.dtype)


@paddle_rule("prod")
def prod(x: Tensor, axes: list[int], *, keepdim: bool, reduce_all: bool) -> Tensor:
    for axis in sorted((axis % x.dim() for axis in _axes(x, axes, reduce_all)), reverse=True):
        x = x.prod(axis, keepdim, dtype=x.dtype)
    return x


def _reduction(function: Callable[[Tensor, list[int], bool], Tensor]) -> Callable[..., Tensor]:
    def rule(
        x: Tensor,
        axes: list[int] | None = None,
        *,
        axis: list[int] | None = None,
        keepdim: bool,
        reduce_all: bool = False,
    ) -> Tensor:
        """Some of these ops take their axes as an operand, and some as an attribute."""
        return function(x, _axes(x, axes or axis or [], reduce_all), keepdim)

    return rule


paddle_rule("max", "amax")(_reduction(torch.amax))
paddle_rule("min", "amin")(_reduction(torch.amin))
paddle_rule("all")(_reduction(torch.all))
paddle_rule("any")(_reduction(torch.any))
paddle_rule("logsumexp")(_reduction(torch.logsumexp))


def _position(
    function: Callable[[Tensor, int, bool], Tensor], worst: float
) -> Callable[..., Tensor]:
    def rule(x: Tensor, axis: int, *, keepdims: bool, flatten: bool, dtype: torch.dtype) -> Tensor:
        if x.is_floating_point():
            x = torch.where(x.isnan(), worst, x)  # Paddle skips NaN, where PyTorch picks it.
        if flatten:
            return function(x.flatten(), 0, False).reshape([1] * x.dim() * keepdims).to(dtype)
        return function(x, axis, keepdims).to(dtype)

    return rule


paddle_rule("argmax")(_position(torch.argmax, -math.inf))
paddle_rule("argmin")(_position(torch.argmin, math.inf))


@paddle_rule("p_norm")
def p_norm(x: Tensor, *, porder: float, axis: int, keepdim: bool, asvector: bool) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, porder, _axes(x, [axis], asvector), keepdim)
    return norm


@paddle_rule("cumsum")
def cumsum(x: Tensor, axis: int, *, flatten: bool, exclusive: bool, reverse: bool) -> Tensor:
    if flatten:
        x, axis = x.flatten(), 0
    x = x.flip(axis) if reverse else x
    if exclusive:
        first = torch.zeros_like(x.narrow(axis, 0, 1))
        x = torch.cat([first, x], axis).narrow(axis, 0, x.shape[axis])
    sums = x.cumsum(axis, dtype=x.dtype)
    return sums.flip(axis) if reverse else sums


@paddle_rule("topk")
def topk(x: Tensor, k: int, *, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    values, indices = x.topk(k, axis, largest)
    return values, indices


@paddle_rule("argsort")
def argsort(
    x: Tensor, *, axis: int, descending: bool, stable: bool = False
) -> tuple[Tensor, Tensor]:
    values, indices = x.sort(dim=axis, descending=descending, stable=stable)
    return values, indices
