"""Convolution in one to three dimensions."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from poros_py.network import Network, Tensor, Unsupported, converter, trt
from poros_py.network.float32 import exact_convolution
from poros_py.network.size import SizeLike

aten = torch.ops.aten

_WIDE_CONV3D = 16
"""The channels from which an fp16 3-D convolution costs too much to run in TF32 unasked."""


class Window(NamedTuple):
    """How the kernel moves along one axis."""

    stride: int
    dilation: int
    before: int
    after: int


@converter(aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)
@converter(aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding)
def conv(
    net: Network,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int] | str,
    dilation: list[int],
    groups: int,
) -> Tensor:
    rank = weight.ndim - 2
    stride, dilation = each_axis(stride, rank), each_axis(dilation, rank)
    if isinstance(padding, str):
        totals = [0] * rank if padding == "valid" else reach(weight, dilation)
        before, after = [n // 2 for n in totals], [n - n // 2 for n in totals]
    else:
        before = after = each_axis(padding, rank)
    windows = list(map(Window, stride, dilation, before, after))
    return biased(convolved(x, weight, groups, windows, net.result.shape[-rank:]), bias, rank)


def convolved(
    x: Tensor, weight: Tensor, groups: int, windows: list[Window], sizes: Sequence[SizeLike]
) -> Tensor:
    if not x.dtype.is_floating_point:
        raise Unsupported("TensorRT convolves floats only")
    if not 1 <= len(windows) <= 3 or min(map(min, windows)) < 0:
        raise Unsupported("TensorRT convolves in 1 to 3 dimensions, with no negative padding")
    shape = [*x.shape[: -len(sizes) - 1], weight.shape[0], *sizes]
    x = x.with_rank(weight.ndim)
    if len(windows) == 1:  # TensorRT has no 1-D convolution.
        x, weight = x.unsqueeze(2), weight.unsqueeze(2)
        windows, sizes = [Window(1, 1, 0, 0), *windows], [1, *sizes]
    channels, per_group, *taps = map(int, weight.shape)
    stride, dilation, before, after = zip(*windows, strict=True)

    def product(data: Tensor, kernel: Tensor) -> Tensor:
        return x.net.add(
            "convolution_nd",
            data,
            channels,
            taps,
            trt.Weights(),
            trt.Weights(),
            shape=[x.shape[0], channels, *sizes],
            inputs={1: kernel},
            num_groups=groups,
            stride_nd=stride,
            dilation_nd=dilation,
            pre_padding=before,
            post_padding=after,
        )

    is_narrow = max(channels, per_group * groups) < _WIDE_CONV3D
    if len(windows) == 3 and x.dtype == torch.float16 and (is_narrow or x.net.accumulates_fp32):
        # TF32 holds each operand exactly, and avoids FP16_CONV3D_LOSES_A_DIGIT in twice the time.
        return product(x.widened(), weight.widened()).reshape(shape)
    return exact_convolution(product, x, weight, groups).reshape(shape)


def biased(x: Tensor, bias: Tensor | None, rank: int) -> Tensor:
    return x if bias is None else x + bias.reshape([bias.numel()] + [1] * rank)


def each_axis(values: list[int], rank: int) -> list[int]:
    return values * rank if len(values) == 1 else values


def reach(weight: Tensor, dilation: list[int]) -> list[int]:
    return [step * (int(size) - 1) for size, step in zip(weight.shape[2:], dilation, strict=True)]
