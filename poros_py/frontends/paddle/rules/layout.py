"""Layouts and padding, as the image ops share them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from poros_py.frontends.paddle.values import is_number

Padding = list[tuple[int, int]]
"""What comes before and after each spatial axis."""


def _is_channels_last(data_format: str) -> bool:
    # Only the end tells: 5-D data may be labelled NCHW or NHWC.
    return data_format.endswith("C")


def channels_first(x: Tensor, data_format: str) -> Tensor:
    return x.movedim(-1, 1) if _is_channels_last(data_format) else x


def in_layout(x: Tensor, data_format: str) -> Tensor:
    """Undoes `channels_first`."""
    return x.movedim(1, -1) if _is_channels_last(data_format) else x


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """`values` shaped to broadcast over the channels of a channels-first `x`."""
    return values.reshape(-1, *[1] * (x.dim() - 2))


def along(values: Tensor, axis: int, x: Tensor) -> Tensor:
    """A vector shaped to broadcast along one axis of `x`."""
    return values[(slice(None), *[None] * (x.dim() - axis - 1))]


def resolve_padding(
    x: Tensor, kernel: Sequence[int], strides: list[int], paddings: list[int], algorithm: str
) -> Padding:
    if algorithm == "VALID":
        return [(0, 0)] * len(kernel)
    if algorithm == "SAME":
        totals: list[Any] = [
            k - 1 if stride == 1 else torch.sym_max(k - 1 - (size - 1) % stride, 0)
            for size, k, stride in zip(x.shape[2:], kernel, strides, strict=True)
        ]
        return [(total // 2, (total + 1) // 2) for total in totals]
    if len(paddings) == len(kernel):
        return [(amount, amount) for amount in paddings]
    return list(zip(paddings[::2], paddings[1::2], strict=True))


def reaching(
    x: Tensor, padding: Padding, spans: Sequence[int], strides: list[int], ceil_mode: bool = False
) -> Padding:
    """`padding`, extended for a last window that overhangs it.

    Besides `ceil_mode`, a window longer than the whole axis does: Paddle's count of windows
    rounds toward zero, so it is still 1.
    """
    return [
        (before, after + stride - 1 if ceil_mode or size + before + after < span else after)
        for size, (before, after), span, stride in zip(
            x.shape[2:], padding, spans, strides, strict=True
        )
    ]


def symmetric(padding: Padding) -> list[int] | None:
    """The padding as PyTorch's ops take it, if they can."""
    if all(is_number(before) and is_number(after) and before == after for before, after in padding):
        return [before for before, _ in padding]
    return None


def pad(x: Tensor, padding: Padding, value: float | None = None, mode: str = "constant") -> Tensor:
    """Pads the last axes of `x`, given in their own order."""
    return F.pad(x, [amount for pair in reversed(padding) for amount in pair], mode, value)
