"""Spellings of `as_tensor`, `linspace` and others that would fix a dynamic size given to them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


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


def _affine_grid(theta: Tensor, size: Any, align_corners: bool | None = None) -> Tensor:
    rank = len(size) - 2
    fits = rank in (2, 3) and theta.shape == (size[0], rank, rank + 1)
    if not (_varies(size[2:]) and fits and theta.dtype in (torch.float32, torch.float64)):
        return F.affine_grid(theta, size, align_corners)
    columns = theta.reshape(size[0], *[1] * rank, rank, rank + 1).unbind(-1)
    grid = columns[-1]
    for index, length in enumerate(reversed(size[2:])):
        taken = torch.arange(length, dtype=theta.dtype, device=theta.device)
        gaps: Any = torch.sym_max(length - 1, 1) if align_corners else length
        places = (taken * 2 - (length - 1)) / gaps
        grid = grid + places.reshape(-1, *[1] * (index + 1)) * columns[index]
    return grid


def _unravel_index(indices: Tensor, shape: Any) -> tuple[Tensor, ...]:
    if not _varies(shape) or indices.is_floating_point():
        return torch.unravel_index(indices, shape)
    rest, places = indices.long(), []
    for size in reversed(shape) if isinstance(shape, Sequence) else [shape]:
        places.append(rest % size)
        rest = rest // size
    return tuple(reversed(places))


def _one_hot(tensor: Tensor, num_classes: Any = -1) -> Tensor:
    if not _varies(num_classes) or tensor.dtype != torch.int64:
        return F.one_hot(tensor, num_classes)
    # A lookup, so that `checks=True` sees a class that is out of range.
    classes = torch.arange(1, num_classes + 1, device=tensor.device)
    return (F.embedding(tensor, classes[:, None]) == classes).long()


def _window(make: Callable[..., Tensor], shape: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A window function. `shape` takes the positions, from 0 at one end to 1 at the other."""

    def call(length: Any, *args: Any, **kwargs: Any) -> Tensor:
        dtype = kwargs.get("dtype") or torch.get_default_dtype()
        if not _varies(length) or dtype not in (torch.float32, torch.float64):
            return make(length, *args, **kwargs)
        names = ("periodic", "alpha", "beta")
        given = dict(zip(names, args, strict=False)) | {x: kwargs[x] for x in names if x in kwargs}
        gaps = length if given.pop("periodic", True) else torch.sym_max(length - 1, 1)
        taken = torch.arange(length, dtype=dtype, device=kwargs.get("device"))
        # A window of length 1 is [1], whatever its shape.
        return shape(taken / gaps, **given).masked_fill(taken + length == 1, 1)

    return call


def _hamming(x: Tensor, alpha: float = 0.54, beta: float = 0.46) -> Tensor:
    return alpha - beta * (x * math.tau).cos()


_WINDOWS: dict[Any, Callable[..., Tensor]] = {
    torch.hamming_window: _hamming,
    torch.hann_window: lambda x: _hamming(x, 0.5, 0.5),
    torch.blackman_window: lambda x: _hamming(x, 0.42, 0.5) + 0.08 * (x * 2 * math.tau).cos(),
    torch.bartlett_window: lambda x: 1 - (x * 2 - 1).abs(),
}

SPELLINGS: dict[Any, Callable[..., Any]] = {
    **{make: _from_sizes(make) for make in (torch.tensor, torch.as_tensor, torch.asarray)},
    Tensor.new_tensor: _new_tensor,
    **{make: _window(make, shape) for make, shape in _WINDOWS.items()},
    torch.linspace: _linspace,
    F.one_hot: _one_hot,
    F.affine_grid: _affine_grid,
    torch.unravel_index: _unravel_index,
}
