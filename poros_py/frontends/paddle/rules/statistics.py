"""Order statistics, counting and searching."""

from collections.abc import Callable

import torch
from torch import Tensor

from poros_py.frontends.paddle.registry import paddle_rule
from poros_py.frontends.paddle.values import as_int


@paddle_rule("kthvalue")
def kthvalue(x: Tensor, *, k: int, axis: int, keepdim: bool) -> tuple[Tensor, ...]:
    picked = (each.narrow(axis, k - 1, 1) for each in x.sort(dim=axis, stable=True))
    return tuple(each if keepdim else each.squeeze(axis) for each in picked)


@paddle_rule("mode")
def mode(x: Tensor, *, axis: int, keepdim: bool) -> tuple[Tensor, ...]:
    """The smallest of the commonest values, and its last position."""
    values, order = x.movedim(axis, -1).sort(stable=True)
    position = torch.arange(values.shape[-1], device=x.device)
    starts = (position * (values != values.roll(1, -1))).cummax(-1).values
    end = (position - starts).argmax(-1, keepdim=True)
    picked = (each.gather(-1, end) for each in (values, order))
    return tuple(each.movedim(-1, axis) if keepdim else each.squeeze(-1) for each in picked)


def _median(skips_nan: bool) -> Callable[..., tuple[Tensor, Tensor]]:
    def rule(x: Tensor, *, axis: list[int], keepdim: bool, mode: str) -> tuple[Tensor, Tensor]:
        axes = sorted(each % x.dim() for each in axis) or list(range(x.dim()))
        kept = [each for each in range(x.dim()) if each not in axes]
        rows = x.permute(*kept, *axes)[..., None].flatten(len(kept))
        values, order = rows.sort(stable=True)
        count = (~rows.isnan()).sum(-1, keepdim=True)
        middle = torch.cat([(count - 1).clamp(min=0) // 2, count // 2], -1)
        values, indices = values.gather(-1, middle), order.gather(-1, middle)
        if skips_nan:
            indices = indices.masked_fill(count == 0, -1)
        elif x.is_floating_point():
            has_nan = count < rows.shape[-1]
            values = values.masked_fill(has_nan, torch.nan)
            indices = torch.where(has_nan, rows.isnan().int().argmax(-1, keepdim=True), indices)
        sizes = enumerate(x.shape)
        shape = [1 if each in axes else size for each, size in sizes if keepdim or each in kept]
        if mode == "min":
            return values[..., 0].reshape(shape), indices[..., 0].reshape(shape)
        mean = ((values[..., 0] + values[..., 1]) / 2).to(x.dtype)
        return mean.reshape(shape), indices.reshape(*shape, 2)

    return rule


paddle_rule("median")(_median(skips_nan=False))
paddle_rule("nanmedian")(_median(skips_nan=True))


@paddle_rule("searchsorted")
def searchsorted(sequence: Tensor, values: Tensor, *, out_int32: bool, right: bool) -> Tensor:
    operands = sequence.contiguous(), values.contiguous()
    places = torch.searchsorted(*operands, out_int32=out_int32, right=right)
    # Paddle puts whatever is not finite at the end, -inf too.
    return places.masked_fill(~values.isfinite(), sequence.shape[-1])


@paddle_rule("unique")
def unique(x: Tensor, *, axis: list[int], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """The values in order, where each first is, which each element is, and their counts."""
    if axis:
        values, inverse, counts = torch.unique(x, True, True, True, axis[0])
    else:
        values, inverse, counts = torch.unique(x.flatten(), True, True, True)
    first = inverse.argsort(stable=True).index_select(0, counts.cumsum(0) - counts)
    return values, first.to(dtype), inverse.to(dtype), counts.to(dtype)


@paddle_rule("unique_consecutive")
def unique_consecutive(x: Tensor, *, axis: list[int], dtype: torch.dtype) -> tuple[Tensor, ...]:
    x, along = (x, axis[0]) if axis else (x.flatten(), 0)
    rows = x.movedim(along, 0)[..., None].flatten(1)
    position = torch.arange(rows.shape[0], device=x.device)
    is_new = (rows != rows.roll(1, 0)).any(1) | (position == 0)
    starts, inverse = is_new.nonzero()[:, 0], is_new.cumsum(0) - 1
    counts = torch.zeros_like(starts).index_add(0, inverse, torch.ones_like(inverse))
    return x.index_select(along, starts), inverse.to(dtype), counts.to(dtype)


@paddle_rule("bincount")
def bincount(x: Tensor, weights: Tensor | None, least: int) -> Tensor:
    size = as_int(torch.cat([x.long() + 1, x.new_full((1,), least, dtype=torch.int64)]).max())
    torch._check(size >= 0)
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(size).index_add(0, x, weights)


@paddle_rule("histogram")
def histogram(
    x: Tensor, weights: Tensor | None, *, bins: int, min: float, max: float, density: bool
) -> Tensor:
    x = x.flatten()
    low, high = (x.min(), x.max()) if min == max else (x.new_tensor(min), x.new_tensor(max))
    is_flat = (low == high).to(x.dtype)
    low, high = low - is_flat, high + is_flat
    index = ((x - low) * bins / (high - low)).long().clamp(0, bins - 1)
    is_inside = (x >= low) & (x <= high)
    amounts = is_inside.long() if weights is None else (weights.flatten() * is_inside).float()
    counts = amounts.new_zeros(bins).index_add(0, index, amounts)
    return (counts / counts.sum() / ((high - low) / bins)).float() if density else counts
