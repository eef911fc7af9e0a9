"""Reductions, scans and sorting. An empty list of axes means all of them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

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
        """Reduces over the op's axes.

        Some of these ops take their axes as an operand, and some as an attribute.
        """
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
    x, axis = (x.flatten(), 0) if flatten else (x, axis)
    return _scan(partial(torch.cumsum, dtype=x.dtype), 0, x, axis, exclusive, reverse)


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


@paddle_rule("mean_all")
def mean_all(x: Tensor) -> Tensor:
    return x.mean()


@paddle_rule("reduce_as")
def reduce_as(x: Tensor, target: Tensor) -> Tensor:
    return x.sum_to_size(target.shape)


def _scan(
    function: Callable[[Tensor, int], Tensor],
    neutral: float,
    x: Tensor,
    axis: int,
    exclusive: bool,
    reverse: bool,
) -> Tensor:
    dtype, x = x.dtype, x.flip(axis) if reverse else x
    if exclusive:
        first = torch.full_like(x.narrow(axis, 0, 1), neutral)
        x = torch.cat([first, x], axis).narrow(axis, 0, x.shape[axis])
    running = function(x, axis).to(dtype)
    return running.flip(axis) if reverse else running


@paddle_rule("cumprod")
def cumprod(x: Tensor, *, dim: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return _scan(partial(torch.cumprod, dtype=x.dtype), 1, x, dim, exclusive, reverse)


@paddle_rule("logcumsumexp")
def logcumsumexp(x: Tensor, *, axis: int, flatten: bool, exclusive: bool, reverse: bool) -> Tensor:
    x, axis = (x.flatten(), 0) if flatten else (x, axis)
    return _scan(torch.logcumsumexp, torch.finfo(x.dtype).min, x, axis, exclusive, reverse)


def _running(function: Callable[[Tensor, int], Any]) -> Callable[..., tuple[Tensor, Tensor]]:
    def rule(x: Tensor, *, axis: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        values, indices = function(x, axis)
        return values, indices.to(dtype)

    return rule


paddle_rule("cummax")(_running(torch.cummax))
paddle_rule("cummin")(_running(torch.cummin))
