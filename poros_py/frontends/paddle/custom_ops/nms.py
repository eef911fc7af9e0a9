"""Non-maximum suppression: plain, by class, and by decaying scores."""

import math
from functools import partial

import torch
from torch import Tensor

from poros_py.frontends.paddle.custom_ops.intercepting import intercepted
from poros_py.frontends.paddle.custom_ops.suppression import (
    MAX_PAIRS,
    intersection,
    iou,
    paired,
    ranked,
    survivors,
    thresholds,
)

Detections = tuple[Tensor, Tensor, Tensor]
"""Rows of label, score and box; each row's index among the boxes; the count for each image."""


@torch.library.custom_op("poros::nms", mutates_args=())
@intercepted
def nms(boxes: Tensor, threshold: float) -> Tensor:
    """The positions of the boxes that are kept. The boxes come best first."""

    def overlap(a: Tensor, b: Tensor) -> Tensor:
        shared = intersection(*paired(a, b)).clamp_(min=0).prod(0)
        first, second = ((x[..., 2:] - x[..., :2]).prod(-1) for x in (a, b))
        ratio = shared / (first[..., None] + second[..., None, :] - shared)
        return ratio.masked_fill_(ratio.isnan(), -math.inf)

    every = boxes.new_ones((1, len(boxes)), dtype=torch.bool)
    return survivors(boxes[None], every, every, overlap, [threshold], -1)[0].nonzero().flatten()


@nms.register_fake
def _(boxes: Tensor, threshold: float) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


@torch.library.custom_op("poros::multiclass_nms", mutates_args=())
@intercepted
def multiclass_nms(
    boxes: Tensor,
    scores: Tensor,
    counts: Tensor | None,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float,
    normalized: bool,
    nms_eta: float,
    background_label: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Paddle's `multiclass_nms3`. Each image's rows are by class, and then by score.

    Boxes are `[images, count, 4]` with scores `[images, classes, count]`. With `counts`, they are
    `[count, classes, 4]` with scores `[count, classes]`, and a class's rows are by position.
    """
    if counts is None:
        places = _shared_places(scores)
    else:
        scores, places = _by_image(scores, counts)
    scores, places = _candidates(scores, places, score_threshold, nms_top_k, background_label)
    classes, length = scores.shape[1], max(scores.shape[2], 1)
    scores, order = ranked(scores.flatten(1))
    most = _most_valid(scores)
    scores, order = scores[:, :most], order[:, :most]
    labels, places = order // length, places.flatten(1).gather(1, order)
    boxes = boxes.reshape(-1, 4)
    allowed = thresholds(nms_threshold, nms_eta, length)
    overlap = partial(iou, normalized=normalized)
    keep = survivors(boxes[places], labels, scores > -math.inf, overlap, allowed, keep_top_k)
    image, column = keep.nonzero().unbind(1)
    labels, scores, places = (x[image, column] for x in (labels, scores, places))
    within, span = (column, keep.shape[1]) if counts is None else (places, len(boxes))
    final = ((image * classes + labels) * span + within).argsort()
    return _detections(boxes, labels[final], scores[final], places[final], keep)


@multiclass_nms.register_fake
def _(boxes: Tensor, scores: Tensor, counts: Tensor | None, *_: object) -> Detections:
    return _fake_detections(boxes, (scores if counts is None else counts).shape[0])


@torch.library.custom_op("poros::matrix_nms", mutates_args=())
@intercepted
def matrix_nms(
    boxes: Tensor,
    scores: Tensor,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    post_threshold: float,
    use_gaussian: bool,
    gaussian_sigma: float,
    background_label: int,
    normalized: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Paddle's `matrix_nms`. Each image's rows are by their decayed scores."""
    places = _shared_places(scores)
    scores, places = _candidates(scores, places, score_threshold, nms_top_k, background_label)
    length = _most_valid(scores)
    scores, places, boxes = scores[..., :length], places[..., :length], boxes.reshape(-1, 4)
    decayed = scores * _decays(boxes[places], normalized, gaussian_sigma if use_gaussian else None)
    is_kept = (scores > -math.inf) & (decayed > post_threshold)
    scores, order = ranked(decayed.masked_fill(~is_kept, -math.inf).flatten(1), keep_top_k)
    keep = scores > -math.inf
    image, column = keep.nonzero().unbind(1)
    order = order[image, column]
    places = places.flatten(1)[image, order]
    return _detections(boxes, order // max(length, 1), scores[image, column], places, keep)


@matrix_nms.register_fake
def _(boxes: Tensor, scores: Tensor, *_: object) -> Detections:
    return _fake_detections(boxes, scores.shape[0])


def _decays(boxes: Tensor, normalized: bool, sigma: float | None) -> Tensor:
    """The factor by which better boxes of its class lower each score. A NaN lowers nothing."""
    worst, decays = torch.zeros_like(boxes[..., 0]), torch.ones_like(boxes[..., 0])
    step = max(MAX_PAIRS // max(worst.numel(), 1), 1)
    for start in range(0, boxes.shape[-2], step):
        own, end = slice(start, start + step), start + step
        overlaps = iou(boxes[..., own, :], boxes[..., :end, :], normalized)
        is_better = overlaps.new_ones(overlaps.shape[-2:], dtype=torch.bool).tril(start - 1)
        worst[..., own] = overlaps.where(is_better & (overlaps > 0), 0).amax(-1)
        rival = worst[..., None, :end]
        if sigma is None:
            factors = (1 - overlaps) / (1 - rival)
        else:
            factors = ((rival * rival - overlaps * overlaps) * sigma).exp()
        decays[..., own] = factors.where(is_better & (factors < 1), 1).amin(-1)
    return decays


def _shared_places(scores: Tensor) -> Tensor:
    """For each score, the index of its box among those of all images."""
    images, _, count = scores.shape
    return torch.arange(images * count, device=scores.device).view(images, 1, count)


def _by_image(scores: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Scores and their boxes' indices as `[images, classes, most]`, padded with NaN scores."""
    counts, classes = counts.long()[:, None, None], scores.shape[1]
    position = torch.arange(int(counts.max()) if counts.numel() else 0, device=scores.device)
    rows = (counts.cumsum(0) - counts + position).where(position < counts, 0)
    places = rows * classes + torch.arange(classes, device=scores.device)[:, None]
    return scores.flatten()[places].where(position < counts, math.nan), places


def _candidates(
    scores: Tensor, places: Tensor, threshold: float, limit: int, background: int
) -> tuple[Tensor, Tensor]:
    """The best of each class, in order. Those that do not count get a score of -inf."""
    labels = torch.arange(scores.shape[1], device=scores.device)[:, None]
    best, order = ranked(
        scores.where((scores > threshold) & (labels != background), -math.inf), limit
    )
    return best, places.expand_as(scores).gather(2, order)


def _most_valid(scores: Tensor) -> int:
    return int((scores > -math.inf).sum(-1).max()) if scores.numel() else 0


def _detections(
    boxes: Tensor, labels: Tensor, scores: Tensor, places: Tensor, keep: Tensor
) -> Detections:
    rows = torch.cat([labels.to(boxes.dtype)[:, None], scores[:, None], boxes[places]], 1)
    return rows, places.int()[:, None], keep.sum(1, dtype=torch.int32)


def _fake_detections(boxes: Tensor, images: int) -> Detections:
    count = torch.library.get_ctx().new_dynamic_size()
    integers = partial(boxes.new_empty, dtype=torch.int32)
    return boxes.new_empty(count, 6), integers(count, 1), integers(images)
