"""Sums of frames or patches that overlap, with no scatter: `fold`, and the end of `istft`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from poros_py.network.registry import decomposition

aten = torch.ops.aten


@decomposition(aten.col2im.default)
def col2im(
    x: Tensor,
    sizes: list[int],
    kernel: list[int],
    dilation: list[int],
    padding: list[int],
    stride: list[int],
) -> Tensor:
    axes = list(zip(sizes, kernel, dilation, padding, stride, strict=True))
    counts = [(n + 2 * pad - gap * (taps - 1) - 1) // hop + 1 for n, taps, gap, pad, hop in axes]
    y = x.reshape(-1, *kernel, *counts).permute(0, 4, 2, 3, 1)
    y = _along_last(y, *axes[0]).permute(0, 3, 1, 2)
    return _along_last(y, *axes[1]).reshape(*x.shape[:-2], -1, *sizes)


def _along_last(patches: Tensor, size: int, taps: int, gap: int, pad: int, hop: int) -> Tensor:
    """Folds one axis, whose patches and their taps are the last two."""
    if gap > 1:
        patches = F.pad(patches.unsqueeze(-1), (0, gap - 1)).flatten(-2)
    return F.pad(overlap_add(patches, hop), (0, hop)).narrow(-1, pad, size)


def overlap_add(frames: Tensor, hop: int) -> Tensor:
    """The sum of frames that each start `hop` after the one before.

    Rows that are read back one shorter than they were written each shift by one more.
    """
    count, width = frames.shape[-2:]
    hops = -(-width // hop)
    rows = F.pad(frames, (0, hops * hop - width)).unflatten(-1, (hops, hop)).transpose(-3, -2)
    flat = F.pad(rows, (0, 0, 0, hops)).flatten(-3, -2).narrow(-2, 0, hops * (count + hops - 1))
    summed: Tensor = flat.unflatten(-2, (hops, count + hops - 1)).sum(-3).flatten(-2)
    return summed.narrow(-1, 0, width + hop * (count - 1))
