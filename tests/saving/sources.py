"""The model in version1.poros.xz. That file is never written again, so this must not change."""

import collections

import torch
from torch import nn

Result = collections.namedtuple("Result", ["scores", "extras"])


class Version1(nn.Module):
    """Weights, a written buffer, a fallback, a branch, a guard, and nests on both sides."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.linear.weight.data = torch.arange(16.0).reshape(4, 4).sin()
        self.linear.bias.data = torch.arange(4.0).cos()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, batch, *, scale):
        self.calls += 1
        y = self.linear(batch["x"]) * scale
        y = torch.cond(y.sum() > 0, lambda y: y.relu(), lambda y: y.clamp(max=float("inf")), (y,))
        rows = y.shape[0]
        y = y if rows > 3 else y.flip(1)
        return Result(y.double().cumsum(0), [self.calls * 2, rows // 2, None])
