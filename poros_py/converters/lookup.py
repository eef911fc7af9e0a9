"""Ops that look values up: in a sorted sequence, among classes, or in bags of embeddings."""

from typing import Any

import torch

from poros_py.converters.indexing import elements_or_zero, gather_elements, gather_or_zero
from poros_py.converters.scattering import index_reduce
from poros_py.network import Network, Size, Tensor, Unsupported, converter
from poros_py.network.registry import decomposition
from poros_py.network.tensor import result_dtype

aten = torch.ops.aten

_BAG_MODES = ("sum", "mean", "amax")


@converter(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    net: Network,
    sequence: Tensor,
    values: Tensor,
    *,
    right: bool,
    side: str | None = None,
    sorter: Tensor | None = None,
    **_: Any,
) -> Tensor:
    if sorter is not None:
        sequence = elements_or_zero(sequence, -1, sorter)
    return _bisect(sequence, values, right or side == "right").to(net.result.dtype)


@converter(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(net: Network, values: Tensor, boundaries: Tensor, *, right: bool, **_: Any) -> Tensor:
    return searchsorted(net, boundaries, values, right=right)


def _bisect(sequence: Tensor, values: Tensor, right: bool) -> Tensor:
    """PyTorch's search step for step, so that NaNs and unsorted sequences give what it does."""
    net, length, dtype = values.net, sequence.shape[-1], result_dtype(sequence, values)
    sequence, values = sequence.to(dtype), values.to(dtype)
    low, high = (net.full(values.shape, end, torch.int32) for end in (Size(0), length))
    for _ in range(length.max.bit_length()):
        middle = low + (high - low) // 2
        inside = middle.minimum(length - 1)
        if sequence.ndim == 1:
            found = net.gather(sequence, 0, inside)
        else:
            found = gather_elements(sequence, -1, inside)
        is_before = (found > values if right else found >= values) | low.eq(high)
        low, high = net.where(is_before, low, middle + 1), net.where(is_before, middle, high)
    return low


@converter(aten.one_hot.default)
def one_hot(net: Network, x: Tensor, classes: Size) -> Tensor:
    return x.unsqueeze(-1).eq(net.arange(classes)).to(torch.int64)


@converter(aten.embedding_bag.default, aten.embedding_bag.padding_idx)
def embedding_bag(
    net: Network,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
) -> list[Tensor | None]:
    if any(each is not None for each in net.results[1:]):
        raise Unsupported("its results for the backward pass are used")
    rows = gather_or_zero(weight, 0, indices).widened()
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.unsqueeze(1)
    bags = _bag_of_each(offsets, indices.numel())
    if padding_idx is not None:
        bags = net.where(indices.eq(padding_idx % weight.shape[0]), -1, bags)
    zeros = net.full(net.result.shape, 0, torch.float32)
    pooled = index_reduce(net, zeros, 0, bags, rows, _BAG_MODES[mode], include_self=False)
    return [pooled, None, None, None]


@converter(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag_kernel(
    net: Network,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int,
) -> list[Tensor | None]:
    """The kernel behind `embedding_bag`, for which a negative padding index means none."""
    settings = (scale_grad_by_freq, mode, sparse, per_sample_weights, include_last_offset)
    padding = None if padding_idx < 0 else padding_idx
    return embedding_bag(net, weight, indices, offsets, *settings, padding)


def _bag_of_each(offsets: Tensor, count: Size) -> Tensor:
    net = offsets.net
    if offsets.value is not None and count.is_static:
        turns = torch.arange(int(count))
        return net.constant(torch.searchsorted(offsets.value, turns, right=True) - 1)
    return _bisect(offsets, net.arange(count), right=True) - 1


@decomposition(aten.embedding_renorm.default)
def embedding_renorm(
    weight: torch.Tensor, indices: torch.Tensor, max_norm: float, norm_type: float
) -> torch.Tensor:
    norms = torch.linalg.vector_norm(weight, norm_type, dim=1, keepdim=True).float()
    used = torch.zeros_like(norms, dtype=torch.bool).index_fill(0, indices.flatten(), True)
    scaled = weight * (max_norm / (norms + 1e-7))
    return torch.where(used & (norms > max_norm), scaled.to(weight.dtype), weight)


@decomposition(aten.multi_margin_loss.default)
def multi_margin_loss(
    x: torch.Tensor,
    target: torch.Tensor,
    p: float = 1,
    margin: float = 1,
    weight: torch.Tensor | None = None,
    reduction: int = 1,
) -> torch.Tensor:
    """The hinge loss over classes.

    PyTorch's decomposition would give a class of -1 the last weight.
    """
    rows, classes = x.float().reshape(-1, x.shape[-1] if x.ndim else 1), target.reshape(-1, 1)
    excess = (margin - rows.gather(1, classes) + rows).clamp(min=0) ** p
    losses = excess.masked_fill(torch.arange(rows.shape[1]) == classes, 0).mean(1)
    if weight is not None:
        losses = losses * weight.reshape(-1).index_select(0, classes.flatten())
    if reduction:
        return (losses.mean() if reduction == 1 else losses.sum()).to(x.dtype)
    return losses.reshape(target.shape).to(x.dtype)


@decomposition(aten.nonzero_static.default)
def nonzero_static(x: torch.Tensor, *, size: int, fill_value: int = -1) -> torch.Tensor:
    counts = (x != 0).flatten().cumsum(0)
    flat = torch.searchsorted(counts, torch.arange(size), right=True)
    coordinates: list[torch.Tensor] = []
    rest = flat
    for length in reversed(x.shape):
        coordinates.insert(0, rest % length)
        rest = rest // length
    return torch.where((flat < x.numel())[:, None], torch.stack(coordinates, 1), fill_value)


@decomposition(aten.repeat_interleave.Tensor)
def repeated_positions(repeats: torch.Tensor, *, output_size: int) -> torch.Tensor:
    ends = repeats.flatten().cumsum(0)
    return torch.searchsorted(ends, torch.arange(output_size), right=True).to(repeats.dtype)
