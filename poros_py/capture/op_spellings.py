"""Spellings of `istft`, `narrow` and `instance_norm` that keep their arguments in an engine."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from poros_py.converters import fourier


def _istft(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`istft`, whose schema would fix a `length` that varies."""
    varies = any(isinstance(each, torch.SymInt) for each in (*args, *kwargs.values()))
    return (fourier.istft if varies else torch.istft)(input, *args, **kwargs)


def _narrow(input: Tensor, dim: int, start: Any, length: int) -> Tensor:
    """`narrow`, which export cannot trace from a start in a tensor."""
    if isinstance(start, Tensor):
        size = input.shape[dim]
        start = torch.where(start < 0, start + size, start).item()
        torch._check(start >= 0)
        torch._check(start <= size - length)
    return torch.narrow(input, dim, start, length)


def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`instance_norm`, with the writes to its running statistics as ops of their own."""
    if running_mean is not None and running_var is not None and use_input_stats:
        observed = torch.var_mean(input.to(running_mean.dtype), list(range(2, input.ndim)))
        for running, each in zip((running_var, running_mean), observed, strict=True):
            running.copy_(running * (1 - momentum) + each.mean(0) * momentum)
        running_mean = running_var = None
    settings = (use_input_stats, momentum, eps)
    return F.instance_norm(input, running_mean, running_var, weight, bias, *settings)


SPELLINGS: dict[Any, Callable[..., Any]] = {
    torch.istft: _istft,
    Tensor.istft: _istft,
    torch.narrow: _narrow,
    Tensor.narrow: _narrow,
    F.instance_norm: _instance_norm,
}
