"""Convolution and transposed convolution, in one to three dimensions."""

from collections.abc import Sequence
from typing import Any

import torch

from poros_py.network import Network, Tensor, Unsupported, converter, trt

aten = torch.ops.aten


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
    settings = {"stride_nd": stride, "dilation_nd": dilation, "pre_padding": before}
    shape = [*x.shape[: -rank - 1], weight.shape[0], *net.result.shape[-rank:]]
    return _convolve(net, "convolution_nd", x, weight, bias, groups, shape, after, settings)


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
    rank = weight.ndim - 2
    before, extra = _each_axis(padding, rank), _each_axis(output_padding, rank)
    weight = _dilated(net, weight, _each_axis(dilation, rank))
    # TensorRT's trailing padding cannot be negative, but a kernel can end in zeros.
    missing = [max(more - pad, 0) for pad, more in zip(before, extra, strict=True)]
    after = [max(pad - more, 0) for pad, more in zip(before, extra, strict=True)]
    weight = _zero_padded(net, weight, missing)
    settings = {"stride_nd": _each_axis(stride, rank), "pre_padding": before}
    shape = net.result.shape
    return _convolve(net, "deconvolution_nd", x, weight, bias, groups, shape, after, settings)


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


def _convolve(
    net: Network,
    kind: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int,
    shape: Sequence[Any],
    after: list[int],
    settings: dict[str, list[int]],
) -> Tensor:
    if not x.dtype.is_floating_point:
        raise Unsupported("TensorRT convolves floats only")
    if not 3 <= weight.ndim <= 5 or min(*after, *settings["pre_padding"]) < 0:
        raise Unsupported("TensorRT convolves in 1 to 3 dimensions, with no negative padding")
    settings = {**settings, "post_padding": after}
    inner = [1] * (weight.ndim - x.ndim) + list(shape)
    x = x.with_rank(weight.ndim)
    if weight.ndim == 3:  # TensorRT has no 1-D convolution.
        x, weight, inner = x.unsqueeze(2), weight.unsqueeze(2), [*inner[:2], 1, inner[2]]
        settings = {name: [int("padding" not in name), *each] for name, each in settings.items()}
    channels, window = int(inner[1]), [int(size) for size in weight.shape[2:]]
    is_depthwise = kind == "convolution_nd" and weight.shape[1] == 1 and channels == groups > 1

    def product(data: Tensor, kernel: Tensor) -> Tensor:
        layer = (kind, data, channels, window, trt.Weights(), trt.Weights())
        return net.add(*layer, shape=inner, inputs={1: kernel}, num_groups=groups, **settings)

    if kind == "deconvolution_nd" and x.dtype == torch.bfloat16:
        result = product(x.widened(), weight.widened())  # It has no bfloat16; TF32 holds one whole.
    elif is_depthwise:
        result = product(x, weight)  # Its kernels do not use TF32.
    else:
        result = net.exact_product(product, x, weight)
    if bias is not None:
        result = result + bias.reshape([channels] + [1] * len(window))
    return result.reshape(shape)


def _each_axis(values: list[int], rank: int) -> list[int]:
    return values * rank if len(values) == 1 else values


def _reach(weight: Tensor, dilation: list[int]) -> list[int]:
    return [step * (int(size) - 1) for size, step in zip(weight.shape[2:], dilation, strict=True)]


def _dilated(net: Network, weight: Tensor, dilation: list[int]) -> Tensor:
    """With zeros between its taps: TensorRT cannot build both a stride and a dilation."""
    reaches = _reach(weight, dilation)
    for axis, (step, reach) in enumerate(zip(dilation, reaches, strict=True), start=2):
        if step > 1:
            spread = _zero_padded(net, weight.movedim(axis, -1).unsqueeze(-1), [step - 1])
            weight = spread.flatten(-2).slice(-1, 0, reach + 1).movedim(-1, axis)
    return weight


def _zero_padded(net: Network, weight: Tensor, after: list[int]) -> Tensor:
    if weight.value is None:
        return net.pad(weight, [0] * len(after), after, fill=0)
    amounts = [amount for count in reversed(after) for amount in (0, count)]
    return net.constant(torch.nn.functional.pad(weight.value, amounts))
