"""Choosing among boxes. The sizes of the results depend on data, so these run between engines."""

import torch
from torch import Tensor

from poros_py.frontends.paddle import custom_ops
from poros_py.frontends.paddle.custom_ops.nms import Detections
from poros_py.frontends.paddle.custom_ops.roi_align import image_of_each
from poros_py.frontends.paddle.custom_ops.suppression import area
from poros_py.frontends.paddle.registry import paddle_rule


def required_counts(counts: Tensor | None) -> Tensor:
    if counts is None:
        raise ValueError("it takes each image's boxes from LoD; save it with rois_num")
    return counts


def _upright(boxes: Tensor) -> Tensor:
    if boxes.shape[-1] != 4:
        raise ValueError("its boxes are polygons; export the model without NMS")
    return boxes


@paddle_rule("nms")
def nms(boxes: Tensor, *, threshold: float) -> Tensor:
    kept: Tensor = custom_ops.nms.nms(boxes, threshold)
    return kept


@paddle_rule("multiclass_nms3")
def multiclass_nms3(
    boxes: Tensor,
    scores: Tensor,
    counts: Tensor | None,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float,
    normalized: bool,
    nms_eta: float,
    background_label: int,
) -> Detections:
    found: Detections = custom_ops.nms.multiclass_nms(
        _upright(boxes),
        scores,
        None if scores.dim() == 3 else required_counts(counts),
        score_threshold,
        nms_top_k,
        keep_top_k,
        nms_threshold,
        normalized,
        nms_eta,
        background_label,
    )
    return found


@paddle_rule("matrix_nms")
def matrix_nms(
    boxes: Tensor,
    scores: Tensor,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    post_threshold: float,
    use_gaussian: bool,
    gaussian_sigma: float,
    background_label: int,
    normalized: bool,
) -> Detections:
    found: Detections = custom_ops.nms.matrix_nms(
        _upright(boxes),
        scores,
        score_threshold,
        nms_top_k,
        keep_top_k,
        post_threshold,
        use_gaussian,
        gaussian_sigma,
        background_label,
        normalized,
    )
    return found


@paddle_rule("generate_proposals")
def generate_proposals(
    *operands: Tensor,
    pre_nms_top_n: int,
    post_nms_top_n: int,
    nms_thresh: float,
    min_size: float,
    eta: float,
    pixel_offset: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    found: tuple[Tensor, Tensor, Tensor] = custom_ops.proposals.generate_proposals(
        *operands, pre_nms_top_n, post_nms_top_n, nms_thresh, min_size, eta, pixel_offset
    )
    return found


@paddle_rule("distribute_fpn_proposals")
def distribute_fpn_proposals(
    boxes: Tensor,
    counts: Tensor | None,
    *,
    min_level: int,
    max_level: int,
    refer_level: int,
    refer_scale: int,
    pixel_offset: bool,
) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """The boxes of each level, each level's count for each image, and where each box went."""
    size = area(boxes, not pixel_offset).sqrt()
    level = (torch.log2(size / refer_scale + 1e-6) + refer_level).floor()
    level = level.nan_to_num(min_level).clamp(min_level, max_level)
    is_at = [level == each for each in range(min_level, max_level + 1)]
    chosen = [mask.nonzero()[:, 0] for mask in is_at]
    places = level.argsort(stable=True).argsort().int()[:, None]
    if counts is None:
        return [boxes.index_select(0, index) for index in chosen], [], places
    images = torch.arange(counts.shape[0], device=boxes.device)[:, None]
    is_in = images == image_of_each(boxes, counts)
    per_level = [(is_in & mask).sum(1).int() for mask in is_at]
    return [boxes.index_select(0, index) for index in chosen], per_level, places
