"""RoI align in which each box has its own number of samples."""

import torch
from torch import Tensor
from torch.nn import functional as F

from poros_py.sampling import box_spans, neighbours


def image_of_each(boxes: Tensor, counts: Tensor) -> Tensor:
    """The image that each box belongs to, from the count for each image."""
    position = torch.arange(boxes.shape[0], device=boxes.device)
    return (position[:, None] >= counts.cumsum(0)).sum(1)


@torch.library.custom_op("poros::roi_align", mutates_args=())
def roi_align(
    x: Tensor,
    boxes: Tensor,
    counts: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """Paddle's op of that name. A box with no extent has no samples, and gives NaN.

    Each bin is a weighted sum of pixels, which `embedding_bag` takes for all bins at once. The
    host is asked once, for the number of samples.
    """
    channels, height, width = x.shape[1:]
    bins = pooled_height * pooled_width
    if not len(boxes):
        return x.new_empty(0, channels, pooled_height, pooled_width)
    corners, extents = box_spans(boxes, spatial_scale, aligned)
    steps = torch.stack([extents[:, 0] / pooled_width, extents[:, 1] / pooled_height], 1)
    if sampling_ratio > 0:
        grids = torch.full_like(steps, sampling_ratio, dtype=torch.int64)
    else:
        grids = steps.nan_to_num(0, 0, 0).ceil().clamp(min=0).long()
    per_box = grids.prod(1)
    per_bin = per_box.repeat_interleave(bins)
    starts = per_bin.cumsum(0) - per_bin

    cell = torch.repeat_interleave(per_bin, output_size=int(per_bin.sum()))
    box, sample = cell // bins, torch.arange(len(cell), device=x.device) - starts[cell]
    grid = grids[box]
    cells = torch.stack([cell % pooled_width, cell % bins // pooled_width], 1)
    samples = torch.stack([sample % grid[:, 0], sample // grid[:, 0]], 1).to(corners.dtype)
    positions = corners[box] + steps[box] * (cells + (samples + 0.5) / grid)
    columns, across = neighbours(positions[:, 0], width)
    rows, down = neighbours(positions[:, 1], height)
    rows = rows + image_of_each(boxes, counts)[box, None] * height
    pixels = (rows[:, :, None] * width + columns[:, None]).flatten()
    weights = (down[:, :, None] * across[:, None]).flatten()

    table = x.movedim(1, -1).reshape(-1, channels).to(weights.dtype).contiguous()
    sums = F.embedding_bag(pixels, table, starts * 4, mode="sum", per_sample_weights=weights)
    means = sums.view(-1, pooled_height, pooled_width, channels) / per_box[:, None, None, None]
    return means.movedim(-1, 1).to(x.dtype).contiguous()


@roi_align.register_fake
def _(x: Tensor, boxes: Tensor, counts: Tensor, height: int, width: int, *_: object) -> Tensor:
    return x.new_empty(boxes.shape[0], x.shape[1], height, width)
