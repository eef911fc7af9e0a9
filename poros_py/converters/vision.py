"""torchvision's RoI align and deformable convolution."""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from poros_py import sampling
from poros_py.converters.float32_matmul import float32_matmul
from poros_py.network import Unsupported
from poros_py.network.registry import library_decomposition

MAX_DENSE_WEIGHTS = 2**24
"""Adaptive RoI align weighs every pixel for every bin, which pays only while they are few."""
_SAMPLES_NEAR_A_PIXEL = 6
"""Adaptive samples are over half a pixel apart, so four reach it, with one to spare each side."""


@library_decomposition("torchvision.deform_conv2d.default")
def deform_conv2d(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: int
) -> Tensor:
    windows, (groups, offset_groups, is_masked) = settings[:6], settings[6:]
    strides, paddings, dilations = windows[:2], windows[2:4], windows[4:]
    modulation = mask if is_masked else None
    convolved = sampling.deformable_convolution(
        x, offset, weight, modulation, strides, paddings, dilations, groups, offset_groups
    )
    return convolved + bias[:, None, None]


@library_decomposition("torchvision.roi_align.default")
def roi_align(
    x: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool
) -> Tensor:
    image = rois[:, 0].long()
    starts, extents = sampling.box_spans(rois[:, 1:], scale, aligned)
    if ratio > 0:
        return sampling.roi_align(x, image, starts, extents, (height, width), ratio)
    batch, _, rows, columns = x.shape
    count = rois.shape[0] * height * width * batch * rows * columns
    if not statically_known_true(count <= MAX_DENSE_WEIGHTS):
        raise Unsupported(
            "its number of samples depends on each box, and its bins times its pixels can exceed "
            f"{MAX_DENSE_WEIGHTS}; give a sampling_ratio"
        )
    down = _pixel_weights(starts[:, 1], extents[:, 1], height, rows)
    across = _pixel_weights(starts[:, 0], extents[:, 0], width, columns)
    is_own = image[:, None] == torch.arange(batch)
    down = (is_own[:, None, :, None] * down[:, :, None]).flatten(2)
    weights = (down[:, :, None, :, None] * across[:, None, :, None]).flatten(3)
    return _weighted_sums(weights, x.movedim(1, -1).flatten(0, 2)).movedim(-1, 1).to(x.dtype)


def _pixel_weights(start: Tensor, extent: Tensor, bins: int, size: int) -> Tensor:
    """On one axis, each pixel's share of each bin of each box, with adaptive sampling."""
    start, extent = start[:, None, None, None], extent[:, None, None, None]
    nearest = (extent / bins).round()
    samples = nearest + (extent > nearest * bins)  # The ceiling, however the engine divides.
    step = extent / (bins * samples.clamp(min=1))
    first = start + torch.arange(bins)[:, None, None] * (extent / bins) + step / 2
    pixel = torch.arange(size)[:, None]
    earliest = torch.where(samples > 1, (pixel - 1 - first) / step, 0).floor().clamp(min=0)
    sample = earliest + torch.arange(_SAMPLES_NEAR_A_PIXEL)
    positions = first + sample * step
    counts = (sample < samples) & (positions >= -1) & (positions <= size)
    shares = (1 - (positions.clamp(0, size - 1) - pixel).abs()).clamp(min=0)
    return torch.where(counts, shares / samples, 0).sum(-1)


def _weighted_sums(weights: Tensor, table: Tensor) -> Tensor:
    """`weights @ table`, in which NaN and infinity reach only the sums that weigh them."""
    table = table.float()
    parts = [table.nan_to_num(0, 0, 0), ~(table < torch.inf), ~(table > -torch.inf)]
    products = float32_matmul(weights, torch.cat([each.float() for each in parts], 1))
    sums, above, below = products.chunk(3, -1)
    return torch.where(above > 0, torch.inf, 0) + torch.where(below > 0, -torch.inf, sums)
