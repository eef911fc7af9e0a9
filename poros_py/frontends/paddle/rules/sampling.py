"""Random numbers. PyTorch draws them, so they match Paddle's in distribution only."""

import torch
from torch import Tensor
from torch.nn import functional as F

from poros_py.frontends.paddle.registry import paddle_rule
from poros_py.frontends.paddle.values import Scalar


def _unseeded(seed: int) -> None:
    if seed:
        raise ValueError("its seed fixes numbers that only Paddle can draw; pass them as an input")


@paddle_rule("uniform")
def uniform(
    shape: list[int],
    low: Scalar,
    high: Scalar,
    *,
    dtype: torch.dtype,
    seed: int,
    device: torch.device,
) -> Tensor:
    _unseeded(seed)
    return torch.rand(shape, dtype=dtype, device=device) * (high - low) + low


@paddle_rule("gaussian")
def gaussian(
    shape: list[int],
    *,
    mean: float,
    std: float,
    seed: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    _unseeded(seed)
    return torch.randn(shape, dtype=dtype, device=device) * std + mean


@paddle_rule("randint")
def randint(
    shape: list[int], *, low: int, high: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    return torch.randint(low, high, shape, dtype=dtype, device=device)


@paddle_rule("randperm")
def randperm(*, n: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randperm(n, device=device).to(dtype)


@paddle_rule("bernoulli")
def bernoulli(x: Tensor) -> Tensor:
    return (torch.rand_like(x) < x).to(x.dtype)


@paddle_rule("binomial")
def binomial(count: Tensor, probability: Tensor) -> Tensor:
    return torch.binomial(count, probability).long()


@paddle_rule("poisson")
def poisson(rate: Tensor) -> Tensor:
    return torch.poisson(rate)


@paddle_rule("standard_gamma")
def standard_gamma(shape: Tensor) -> Tensor:
    return torch.distributions.Gamma(shape, 1, validate_args=False).sample()


@paddle_rule("multinomial")
def multinomial(x: Tensor, count: int, *, replacement: bool) -> Tensor:
    return torch.multinomial(x, count, replacement)


@paddle_rule("gumbel_softmax")
def gumbel_softmax(x: Tensor, *, temperature: float, hard: bool, axis: int) -> Tensor:
    return F.gumbel_softmax(x, temperature, hard, dim=axis)
