"""Transposed convolution, as plain ones with an output channel for each phase of the stride.

TensorRT's own deconvolution fails to build, or is wrong, for many settings (DECONVOLUTION_FAILS).
No kernel is filled up with zeros, which would spread a NaN or an infinity.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from poros_py.converters.convolution import Window, biased, conv, convolved, each_axis, reach
from poros_py.network import Network, Size, Tensor, Unsupported, converter
from poros_py.network.size import SizeLike

aten = torch.ops.aten


class _Phases(NamedTuple):
    """Neighbouring phases along one axis whose taps read the same inputs."""

    taps: list[list[int]]
    """For each phase, in the order of the inputs."""
    delays: list[int]
    """How many steps back each of those inputs lies."""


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
    stride, padding, extra, dilation = (
        each_axis(each, rank) for each in (stride, padding, output_padding, dilation)
    )
    if min(padding) < 0:
        raise Unsupported("its padding is negative")
    phases = list(map(_phases, map(int, weight.shape[2:]), stride, dilation))
    reaches, outer = reach(weight, dilation), x.shape[: -rank - 1]
    after = [(reaches[i] + max(extra[i] - padding[i], 0)) // stride[i] for i in range(rank)]
    sizes = [size + more for size, more in zip(x.shape[-rank:], after, strict=True)]
    gaps = [gap // math.gcd(gap, step) for gap, step in zip(dilation, stride, strict=True)]
    channels = weight.shape[1] * groups

    def block(*chosen: _Phases) -> Tensor:
        """The outputs in these phases of the first axes, and in every phase of the others."""
        if (axis := len(chosen)) < rank:
            parts = [block(*chosen, each) for each in phases[axis]]
            return net.concat(parts, len(outer) + 1 + axis)
        shape: list[SizeLike] = [*outer, channels, *(len(each.taps) for each in chosen), *sizes]
        if not all(each.delays for each in chosen):
            return net.full(shape, 0, x.dtype)
        windows = [
            Window(1, gap, each.delays[0], more - each.delays[-1])
            for each, gap, more in zip(chosen, gaps, after, strict=True)
        ]
        return convolved(x, _kernel(weight, chosen, groups), groups, windows, sizes).reshape(shape)

    starts = [0] * (x.ndim - rank) + padding
    result = net.slice(_interleaved(block(), rank), starts, net.result.shape, [1] * x.ndim)
    return biased(result, bias, rank)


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


def _phases(size: int, stride: int, dilation: int) -> list[_Phases]:
    """Tap `t` adds input `i` to output `i * stride + t * dilation`."""
    taps: list[list[int]] = [[] for _ in range(stride)]
    for tap in reversed(range(size)):
        taps[tap * dilation % stride].append(tap)
    runs = itertools.groupby(taps, lambda own: [tap * dilation // stride for tap in own])
    return [_Phases(list(run), delays) for delays, run in runs]


def _kernel(weight: Tensor, chosen: Sequence[_Phases], groups: int) -> Tensor:
    """A plain kernel for these phases: each output channel becomes one for each of them."""
    inputs, rank = weight.shape[0], len(chosen)
    for axis, each in enumerate(chosen, start=2):
        index = torch.tensor(each.taps).flatten()
        if weight.value is None:
            weight = weight.index_select(axis, index)
        else:
            weight = weight.net.constant(weight.value.index_select(axis, index))
    counts = [len(each.delays) for each in chosen]
    split = weight.reshape(
        [*weight.shape[:2], *_alternating((len(x.taps) for x in chosen), counts)]
    )
    weight = split.permute([0, 1, *range(2, 2 * rank + 2, 2), *range(3, 2 * rank + 2, 2)])
    weight = weight.reshape([groups, inputs // groups, -1, math.prod(counts)]).transpose(1, 2)
    return weight.reshape([-1, inputs // groups, *counts])


def _interleaved(phases: Tensor, rank: int) -> Tensor:
    """Merges the axes of the phases into the last ones, which are those of the positions."""
    outer, stride, sizes = (
        phases.shape[: -2 * rank],
        phases.shape[-2 * rank : -rank],
        phases.shape[-rank:],
    )
    order = [*range(len(outer)), *_alternating(range(-rank, 0), range(-2 * rank, -rank))]
    return phases.permute(order).reshape([*outer, *map(Size.__mul__, sizes, stride)])


def _alternating(first: Iterable[int], second: Iterable[int]) -> list[int]:
    return [each for pair in zip(first, second, strict=True) for each in pair]
