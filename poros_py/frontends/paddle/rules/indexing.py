"""Gathering and scattering by index tensors."""

import torch
from torch import Tensor
from torch.nn import functional as F

from poros_py.frontends.paddle.registry import paddle_rule


def _from_start(index: Tensor, size: int) -> Tensor:
    """Paddle counts a negative index from the end in ops where PyTorch refuses one."""
    index = index.to(torch.int64)
    return torch.where(index < 0, index + size, index)


@paddle_rule("index_select")
def index_select(x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    return x.index_select(axis, _from_start(index.reshape(-1), x.shape[axis]))


@paddle_rule("gather")
def gather(x: Tensor, index: Tensor, axis: int) -> Tensor:
    picked = index_select(x, index, axis=axis)
    return picked if index.dim() else picked.squeeze(axis)


@paddle_rule("gather_nd")
def gather_nd(x: Tensor, index: Tensor) -> Tensor:
    if index.shape[-1] == 0:
        return x.expand(*index.shape[:-1], *x.shape)
    picked: Tensor = torch.ops.aten.index.Tensor(x, index.to(torch.int64).unbind(-1))
    return picked


@paddle_rule("take_along_axis")
def take_along_axis(x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    return x.gather(axis, _from_start(index, x.shape[axis]))


@paddle_rule("index_sample")
def index_sample(x: Tensor, index: Tensor) -> Tensor:
    return x.gather(1, index.to(torch.int64))


@paddle_rule("index_put")
def index_put(x: Tensor, indices: list[Tensor], value: Tensor, *, accumulate: bool) -> Tensor:
    indices = [index if index.dtype == torch.bool else index.to(torch.int64) for index in indices]
    return x.index_put(tuple(indices), value, accumulate)


@paddle_rule("scatter_nd_add")
def scatter_nd_add(x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    return index_put(x, list(index.unbind(-1)), updates, accumulate=True)


@paddle_rule("scatter")
def scatter(x: Tensor, index: Tensor, updates: Tensor, *, overwrite: bool) -> Tensor:
    rows = [index.reshape(-1)]
    if not overwrite:
        x = index_put(x, rows, torch.zeros_like(updates), accumulate=False)
    return index_put(x, rows, updates, accumulate=not overwrite)


@paddle_rule("embedding")
def embedding(ids: Tensor, weight: Tensor, *, padding_idx: int) -> Tensor:
    vectors = F.embedding(ids, weight)
    # Paddle gives zeros for the padding id, whatever its row holds.
    return vectors if padding_idx == -1 else vectors.masked_fill(ids[..., None] == padding_idx, 0)


@paddle_rule("one_hot")
def one_hot(ids: Tensor, classes: int) -> Tensor:
    return (ids[..., None] == torch.arange(classes, device=ids.device)).to(torch.float32)


@paddle_rule("nonzero")
def nonzero(x: Tensor) -> Tensor:
    return x.nonzero()


@paddle_rule("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    return x.masked_select(mask)
