"""Region proposals: the best anchors, moved by their deltas, clipped, filtered and suppressed."""

import math
from functools import partial

import torch
from torch import Tensor

from poros_py.frontends.paddle.custom_ops.intercepting import intercepted
from poros_py.frontends.paddle.custom_ops.suppression import (
    iou,
    ranked,
    rows_of,
    survivors,
    thresholds,
)

_LARGEST_LOG_SCALE = math.log(1000 / 16)


@torch.library.custom_op("poros::generate_proposals", mutates_args=())
@intercepted
def generate_proposals(
    scores: Tensor,
    deltas: Tensor,
    image_sizes: Tensor,
    anchors: Tensor,
    variances: Tensor,
    pre_nms_top_n: int,
    post_nms_top_n: int,
    nms_threshold: float,
    min_size: float,
    eta: float,
    pixel_offset: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Paddle's op of that name: the boxes, their scores, and the count for each image.

    An image with no proposal gets one of zeros.
    """
    scores = scores.movedim(1, -1).flatten(1)
    # Of equal scores, Paddle's suppression takes the later first.
    scores, order = ranked(scores.flip(1), pre_nms_top_n if pre_nms_top_n > 0 else -1)
    deltas = deltas.movedim(1, -1).flatten(1).unflatten(1, (-1, 4))
    order = deltas.shape[1] - 1 - order
    deltas = rows_of(deltas, order) * variances.reshape(-1, 4)[order]
    anchors, offset = anchors.reshape(-1, 4)[order], int(pixel_offset)

    sides = anchors[..., 2:] - anchors[..., :2] + offset
    centres = deltas[..., :2] * sides + (anchors[..., :2] + sides / 2)
    halves = deltas[..., 2:].clamp(max=_LARGEST_LOG_SCALE).exp() * sides / 2
    limits = image_sizes[:, None, :2].flip(-1)
    low, high = (
        corner.minimum(limits - offset).clamp(min=0)
        for corner in (centres - halves, centres + halves - offset)
    )
    sides = high - low + offset
    keep = (sides >= max(min_size, 1)).all(-1)
    if pixel_offset:
        keep &= (low + sides / 2 <= limits).all(-1)
    boxes = torch.cat([low, high], -1)
    if nms_threshold > 0:
        overlap = partial(iou, normalized=not pixel_offset)
        allowed = thresholds(nms_threshold, eta, keep.shape[1])
        limit = post_nms_top_n if post_nms_top_n > 0 else -1
        keep = survivors(boxes, torch.zeros_like(keep), keep, overlap, allowed, limit)

    keep = torch.cat([keep, ~keep.any(1, keepdim=True)], 1)
    rows = torch.nn.functional.pad(torch.cat([boxes, scores[..., None]], -1), (0, 0, 0, 1))[keep]
    boxes, scores = (x.clone(memory_format=torch.contiguous_format) for x in rows.split(4, 1))
    return boxes, scores, keep.sum(1, dtype=torch.int32)


@generate_proposals.register_fake
def _(scores: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    count = torch.library.get_ctx().new_dynamic_size()
    counts = scores.new_empty(scores.shape[0], dtype=torch.int32)
    return scores.new_empty(count, 4), scores.new_empty(count, 1), counts
