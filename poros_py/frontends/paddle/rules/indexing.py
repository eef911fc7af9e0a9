"""Gathering and scattering by index tensors."""

import torch
from torch import Tensor
from torch.nn import functional as F

from poros_py.frontends.paddle.registry import paddle_rule


def _from_start(index: Tensor, size: int) -> Tensor:
    """The index, counted from the start of its axis.

    Paddle counts a negative index from the end in ops where PyTorch refuses one.
    """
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


_REDUCTIONS = {"add": "sum", "mul": "prod", "multiply": "prod"}


@paddle_rule("put_along_axis")
def put_along_axis(
    x: Tensor, index: Tensor, values: Tensor, *, axis: int, reduce: str, include_self: bool = True
) -> Tensor:
    index, values = _from_start(index, x.shape[axis]), values.to(x.dtype)
    if reduce == "assign":
        return x.scatter(axis, index, values)
    how = _REDUCTIONS.get(reduce, reduce)
    return x.scatter_reduce(axis, index, values, how, include_self=include_self)


@paddle_rule("index_add")
def index_add(x: Tensor, index: Tensor, values: Tensor, *, axis: int) -> Tensor:
    return x.index_add(axis, _from_start(index, x.shape[axis]), values)


@paddle_rule("multiplex")
def multiplex(choices: list[Tensor], index: Tensor) -> Tensor:
    rows = torch.arange(index.shape[0], device=index.device)
    return torch.stack(choices)[index.flatten().long(), rows]


@paddle_rule("repeat_interleave_with_tensor_index")
def repeat_by_tensor(x: Tensor, repeats: Tensor, *, axis: int) -> Tensor:
    return x.index_select(axis, torch.repeat_interleave(repeats.long()))


@paddle_rule("shard_index")
def shard_index(
    ids: Tensor, *, index_num: int, nshards: int, shard_id: int, ignore_value: int
) -> Tensor:
    size = -(-index_num // nshards)
    return torch.where(ids // size == shard_id, ids % size, ignore_value)


@paddle_rule("gather_tree")
def gather_tree(ids: Tensor, parents: Tensor) -> Tensor:
    """Follows each beam back from its last step."""
    beams = torch.arange(ids.shape[2], device=ids.device).expand(ids.shape[1:])
    steps = []
    for step in reversed(range(ids.shape[0])):
        steps.append(ids[step].gather(1, beams))
        beams = parents[step].gather(1, beams).long()
    return torch.stack(steps[::-1])
