"""Anchors, box decoding and region pooling."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from poros_py.frontends.paddle.registry import paddle_rule
from poros_py.frontends.paddle.rules.resize import sample_at


def _cells(x: Tensor) -> tuple[Tensor, Tensor]:
    """The column and the row of each cell of a feature map, shaped to broadcast over it."""
    rows, columns = (torch.arange(size, dtype=x.dtype, device=x.device) for size in x.shape[-2:])
    return columns, rows[:, None]


@paddle_rule("anchor_generator")
def anchor_generator(
    x: Tensor,
    *,
    anchor_sizes: list[float],
    aspect_ratios: list[float],
    variances: list[float],
    stride: list[float],
    offset: float,
) -> tuple[Tensor, Tensor]:
    corners = []
    for ratio in aspect_ratios:
        width = math.floor(math.sqrt(stride[0] * stride[1] / ratio) + 0.5)
        height = math.floor(float(np.float32(width * ratio)) + 0.5)
        for size in anchor_sizes:
            right, down = (size / stride[0] * width - 1) / 2, (size / stride[1] * height - 1) / 2
            corners.append([-right, -down, right, down])
    centres = [cell * s + offset * (s - 1) for cell, s in zip(_cells(x), stride, strict=True)]
    grid = torch.stack(torch.broadcast_tensors(*centres, *centres), -1)
    anchors = grid[:, :, None] + x.new_tensor(corners)
    return anchors, x.new_tensor(variances).expand(anchors.shape)


@paddle_rule("yolo_box")
def yolo_box(
    x: Tensor,
    image_size: Tensor,
    *,
    anchors: list[int],
    class_num: int,
    conf_thresh: float,
    downsample_ratio: int,
    clip_bbox: bool,
    scale_x_y: float,
    iou_aware: bool,
    iou_aware_factor: float,
) -> tuple[Tensor, Tensor]:
    count = len(anchors) // 2
    fields = (x[:, count:] if iou_aware else x).unflatten(1, (count, 5 + class_num))
    confidence = fields[:, :, 4].sigmoid()
    if iou_aware:
        overlap = x[:, :count].sigmoid()
        confidence = confidence ** (1 - iou_aware_factor) * overlap**iou_aware_factor
    lows, highs = [], []
    for axis, cell in enumerate(_cells(x)):
        cells, pixels = x.shape[3 - axis], image_size[:, 1 - axis, None, None, None].to(x.dtype)
        inside = fields[:, :, axis].sigmoid() * scale_x_y - (scale_x_y - 1) / 2
        centre = (cell + inside) * pixels / cells
        anchor = x.new_tensor(anchors[axis::2])[:, None, None]
        half = fields[:, :, 2 + axis].exp() * anchor * pixels / (2 * downsample_ratio * cells)
        low, high = centre - half, centre + half
        lows.append(low.clamp(min=0) if clip_bbox else low)
        highs.append(torch.minimum(high, pixels - 1) if clip_bbox else high)
    scores = fields[:, :, 5:].sigmoid().movedim(2, -1) * confidence[..., None]
    is_weak = confidence[..., None] < conf_thresh
    boxes = torch.stack([*lows, *highs], -1)
    return boxes.masked_fill(is_weak, 0).flatten(1, 3), scores.masked_fill(is_weak, 0).flatten(1, 3)


@paddle_rule("roi_align")
def roi_align(
    x: Tensor,
    boxes: Tensor,
    boxes_per_image: Tensor,
    *,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    if sampling_ratio <= 0:
        raise ValueError("its sample count depends on each box; save it with sampling_ratio > 0")
    boxes = boxes * spatial_scale - (0.5 if aligned else 0)

    def positions(axis: int, bins: int) -> Tensor:
        start, extent = boxes[:, axis, None], (boxes[:, axis + 2] - boxes[:, axis])[:, None]
        samples = bins * sampling_ratio
        steps = (torch.arange(samples, dtype=x.dtype, device=x.device) + 0.5) / samples
        return start + steps * (extent if aligned else extent.clamp(min=1))

    rows, columns = torch.broadcast_tensors(
        positions(1, pooled_height)[:, :, None], positions(0, pooled_width)[:, None]
    )
    # Every box is sampled in every image, so that no shape depends on the counts.
    everywhere = (p.flatten(1).expand(x.shape[0], -1, -1) for p in (rows, columns))
    sampled = sample_at(x, next(everywhere), next(everywhere), "border")
    box = torch.arange(boxes.shape[0], device=x.device)
    image = (box[:, None] >= boxes_per_image.cumsum(0)).sum(1)
    own = sampled.transpose(1, 2)[image, box].unflatten(2, rows.shape[1:])
    is_outside = (rows < -1) | (rows > x.shape[2]) | (columns < -1) | (columns > x.shape[3])
    return F.avg_pool2d(own.masked_fill(is_outside[:, None], 0), sampling_ratio)
