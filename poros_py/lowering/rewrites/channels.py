"""Tensor cores load channels eight at a time, and other counts get far slower kernels."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from poros_py.lowering.rewrites.matching import Rewriter, convolution_of, is_half, is_ours

aten = torch.ops.aten
CHANNEL_STEP = 8
WIDE_STEP = 32
"""For a wide convolution with several taps, whose kernel loads this many channels at once."""
_ACTIVATIONS = (aten.relu.default, aten.silu.default, aten.hardswish.default, aten.gelu.default)


def padded_channels(rewriter: Rewriter, node: Node) -> bool:
    """Widens the map between two convolutions that only an activation separates."""
    second = convolution_of(node)
    if second is None or not is_half(node):
        return False
    step = WIDE_STEP if second.inputs > 2 * WIDE_STEP and not second.is_pointwise else CHANNEL_STEP
    if second.inputs % step == 0:
        return False
    activation = second.x
    if not is_ours(activation, *_ACTIVATIONS) or activation.kwargs or len(activation.users) > 1:
        return False
    before = activation.all_input_nodes[0]
    first = convolution_of(before)
    if first is None or len(before.users) > 1:
        return False
    return rewriter.replace(node, _widened, first.x, first[1:], activation.target, second[1:], step)


Settings = tuple[Tensor, Tensor | None, list[int], list[int]]


def _widened(
    x: Tensor, first: Settings, activation: Callable[[Tensor], Tensor], second: Settings, step: int
) -> Tensor:
    """Channels are doubled, and each twin counts half. Zeros would turn an infinity into NaN."""
    (before, bias, *moves), (after, *rest) = first, second
    while missing := min(-len(before) % step, len(before)):
        before = torch.cat([before, before[:missing]])
        bias = None if bias is None else torch.cat([bias, bias[:missing]])
        halves = after[:, :missing] / 2
        after = torch.cat([halves, after[:, missing:], halves], 1)
    return F.conv2d(activation(F.conv2d(x, before, bias, *moves)), after, *rest)  # type: ignore[call-overload,no-any-return]
