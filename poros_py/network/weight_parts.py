"""The parts that true float32 splits a weight into, as data from which they are computed.

Together they are three or four times the weight. So the large ones are in no plan and never in
host memory: they are inputs of the engine, computed on the GPU when it is loaded.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_BFLOAT16_MAX = torch.finfo(torch.bfloat16).max


class WeightParts(NamedTuple):
    """The named parts of `source`, joined along an axis, and then a span of that axis."""

    source: Tensor
    step: Tensor
    """What the `leading` part is a multiple of."""
    names: tuple[str, ...]
    axis: int
    start: int
    length: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.source.shape[: self.axis], self.length, *self.source.shape[self.axis + 1 :])

    def value(self, device: torch.device) -> Tensor:
        size, step, found = self.source.shape[self.axis], self.step.to(device), []
        for position, name in enumerate(self.names):
            first = max(self.start - position * size, 0)
            end = min(self.start + self.length - position * size, size)
            if first < end:
                span = self.source.narrow(self.axis, first, end - first).to(device)
                found.append(_PARTS[name](span, step))
        return torch.cat(found, self.axis).contiguous()


def step_by_output(kernel: Tensor) -> Tensor:
    """1/256 of the power of two above each output's largest weight."""
    largest = _finite(kernel).abs_().amax(list(range(1, kernel.ndim)), keepdim=True)
    return (largest.log2().ceil() - 8).clamp(min=-126).exp2()


def _finite(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 2.0**127, x, x.sign())


def _high(x: Tensor) -> Tensor:
    """The nearest TF32 value. An infinity is left to the low part, so that it makes no NaN."""
    rounded = ((x.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(x.dtype)
    return torch.where(x.abs() < _BFLOAT16_MAX, rounded, x.sign())


def _leading(x: Tensor, step: Tensor) -> Tensor:
    return _finite(x).div_(step).round_().mul_(step)


_PARTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "high": lambda x, _: _high(x),
    "low": lambda x, _: x - _high(x),
    "leading": _leading,
    "middle": lambda x, step: _high(x - _leading(x, step)),
    "last": lambda x, step: (rest := x - _leading(x, step)) - _high(rest),
    "whole": lambda x, step: (leading := _leading(x, step)) + _high(x - leading),
}
