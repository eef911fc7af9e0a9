"""The models in version1/. Those files are never written again, so these must not change."""

import torch
from torch import nn

import poros_py as poros


def _filled(model):
    for index, weight in enumerate(model.parameters()):
        weight.data = (torch.arange(weight.numel()) + index).sin().reshape(weight.shape) / 4
    return model.requires_grad_(False)


def patches():
    """One fp16 engine, to which rewrites apply."""
    layers = nn.Conv2d(3, 8, 4, 4), nn.Flatten(), nn.Linear(32, 16), nn.GELU()
    return _filled(nn.Sequential(*layers)).half()


def overflowing(x):
    """Verification keeps some of it in float32."""
    y = x * 300
    return (y @ y.T / 90_000) @ x


def looping(x):
    def step(count, y):
        return count + 1, y.sin() + x

    return torch.while_loop(lambda count, y: count < 3, step, (torch.tensor(0), x.cos()))[1].erf()


def values(*shape):
    return torch.arange(float(torch.Size(shape).numel())).cos().reshape(shape)


ROWS = poros.Input(min=(2, 4), opt=(4, 4), max=(6, 4))
IMAGE = values(1, 3, 8, 8).half()

# A file's name: its model, what it was compiled with, and inputs to call it on.
CASES = {
    "tuned": (patches(), (IMAGE,), {"tune": True}, IMAGE),
    "repaired": (overflowing, (values(4, 4),), {"precision": "fp16"}, values(4, 4).flip(0)),
    "loop": (looping, (ROWS,), {"torch_ops": ["aten.erf"]}, values(5, 4)),
}
