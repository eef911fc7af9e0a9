"""Spellings of `istft`, `narrow`, `as_tensor` and others that keep their arguments in an engine."""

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


def _varies(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return any(map(_varies, data))
    return isinstance(data, torch.SymInt | torch.SymFloat | torch.SymBool)


def _listed(data: Any) -> Any:
    """Export does not look for symbols in a `torch.Size`."""
    return list(map(_listed, data)) if isinstance(data, list | tuple) else data


def _from_sizes(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A function like `as_tensor`, through `torch.tensor`, which alone keeps a size symbolic."""

    def call(data: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not _varies(data):
            return make(data, *args, **kwargs)
        given = dict(zip(("dtype", "device"), args, strict=False)) | kwargs
        return torch.tensor(_listed(data), dtype=given.get("dtype"), device=given.get("device"))

    return call


def _new_tensor(input: Tensor, data: Any, **kwargs: Any) -> Tensor:
    if not _varies(data):
        return input.new_tensor(data, **kwargs)
    dtype, device = kwargs.get("dtype") or input.dtype, kwargs.get("device", input.device)
    return torch.tensor(_listed(data), dtype=dtype, device=device)


def _linspace(start: Any, end: Any, steps: Any, **kwargs: Any) -> Tensor:
    """`linspace`, whose schema would fix a count of `steps` that varies."""
    dtype = kwargs.get("dtype") or torch.get_default_dtype()
    has_plain_ends = not any(isinstance(each, Tensor | complex) for each in (start, end))
    if not (_varies(steps) and has_plain_ends and dtype in (torch.float32, torch.float64)):
        return torch.linspace(start, end, steps, **kwargs)
    gaps = torch.sym_max(steps - 1, 1)
    taken = torch.arange(steps, dtype=dtype, device=kwargs.get("device"))
    step = (end - start) / gaps
    # From the nearer end, so that both ends are met exactly.
    return torch.where(taken * 2 < gaps, taken * step + start, (taken - gaps) * step + end)


SPELLINGS: dict[Any, Callable[..., Any]] = {
    **{make: _from_sizes(make) for make in (torch.tensor, torch.as_tensor, torch.asarray)},
    Tensor.new_tensor: _new_tensor,
    torch.linspace: _linspace,
    torch.istft: _istft,
    Tensor.istft: _istft,
    torch.narrow: _narrow,
    Tensor.narrow: _narrow,
    F.instance_norm: _instance_norm,
}
