"""Linear layers whose epilogues TensorRT-RTX 1.6 computes wrongly."""

import torch
import torch.nn.functional as F
from torch import nn

ENDINGS = {
    "scaled": lambda y: y * 0.1,
    "scaled and summed up": lambda y: (y * 0.1).float().cumsum(-1),
    "scaled and transposed": lambda y: (y * 0.1).T,
    "gelu": F.gelu,
    "rounded to fp16": lambda y: y.half().float(),
    "int32": lambda y: (y * 3).int(),
    "int64": lambda y: (y * 3).long(),
    "squared relu": lambda y: (z := y.relu()) * z,
    "scaled relu": lambda y: y.relu() * 0.1,
    "squared gelu": lambda y: (z := F.gelu(y)) * z,
    "scaled tanh gelu": lambda y: F.gelu(y, approximate="tanh") * 0.1,
    "written-out gelu": lambda y: y * 0.5 * (1 + torch.erf(y / 2**0.5)) * 0.1,
}


def quarters(*shape):
    """Values whose products add up exactly in fp16, so that no truncation is a close call."""
    return torch.randint(-2, 3, shape) / 4


class Epilogue(nn.Linear):
    def __init__(self, ending):
        super().__init__(64, 64)
        self.weight.data, self.bias.data = quarters(64, 64), quarters(64) * 4
        self.ending = ENDINGS[ending]
        self.eval()

    def forward(self, x):
        return self.ending(super().forward(x))
