"""Ops that rearrange elements."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from poros_py.frontends.paddle.registry import paddle_rule
from poros_py.frontends.paddle.rules.layout import channels_first, in_layout, pad
from poros_py.frontends.paddle.values import Known, Stacked, Value, as_tensors, is_number
from poros_py.frontends.stand_ins import depends_on_data, same


def _is(size: int, marker: int) -> bool:
    return is_number(size) and size == marker


@paddle_rule("reshape")
def reshape(x: Tensor, shape: list[int]) -> Tensor:
    if any(_is(size, 0) for size in x.shape):
        return x.reshape(shape)
    return x.reshape([x.shape[axis] if _is(size, 0) else size for axis, size in enumerate(shape)])


@paddle_rule("flatten")
def flatten(x: Tensor, *, start_axis: int, stop_axis: int) -> Tensor:
    return x.flatten(start_axis, stop_axis)


@paddle_rule("squeeze")
def squeeze(x: Tensor, axes: list[int]) -> Tensor:
    return x.squeeze(sorted({axis % max(x.dim(), 1) for axis in axes})) if axes else x.squeeze()


@paddle_rule("unsqueeze")
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = x.unsqueeze(axis)
    return x


@paddle_rule("transpose")
def transpose(x: Tensor, *, perm: list[int]) -> Tensor:
    return x.permute(perm)


@paddle_rule("expand")
def expand(x: Tensor, shape: list[int]) -> Tensor:
    for axis, size in enumerate(shape[len(shape) - x.dim() :]):
        old = x.shape[axis]
        if depends_on_data(old) and not (_is(size, -1) or same(old, size)):
            # PyTorch would take it that a size which depends on data is not 1.
            torch._check((old == 1) | (old == size))
            x = x.index_select(axis, torch.arange(size, device=x.device).clamp(max=old - 1))
    return x.expand(shape)


@paddle_rule("expand_as")
def expand_as(x: Tensor, y: Tensor | None, *, target_shape: list[int]) -> Tensor:
    return x.expand(target_shape if y is None else y.shape)


@paddle_rule("tile")
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.repeat([1] * (x.dim() - len(repeats)) + repeats)


@paddle_rule("repeat_interleave")
def repeat_interleave(x: Tensor, *, repeats: int, axis: int) -> Tensor:
    return x.repeat_interleave(repeats, axis)


@paddle_rule("concat")
def concat(parts: list[Tensor], axis: int) -> Tensor:
    return torch.cat(parts, axis)


@paddle_rule("stack")
def stack(parts: Value, *, axis: int, device: torch.device) -> Tensor | Stacked:
    if isinstance(parts, list) and all(map(_is_integer, parts)):
        return Stacked(parts)
    return torch.stack(as_tensors(parts, device), axis)


def _is_integer(x: Value) -> bool:
    if not isinstance(x, Known | Tensor) or x.dtype not in (torch.int32, torch.int64):
        return False
    return not (x.array if isinstance(x, Known) else x).ndim


@paddle_rule("split")
def split(x: Tensor, sections: list[int], axis: int) -> list[Tensor]:
    rest = x.shape[axis] - sum(size for size in sections if not _is(size, -1))
    sizes = [rest if _is(size, -1) else size for size in sections]
    starts = accumulate(sizes, initial=0)
    return [x.narrow(axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@paddle_rule("split_with_num")
def split_with_num(x: Tensor, axis: int, *, num: int) -> list[Tensor]:
    if x.shape[axis] % num:
        raise ValueError(f"axis {axis} does not divide into {num} parts; give a size that does")
    return split(x, [x.shape[axis] // num] * num, axis)


@paddle_rule("unbind", "unstack")
def unbind(x: Tensor, *, axis: int) -> list[Tensor]:
    return list(x.unbind(axis))


@paddle_rule("meshgrid")
def meshgrid(vectors: list[Tensor]) -> list[Tensor]:
    return list(torch.meshgrid(vectors, indexing="ij"))


@paddle_rule("flip")
def flip(x: Tensor, *, axis: list[int]) -> Tensor:
    return x.flip(axis)


@paddle_rule("roll")
def roll(x: Tensor, shifts: list[int], *, axis: list[int]) -> Tensor:
    return torch.roll(x, shifts, axis)


@paddle_rule("tril")
def tril(x: Tensor, *, diagonal: int) -> Tensor:
    return x.tril(diagonal)


@paddle_rule("triu")
def triu(x: Tensor, *, diagonal: int) -> Tensor:
    return x.triu(diagonal)


@paddle_rule("pad")
def pad_all_axes(x: Tensor, value: float, *, paddings: list[int]) -> Tensor:
    return pad(x, list(zip(paddings[::2], paddings[1::2], strict=True)), value)


@paddle_rule("pad3d")
def pad3d(
    x: Tensor, paddings: list[int], *, mode: str, pad_value: float, data_format: str
) -> Tensor:
    padding = list(zip(paddings[-2::-2], paddings[::-2], strict=True))
    value = pad_value if mode == "constant" else None
    return in_layout(pad(channels_first(x, data_format), padding, value, mode), data_format)


@paddle_rule("channel_shuffle")
def channel_shuffle(x: Tensor, *, groups: int, data_format: str) -> Tensor:
    grouped = channels_first(x, data_format).unflatten(1, (groups, -1))
    return in_layout(grouped.transpose(1, 2).flatten(1, 2), data_format)


@paddle_rule("shuffle_channel")
def shuffle_channel(x: Tensor, *, group: int) -> Tensor:
    return channel_shuffle(x, groups=group, data_format="NCHW")


@paddle_rule("pixel_shuffle")
def pixel_shuffle(x: Tensor, *, upscale_factor: int, data_format: str) -> Tensor:
    shuffled = torch.pixel_shuffle(channels_first(x, data_format), upscale_factor)
    return in_layout(shuffled, data_format)


@paddle_rule("pixel_unshuffle")
def pixel_unshuffle(x: Tensor, *, downscale_factor: int, data_format: str) -> Tensor:
    shuffled = torch.pixel_unshuffle(channels_first(x, data_format), downscale_factor)
    return in_layout(shuffled, data_format)


@paddle_rule("temporal_shift")
def temporal_shift(x: Tensor, *, seg_num: int, shift_ratio: float, data_format: str) -> Tensor:
    clips = channels_first(x, data_format).unflatten(0, (-1, seg_num))
    channels = clips.shape[2]
    # Paddle multiplies in float32, where 10 * 0.7 is not below 7.
    first, second = (int(np.float32(share * channels * shift_ratio)) for share in (1, 2))
    padded = pad(clips, [(1, 1), (0, 0), (0, 0), (0, 0)])
    parts = [padded[:, :-2, :first], padded[:, 2:, first:second], clips[:, :, second:]]
    return in_layout(torch.cat(parts, 2).flatten(0, 1), data_format)


@paddle_rule("broadcast_tensors")
def broadcast_tensors(parts: list[Tensor]) -> list[Tensor]:
    return list(torch.broadcast_tensors(*parts))
