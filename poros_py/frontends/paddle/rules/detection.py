"""Anchors, box decoding and region pooling."""

import math

import numpy as np
import torch
from torch import Tensor

from poros_py import sampling
from poros_py.frontends.paddle import custom_ops
from poros_py.frontends.paddle.custom_ops.roi_align import image_of_each
from poros_py.frontends.paddle.registry import paddle_rule
from poros_py.frontends.paddle.rules.nms import required_counts
from poros_py.frontends.stand_ins import depends_on_data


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


@paddle_rule("prior_box")
def prior_box(
    x: Tensor,
    image: Tensor,
    *,
    min_sizes: list[float],
    max_sizes: list[float],
    aspect_ratios: list[float],
    variances: list[float],
    flip: bool,
    clip: bool,
    step_w: float,
    step_h: float,
    offset: float,
    min_max_aspect_ratios_order: bool,
) -> tuple[Tensor, Tensor]:
    ratios = [1.0]
    for ratio in aspect_ratios:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    sides = []
    for index, size in enumerate(min_sizes):
        square, *oblong = [(size * math.sqrt(ratio), size / math.sqrt(ratio)) for ratio in ratios]
        larger = [(math.sqrt(size * max_sizes[index]),) * 2] if max_sizes else []
        sides += [square, *(larger + oblong if min_max_aspect_ratios_order else oblong + larger)]
    lows, highs = [], []
    for axis, (cell, step) in enumerate(zip(_cells(x), (step_w, step_h), strict=True)):
        pixels = torch.full((), image.shape[3 - axis], dtype=x.dtype, device=x.device)
        centre = (cell[..., None] + offset) * (
            step if step_w and step_h else pixels / x.shape[3 - axis]
        )
        half = x.new_tensor([side[axis] / 2 for side in sides])
        lows.append((centre - half) / pixels)
        highs.append((centre + half) / pixels)
    boxes = torch.stack(torch.broadcast_tensors(*lows, *highs), -1)
    return boxes.clamp(0, 1) if clip else boxes, x.new_tensor(variances).expand(boxes.shape)


@paddle_rule("box_coder")
def box_coder(
    priors: Tensor,
    variances: Tensor | None,
    targets: Tensor,
    *,
    code_type: str,
    box_normalized: bool,
    axis: int,
    variance: list[float],
) -> Tensor:
    edge = int(not box_normalized)
    if variances is None:
        variances = priors.new_tensor(variance or [1] * 4)[None]
    if code_type == "decode_center_size" and axis == 1:
        priors, variances = priors[:, None], variances[:, None]
    sides = priors[..., 2:] - priors[..., :2] + edge
    centres = priors[..., :2] + sides / 2
    if code_type == "encode_center_size":
        low, high = targets[:, None, :2], targets[:, None, 2:]
        shifts, scales = ((high + low) / 2 - centres) / sides, (high - low + edge) / sides
        return torch.cat([shifts, scales.abs().log()], -1) / variances
    deltas = targets * variances
    centres, halves = deltas[..., :2] * sides + centres, deltas[..., 2:].exp() * sides / 2
    return torch.cat([centres - halves, centres + halves - edge], -1)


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
    counts: Tensor | None,
    *,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    counts = required_counts(counts)
    if sampling_ratio <= 0 or depends_on_data(boxes.shape[0]) or not boxes.shape[0]:
        settings = (pooled_height, pooled_width, spatial_scale, sampling_ratio, aligned)
        pooled: Tensor = custom_ops.roi_align.roi_align(x, boxes, counts, *settings)
        return pooled
    starts, extents = sampling.box_spans(boxes, spatial_scale, aligned)
    image, bins = image_of_each(boxes, counts), (pooled_height, pooled_width)
    return sampling.roi_align(x, image, starts, extents, bins, sampling_ratio)
