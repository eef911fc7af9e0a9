"""Interpolation and grid sampling."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from poros_py.frontends.paddle.registry import paddle_rule
from poros_py.frontends.paddle.rules.layout import along, channels_first, in_layout
from poros_py.frontends.paddle.values import is_number

_CUBIC_OVERSHOOT = 3 / 32
"""What the cubic kernel takes off for its far tap, half a pixel outside the image."""


@paddle_rule(
    "nearest_interp", "linear_interp", "bilinear_interp", "trilinear_interp", "bicubic_interp"
)
def interpolate(
    x: Tensor,
    out_size: list[int] | None,
    size_tensor: list[int] | None,
    scale_tensor: list[float] | None,
    *,
    data_format: str,
    out_d: int,
    out_h: int,
    out_w: int,
    scale: list[float],
    interp_method: str,
    align_corners: bool,
    align_mode: int,
) -> Tensor:
    x = channels_first(x, data_format)
    rank = x.dim() - 2
    scales = [] if size_tensor else scale_tensor or scale
    scales = scales * rank if len(scales) == 1 else scales[:rank]
    if any(factor <= 0 for factor in scales):
        scales = []
    sizes = size_tensor or out_size or [out_d, out_h, out_w][-rank:]
    if scales and not out_size:
        sizes = [_scaled(size, factor) for size, factor in zip(x.shape[2:], scales, strict=True)]
    is_nearest = interp_method == "nearest"
    if is_nearest:
        is_native = not align_corners
    else:
        is_native = align_corners or align_mode == 0 or interp_method == "bicubic"
    if scales and all(1 <= factor < 2 for factor in scales) and sizes == list(x.shape[2:]):
        y = x
    elif is_native and (interp_method == "bicubic" or _scales_agree(x, sizes, scales)):
        y = _native(x, sizes, scales, interp_method, None if is_nearest else align_corners)
    else:
        y = x
        for axis, size in enumerate(sizes, 2):
            factor = scales[axis - 2] if scales else None
            source = _positions(x, axis, size, factor, align_corners)
            if is_nearest:
                index = (source + 0.5 if align_corners else source).to(torch.int64)
                y = y.index_select(axis, index.clamp(max=x.shape[axis] - 1))
            else:
                half_pixel = align_mode == 0 and not align_corners and (rank != 2 or size != 1)
                shift = ((1 / factor if factor else 1) - 1) / 2 if half_pixel else 0
                y = _blend(y, axis, (source + shift).clamp(min=0))
    return in_layout(y, data_format)


def _scaled(size: int, factor: float) -> int:
    if float(factor).is_integer():
        return size * int(factor)
    scaled: int = torch.sym_int(size * factor)
    return scaled


def _scales_agree(x: Tensor, sizes: list[int], scales: list[float]) -> bool:
    """Whether PyTorch resizes by the same scales as Paddle.

    PyTorch ignores a fractional scale that happens to keep a size, or to double it.
    """
    return all(
        not 1 < factor < 3 or factor == 2 or (is_number(size) and size not in (old, 2 * old))
        for old, size, factor in zip(x.shape[2:], sizes, scales, strict=False)
    )


def _native(
    x: Tensor, sizes: list[int], scales: Sequence[float], mode: str, align_corners: bool | None
) -> Tensor:
    scales = list(scales)
    for axis, size in enumerate(sizes):
        if align_corners is False and len(sizes) == 2 and size == 1:
            x = _leading_edge(x, axis + 2, mode)
            scales[axis : axis + 1] = [1.0] if scales else []
    name = f"upsample_{mode}{len(sizes)}d"
    corners = [] if align_corners is None else [align_corners]
    resized: Tensor = getattr(torch.ops.aten, name).default(x, sizes, *corners, *scales)
    return resized


def _leading_edge(x: Tensor, axis: int, mode: str) -> Tensor:
    """Where Paddle samples an image axis that shrinks to one element. PyTorch takes its middle."""
    first = x.narrow(axis, 0, 1)
    if mode == "bilinear":
        return first
    second = x.narrow(axis, torch.sym_min(1, x.shape[axis] - 1), 1)
    return first + (first - second) * _CUBIC_OVERSHOOT


def _positions(x: Tensor, axis: int, size: int, factor: float | None, corners: bool) -> Tensor:
    """Where each output element lies in the input, rounded as Paddle's float32 rounds it."""

    def number(value: Any) -> Tensor:
        return torch.full((), value, dtype=torch.float32, device=x.device)

    if corners:
        ratio = number(x.shape[axis] - 1) / number(torch.sym_max(size - 1, 1))
    else:
        ratio = number(1 / factor) if factor else number(x.shape[axis]) / number(size)
    return torch.arange(size, dtype=torch.float32, device=x.device) * ratio


def _blend(x: Tensor, axis: int, source: Tensor) -> Tensor:
    last = x.shape[axis] - 1
    low = source.to(torch.int64).clamp(max=last)
    first, second = x.index_select(axis, low), x.index_select(axis, (low + 1).clamp(max=last))
    weight = along(source - low, axis, x).to(x.dtype)
    return first * (1 - weight) + second * weight


@paddle_rule("grid_sample")
def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: bool
) -> Tensor:
    return F.grid_sample(x, grid, mode, padding_mode, align_corners)
