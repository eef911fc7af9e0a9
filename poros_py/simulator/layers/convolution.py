"""Layers that slide a window: convolution, deconvolution and pooling."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from poros_py.network.records import Layer
from poros_py.simulator.layers.common import Fault, along, evaluates, pad, tf32

_Amounts = list[int]


@evaluates("CONVOLUTION", "DECONVOLUTION", in_float32=True)
def convolution(
    layer: Layer, x: Tensor, kernel: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    window, stride, dilation = layer["kernel_size_nd"], layer["stride_nd"], layer["dilation_nd"]
    rank, groups, maps = len(window), layer["num_groups"], layer["num_output_maps"]
    sizes, channels = x.shape[-rank:], x.shape[-rank - 1]
    spans = [1 + gap * (size - 1) for size, gap in zip(window, dilation, strict=True)]
    kernel = layer.weights["kernel"].float() if kernel is None else kernel
    bias = layer.weights.get("bias") if bias is None else bias
    x, kernel = tf32(x), tf32(kernel)
    if layer.type == "CONVOLUTION":
        before, after = _padding(layer, _same_totals(sizes, spans, stride))
        x = pad(x, before, _rounded(layer, sizes, spans, before, after))
        kernel = kernel.reshape(maps, channels // groups, *window)
        y = (F.conv2d if rank == 2 else F.conv3d)(x, kernel, None, stride, 0, dilation, groups)
    else:
        kernel = kernel.reshape(channels, maps // groups, *window)
        spread = F.conv_transpose2d if rank == 2 else F.conv_transpose3d
        y = spread(x, kernel, stride=stride, groups=groups, dilation=dilation)
        overlaps = [span - step for span, step in zip(spans, stride, strict=True)]
        before, after = _padding(layer, overlaps)
        y = pad(y, [-amount for amount in before], [-amount for amount in after])
    return y if bias is None else y + along(bias.flatten(), 0, rank + 1)


@evaluates("POOLING", in_float32=True)
def pooling(layer: Layer, x: Tensor) -> Tensor:
    window, stride = layer["window_size_nd"], layer["stride_nd"]
    rank = len(window)
    sizes = x.shape[-rank:]
    before, after = _padding(layer, _same_totals(sizes, window, stride))
    reach = _rounded(layer, sizes, window, before, after)
    within = list(range(-rank, 0))

    def windows(padded: Tensor) -> Tensor:
        for size, step in zip(window, stride, strict=True):
            padded = padded.unfold(-rank, size, step)  # Each call moves the next axis to -rank.
        return padded

    def maximum() -> Tensor:
        return windows(pad(x.masked_fill(x.isnan(), -math.inf), before, reach, -math.inf)).amax(
            within
        )

    def average() -> Tensor:
        total = windows(pad(x, before, reach)).sum(within)
        if not layer["average_count_excludes_padding"]:
            return total / math.prod(window)
        return total / windows(pad(torch.ones(sizes, dtype=x.dtype), before, reach)).sum(within)

    if layer["type"] == "MAX_AVERAGE_BLEND":
        return torch.lerp(maximum(), average(), layer["blend_factor"])
    return maximum() if layer["type"] == "MAX" else average()


def _same_totals(sizes: Sequence[int], spans: Sequence[int], stride: Sequence[int]) -> _Amounts:
    return [
        (size - 1) // step * step + span - size
        for size, span, step in zip(sizes, spans, stride, strict=True)
    ]


def _padding(layer: Layer, same_totals: _Amounts) -> tuple[_Amounts, _Amounts]:
    """The padding before and after each axis, given the totals that the SAME modes share out."""
    mode = layer["padding_mode"]
    if mode.startswith("EXPLICIT"):
        return list(layer["pre_padding"]), list(layer["post_padding"])
    smaller = [max(total, 0) // 2 for total in same_totals]
    larger = [(max(total, 0) + 1) // 2 for total in same_totals]
    return (smaller, larger) if mode == "SAME_UPPER" else (larger, smaller)


def _rounded(
    layer: Layer, sizes: Sequence[int], spans: Sequence[int], before: _Amounts, after: _Amounts
) -> _Amounts:
    """The padding after each axis, with room for a last partial window if the layer rounds up."""
    reach = []
    for size, span, step, pre, post in zip(
        sizes, spans, layer["stride_nd"], before, after, strict=True
    ):
        slack = pre + size + post - span
        extra = -slack % step if layer["padding_mode"] == "EXPLICIT_ROUND_UP" else 0
        if slack + extra < 0:
            raise Fault(f"a window of {span} does not fit a padded axis of {pre + size + post}")
        reach.append(post + extra)
    return reach
