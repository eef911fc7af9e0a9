"""Ops that cut images into patches, put patches back, or lay a grid over an image."""

import torch
from torch import Tensor

from poros_py.frontends.paddle.registry import paddle_rule
from poros_py.frontends.paddle.rules.layout import pad
from poros_py.frontends.paddle.values import is_number


@paddle_rule("unfold")
def unfold(
    x: Tensor,
    *,
    kernel_sizes: list[int],
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
) -> Tensor:
    top, left, bottom, right = paddings
    x = pad(x, [(top, bottom), (left, right)]) if any(paddings) else x
    for axis in (1, 0):
        span = (kernel_sizes[axis] - 1) * dilations[axis] + 1
        count = (x.shape[axis + 2] - span) // strides[axis] + 1
        taps = torch.arange(kernel_sizes[axis], device=x.device)[:, None] * dilations[axis]
        places = taps + torch.arange(count, device=x.device) * strides[axis]
        x = torch.ops.aten.index.Tensor(x, [None] * (axis + 2) + [places])
    return x.transpose(3, 4).flatten(4).flatten(1, 3)


@paddle_rule("fold")
def fold(
    x: Tensor,
    *,
    output_sizes: list[int],
    kernel_sizes: list[int],
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
) -> Tensor:
    (height, width), (top, left, bottom, right) = output_sizes, paddings
    padded = [top + height + bottom, left + width + right]
    y: Tensor = torch.ops.aten.col2im(x, padded, kernel_sizes, dilations, [0, 0], strides)
    return y[:, :, top : top + height, left : left + width]


def _unpooled(x: Tensor, indices: Tensor, sizes: list[int]) -> Tensor:
    canvas = x.new_zeros(*x.shape[:2], *sizes).flatten(2)
    return torch.unflatten(canvas.scatter(2, indices.flatten(2).long(), x.flatten(2)), 2, sizes)


@paddle_rule("unpool")
def unpool(x: Tensor, indices: Tensor, output_size: list[int]) -> Tensor:
    return _unpooled(x, indices, output_size[-2:])


@paddle_rule("unpool3d")
def unpool3d(x: Tensor, indices: Tensor, *, output_size: list[int]) -> Tensor:
    return _unpooled(x, indices, output_size[-3:])


@paddle_rule("affine_grid")
def affine_grid(theta: Tensor, shape: list[int], *, align_corners: bool) -> Tensor:
    """Along an axis of size 1 with `align_corners`, Paddle divides 0 by 0."""
    sizes = shape[2:]
    theta = theta[(slice(None), *[None] * len(sizes))]
    grid = theta[..., -1]
    for axis, size in enumerate(reversed(sizes)):
        steps = torch.arange(size, dtype=theta.dtype, device=theta.device)
        places = 2 * steps / (size - 1) - 1 if align_corners else (2 * steps + 1) / size - 1
        grid = grid + theta[..., axis] * places[(slice(None), *[None] * (axis + 1))]
    return grid


@paddle_rule("crop")
def crop(x: Tensor, shape: list[int], offsets: list[int]) -> Tensor:
    for axis, (size, start) in enumerate(zip(shape, offsets or [0] * len(shape), strict=True)):
        x = x.narrow(axis, start, x.shape[axis] - start if is_number(size) and size == -1 else size)
    return x
