"""Bilinear sampling at computed places, as PyTorch calls that convert.

Paddle's and torchvision's RoI align and deformable convolution are both written with these.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def deformable_convolution(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    offset_groups: int,
) -> Tensor:
    """A pointwise convolution of the samples that each tap of the kernel takes."""
    batch, channels, height, width = x.shape
    kernel, out = weight.shape[2:], offset.shape[2:]
    taps, images = kernel[0] * kernel[1], batch * offset_groups

    def undeformed(axis: int) -> Tensor:
        tap = torch.arange(kernel[axis], device=x.device)[:, None] * dilations[axis]
        return tap + torch.arange(out[axis], device=x.device) * strides[axis] - paddings[axis]

    offset = _widened(offset).reshape(images, *kernel, 2, *out)
    rows = offset[:, :, :, 0] + undeformed(0)[:, None, :, None]
    columns = offset[:, :, :, 1] + undeformed(1)[:, None]
    planes = x.to(offset.dtype).reshape(images, channels // offset_groups, height, width)
    grid = torch.stack([(2 * columns + 1) / width, (2 * rows + 1) / height], -1).flatten(1, 3) - 1
    sampled = F.grid_sample(planes, grid, align_corners=False).to(x.dtype)
    if mask is not None:
        sampled = sampled * mask.reshape(images, 1, taps * out[0], out[1])
    patches = sampled.reshape(batch, channels * taps, *out)
    return F.conv2d(patches, weight.flatten(1)[:, :, None, None], groups=groups)


def box_spans(boxes: Tensor, scale: float, aligned: bool) -> tuple[Tensor, Tensor]:
    """The first corner and the extent of each box on the feature map, each as x and y."""
    boxes = _widened(boxes) * scale - aligned / 2
    extents = boxes[:, 2:] - boxes[:, :2]
    return boxes[:, :2], extents if aligned else extents.clamp(min=1)


def neighbours(positions: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The two pixels around each of RoI align's positions on one axis, and their weights."""
    is_outside = (positions < -1) | (positions > size)
    positions = positions.clamp(0, size - 1)
    low = positions.nan_to_num(0).long()
    share = positions - low
    weights = torch.stack([1 - share, share], -1).masked_fill(is_outside[..., None], 0)
    return torch.stack([low, (low + 1).clamp(max=size - 1)], -1), weights


def roi_align(
    x: Tensor, image: Tensor, starts: Tensor, extents: Tensor, bins: Sequence[int], ratio: int
) -> Tensor:
    """RoI align with `ratio` samples along each side of a bin. `image` is each box's."""
    channels, height, width = x.shape[1:]

    def along(axis: int, count: int, size: int) -> tuple[Tensor, Tensor]:
        steps = torch.arange(count * ratio, dtype=starts.dtype, device=x.device) + 0.5
        positions = starts[:, axis, None] + steps / (count * ratio) * extents[:, axis, None]
        pixels, weights = neighbours(positions, size)
        return pixels.view(-1, count, 2 * ratio), weights.view(-1, count, 2 * ratio) / ratio

    def crossed(rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        return rows[:, :, None, :, None], columns[:, None, :, None]

    (rows, down), (columns, across) = along(1, bins[0], height), along(0, bins[1], width)
    pixels = torch.add(*crossed((rows + image[:, None, None] * height) * width, columns))
    weights = torch.mul(*crossed(down, across)).flatten(3)[..., None]
    values = x.movedim(1, -1).reshape(-1, channels).index_select(0, pixels.flatten())
    terms = values.view(-1, *bins, 4 * ratio * ratio, channels) * weights
    # A sample outside the image is 0, even if the pixel that it was clamped to is not finite.
    return terms.masked_fill(weights == 0, 0).sum(3).movedim(-1, 1).to(x.dtype)


def _widened(positions: Tensor) -> Tensor:
    """In float32 at least. Being a cast, it also keeps what follows out of half precision."""
    return positions.to(torch.promote_types(positions.dtype, torch.float32), copy=True)
