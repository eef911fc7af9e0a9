"""Convolution and transposed convolution, in one to three dimensions."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from poros_py.network import Network, Tensor, Unsupported, converter, trt
from poros_py.network.float32 import exact_convolution
from poros_py.network.size import SizeLike

aten = torch.ops.aten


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
    stride, dilation = _each_axis(stride, rank), _each_axis(dilation, rank)
    if isinstance(padding, str):
        totals = [0] * rank if padding == "valid" else _reach(weight, dilation)
        before, after = [n // 2 for n in totals], [n - n // 2 for n in totals]
    else:
        before = after = _each_axis(padding, rank)
    windows = list(map(Window, stride, dilation, before, after))
    return _biased(_convolved(x, weight, groups, windows, net.result.shape[-rank:]), bias, rank)


@converter(aten.conv_transpose1d.default, aten.conv_transpose2d.input, aten.conv_transpose3d.input)
def conv_transpose(
    net: Network,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    output_padding: list[int],
    groups: int,
    dilation: list[int],
) -> Tensor:
    """A transposed convolution, as a plain one with a channel for each phase of the stride.

    TensorRT's own deconvolution fails to build, or is wrong, for many settings
    (DECONVOLUTION_FAILS).
    """
    rank = weight.ndim - 2
    stride, padding, extra, dilation = (
        _each_axis(each, rank) for each in (stride, padding, output_padding, dilation)
    )
    if min(padding) < 0:
        raise Unsupported("its padding is negative")
    reaches = _reach(weight, dilation)
    kept = [gap if step == 1 else 1 for gap, step in zip(dilation, stride, strict=True)]
    spread = _dilated(weight, [gap // each for gap, each in zip(dilation, kept, strict=True)])
    kernel = _by_phase(spread, stride, groups)
    after = [max((reaches[i] + extra[i] - padding[i]) // stride[i], 0) for i in range(rank)]
    windows = list(map(Window, [1] * rank, kept, _reach(kernel, kept), after))
    sizes = [size + more for size, more in zip(x.shape[-rank:], after, strict=True)]
    result = _interleaved(_convolved(x, kernel, groups, windows, sizes), stride)
    starts = [0] * (x.ndim - rank) + padding
    return _biased(net.slice(result, starts, net.result.shape, [1] * x.ndim), bias, rank)


@converter(aten.convolution.default, aten._convolution.default)
def convolution(
    net: Network,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *_: Any,
) -> Tensor:
    if transposed:
        return conv_transpose(
            net, x, weight, bias, stride, padding, output_padding, groups, dilation
        )
    return conv(net, x, weight, bias, stride, padding, dilation, groups)


def _convolved(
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
    channels, _, *taps = map(int, weight.shape)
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

    if len(windows) == 3 and x.dtype == torch.float16 and x.net.accumulates_fp32:
        # TF32 holds each operand exactly, and avoids FP16_CONV3D_LOSES_A_DIGIT in twice the time.
        return product(x.widened(), weight.widened()).reshape(shape)
    return exact_convolution(product, x, weight, groups).reshape(shape)


def _biased(x: Tensor, bias: Tensor | None, rank: int) -> Tensor:
    return x if bias is None else x + bias.reshape([bias.numel()] + [1] * rank)


def _by_phase(weight: Tensor, stride: list[int], groups: int) -> Tensor:
    """A transposed kernel as a plain one: each output channel becomes one for each phase."""
    (inputs, outputs, *taps), rank = map(int, weight.shape), len(stride)
    counts = [math.ceil(n / step) for n, step in zip(taps, stride, strict=True)]
    weight = _zero_padded(weight, [-n % step for n, step in zip(taps, stride, strict=True)])
    weight = weight.reshape([inputs, outputs, *_alternating(counts, stride)])
    weight = weight.permute([0, 1, *range(3, 2 * rank + 2, 2), *range(2, 2 * rank + 2, 2)])
    weight = weight.reshape([groups, inputs // groups, -1, math.prod(counts)]).transpose(1, 2)
    flipped = weight.slice(-1, weight.shape[-1] - 1, weight.shape[-1], -1)
    return flipped.reshape([-1, inputs // groups, *counts])


def _interleaved(phases: Tensor, stride: list[int]) -> Tensor:
    rank = len(stride)
    if max(stride) == 1:
        return phases
    outer, sizes = phases.shape[: -rank - 1], phases.shape[-rank:]
    channels = phases.shape[-rank - 1] // math.prod(stride)
    split = phases.reshape([*outer, channels, *stride, *sizes])
    order = [*range(len(outer) + 1), *_alternating(range(-rank, 0), range(-2 * rank, -rank))]
    grown = [size * step for size, step in zip(sizes, stride, strict=True)]
    return split.permute(order).reshape([*outer, channels, *grown])


def _alternating(first: Iterable[int], second: Iterable[int]) -> list[int]:
    return [each for pair in zip(first, second, strict=True) for each in pair]


def _each_axis(values: list[int], rank: int) -> list[int]:
    return values * rank if len(values) == 1 else values


def _reach(weight: Tensor, dilation: list[int]) -> list[int]:
    return [step * (int(size) - 1) for size, step in zip(weight.shape[2:], dilation, strict=True)]


def _dilated(weight: Tensor, dilation: list[int]) -> Tensor:
    """The kernel with zeros between its taps."""
    reaches = _reach(weight, dilation)
    for axis, (step, reach) in enumerate(zip(dilation, reaches, strict=True), start=2):
        if step > 1:
            spread = _zero_padded(weight.movedim(axis, -1).unsqueeze(-1), [step - 1])
            weight = spread.flatten(-2).slice(-1, 0, reach + 1).movedim(-1, axis)
    return weight


def _zero_padded(weight: Tensor, after: list[int]) -> Tensor:
    if weight.value is None:
        return weight.net.pad(weight, [0] * len(after), after, fill=0)
    amounts = [amount for count in reversed(after) for amount in (0, count)]
    return weight.net.constant(torch.nn.functional.pad(weight.value, amounts))
