"""Pooling, with Paddle's windows at the edges."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from poros_py.frontends.paddle.registry import paddle_rule
from poros_py.frontends.paddle.rules.layout import (
    Padding,
    along,
    channels_first,
    in_layout,
    pad,
    reaching,
    resolve_padding,
    symmetric,
)


@paddle_rule("pool2d", "pool3d")
def pool(
    x: Tensor,
    kernel_operand: list[int] | None = None,
    *,
    kernel_size: list[int] | None = None,
    strides: list[int],
    paddings: list[int],
    ceil_mode: bool,
    exclusive: bool,
    data_format: str,
    pooling_type: str,
    global_pooling: bool,
    adaptive: bool,
    padding_algorithm: str,
) -> Tensor:
    x = channels_first(x, data_format)
    kernel = kernel_operand or kernel_size or []
    is_max = {"max": True, "avg": False}[pooling_type]
    if global_pooling or adaptive:
        y = _adaptive(x, [1] * (x.dim() - 2) if global_pooling else kernel, is_max)
    else:
        padding = resolve_padding(x, kernel, strides, paddings, padding_algorithm)
        y = _windowed(x, kernel, strides, padding, ceil_mode, exclusive, is_max)
    return in_layout(y, data_format)


@paddle_rule("max_pool2d_with_index", "max_pool3d_with_index")
def max_pool_with_index(
    x: Tensor,
    *,
    kernel_size: list[int],
    strides: list[int],
    paddings: list[int],
    global_pooling: bool,
    adaptive: bool,
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    """Max pooling with the positions of the maxima.

    Paddle saves adaptive max pooling as this op.
    """
    rank = x.dim() - 2
    if global_pooling or adaptive:
        sizes = [1] * rank if global_pooling else kernel_size
        y, indices = getattr(F, f"adaptive_max_pool{rank}d")(x, sizes, return_indices=True)
    else:
        if ceil_mode and not _windows_agree(kernel_size, strides, paddings, ceil_mode):
            raise ValueError("a window may be empty and have no index; turn ceil_mode off")
        maximum = getattr(F, f"max_pool{rank}d")
        y, indices = maximum(x, kernel_size, strides, paddings, 1, ceil_mode, return_indices=True)
    return y, indices.to(torch.int32)


def _adaptive(x: Tensor, sizes: list[int], is_max: bool) -> Tensor:
    pooled: Tensor = getattr(F, f"adaptive_{'max' if is_max else 'avg'}_pool{len(sizes)}d")(
        x, sizes
    )
    return pooled


def _windows_agree(kernel: list[int], strides: list[int], pads: list[int], ceil_mode: bool) -> bool:
    """Whether PyTorch's pooling has the same windows as Paddle's.

    PyTorch limits the padding, and drops a last window that holds none of the input.
    """
    return all(
        amount <= k // 2 and (not ceil_mode or amount + stride <= k)
        for k, stride, amount in zip(kernel, strides, pads, strict=True)
    )


def _windowed(
    x: Tensor,
    kernel: list[int],
    strides: list[int],
    padding: Padding,
    ceil_mode: bool,
    exclusive: bool,
    is_max: bool,
) -> Tensor:
    maximum = F.max_pool2d if x.dim() == 4 else F.max_pool3d
    average = F.avg_pool2d if x.dim() == 4 else F.avg_pool3d
    even = symmetric(padding if ceil_mode else reaching(x, padding, kernel, strides))
    y: Tensor
    if even is not None and _windows_agree(kernel, strides, even, ceil_mode):
        if is_max:
            y = maximum(x, kernel, strides, even, ceil_mode=ceil_mode)
        else:
            y = average(x, kernel, strides, even, ceil_mode, count_include_pad=not exclusive)
        return y
    reach = reaching(x, padding, kernel, strides, ceil_mode)
    if is_max:
        lowest = max(torch.finfo(x.dtype).min, torch.finfo(torch.float32).min)
        y = maximum(pad(x, reach, lowest), kernel, strides)
        return y
    y = average(pad(x, reach), kernel, strides)
    counts = []
    for axis, (k, stride, (before, _)) in enumerate(zip(kernel, strides, padding, strict=True), 2):
        start = torch.arange(y.shape[axis], device=x.device) * stride - before
        # Trailing padding counts only up to the amount of the leading one.
        end = (start + k).clamp(max=x.shape[axis] + (0 if exclusive else before))
        counts.append(along(end - (start.clamp(min=0) if exclusive else start), axis, y))
    return y * math.prod(kernel) / math.prod(counts)


@paddle_rule("lp_pool2d")
def lp_pool(
    x: Tensor,
    *,
    kernel_size: list[int],
    strides: list[int],
    paddings: list[int],
    ceil_mode: bool,
    data_format: str,
    padding_algorithm: str,
    norm_type: float,
) -> Tensor:
    x = channels_first(x, data_format)
    padding = resolve_padding(x, kernel_size, strides, paddings, padding_algorithm)
    padded = pad(x**norm_type, reaching(x, padding, kernel_size, strides, ceil_mode))
    sums = F.avg_pool2d(padded, kernel_size, strides) * math.prod(kernel_size)
    return in_layout(sums ** (1 / norm_type), data_format)
