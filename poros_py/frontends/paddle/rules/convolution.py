"""Convolutions, plain, transposed and deformable."""

from torch import Tensor
from torch.nn import functional as F

from poros_py.frontends.paddle.registry import paddle_rule
from poros_py.frontends.paddle.rules.layout import (
    channels_first,
    in_layout,
    pad,
    reaching,
    resolve_padding,
    symmetric,
)
from poros_py.sampling import deformable_convolution


@paddle_rule("conv2d", "conv3d", "depthwise_conv2d")
def conv(
    x: Tensor,
    weight: Tensor,
    *,
    strides: list[int],
    paddings: list[int],
    padding_algorithm: str,
    dilations: list[int],
    groups: int,
    data_format: str,
) -> Tensor:
    x = channels_first(x, data_format)
    padding = resolve_padding(x, weight.shape[2:], strides, paddings, padding_algorithm)
    if padding_algorithm == "SAME":
        dilations = [1] * len(strides)
    else:
        spans = [(k - 1) * step + 1 for k, step in zip(weight.shape[2:], dilations, strict=True)]
        padding = reaching(x, padding, spans, strides)
    if (even := symmetric(padding)) is None:
        x, even = pad(x, padding), [0] * len(strides)
    convolve = F.conv2d if x.dim() == 4 else F.conv3d
    return in_layout(convolve(x, weight, None, strides, even, dilations, groups), data_format)


@paddle_rule("conv2d_transpose", "depthwise_conv2d_transpose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    output_size: list[int] | None,
    *,
    strides: list[int],
    paddings: list[int],
    output_padding: list[int],
    padding_algorithm: str,
    dilations: list[int],
    groups: int,
    data_format: str,
) -> Tensor:
    x = channels_first(x, data_format)
    kernel, zeros = weight.shape[2:], [0] * len(strides)
    padding = resolve_padding(x, kernel, strides, paddings, padding_algorithm)
    if padding_algorithm == "SAME":
        dilations = [1] * len(strides)
    convolve = F.conv_transpose2d if x.dim() == 4 else F.conv_transpose3d
    # Any output size that Paddle accepts is a crop of the largest one.
    extra = [stride - 1 for stride in strides] if output_size else output_padding or zeros
    if any(amount >= stride for amount, stride in zip(extra, strides, strict=True)):
        raise ValueError("its output_padding is not below its stride, which Paddle refuses too")
    even = symmetric(padding)
    y = convolve(x, weight, None, strides, even or zeros, extra, groups, dilations)
    if even is None or output_size:
        for axis, (before, after) in enumerate(padding if even is None else [(0, 0)] * len(even)):
            size = output_size[axis] if output_size else y.shape[axis + 2] - before - after
            y = y.narrow(axis + 2, before, size)
    return in_layout(y, data_format)


@paddle_rule("conv3d_transpose")
def conv3d_transpose(
    x: Tensor,
    weight: Tensor,
    *,
    output_size: list[int],
    strides: list[int],
    paddings: list[int],
    output_padding: list[int],
    padding_algorithm: str,
    dilations: list[int],
    groups: int,
    data_format: str,
) -> Tensor:
    return conv_transpose(
        x,
        weight,
        output_size,
        strides=strides,
        paddings=paddings,
        output_padding=output_padding,
        padding_algorithm=padding_algorithm,
        dilations=dilations,
        groups=groups,
        data_format=data_format,
    )


@paddle_rule("deformable_conv")
def deformable_conv(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    *,
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    deformable_groups: int,
    groups: int,
) -> Tensor:
    settings = (strides, paddings, dilations, groups, deformable_groups)
    return deformable_convolution(x, offset, weight, mask, *settings)
