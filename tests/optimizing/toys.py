"""Small models for `poros.optimize`, and ways to read its results."""

import io

import torch
from torch import nn

CLOSE = {"atol": 1e-4, "rtol": 1e-4}

AS_SEEN = {"batch": (2, 2)}


class Gated(nn.Module):
    """Python chooses its head by a tensor's values."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.LeakyReLU(0.1))
        self.usual, self.rare, self.norm = nn.Linear(8, 3), nn.Linear(8, 3), nn.LayerNorm(3)

    def forward(self, x):
        hidden = self.body(x)
        return self.norm(self.usual(hidden) if x.max() < 50 else self.rare(hidden))

    def labels(self, x):
        return self(x).argmax(-1).tolist()


class Around(nn.Module):
    """Holds one part, and cannot be captured itself."""

    def __init__(self, inner, then=lambda inner, y: y):
        super().__init__()
        self.inner, self.then = inner, then

    def forward(self, x):
        return self.then(self.inner, self.inner(torch.from_numpy(x.numpy())))


def parts(fast):
    return {each.module: each.calls for each in fast.poros.report.parts}


def reason_for(fast, path):
    return next(each.reason for each in fast.poros.report.in_pytorch if each.module == path)


def saved(fast):
    fast.poros.save(file := io.BytesIO())
    return io.BytesIO(file.getvalue())


CHANGES = {
    "0.weight has other values": lambda m: m.body[0].weight.detach().mul_(2),
    "0.bias has other values": lambda m: setattr(m.body[0].bias, "data", torch.ones(8)),
    "negative_slope is 0.5, not 0.1": lambda m: setattr(m.body[1], "negative_slope", 0.5),
    "1 is Tanh, not LeakyReLU": lambda m: m.body.__setitem__(1, nn.Tanh()),
    "2 is Tanh, not missing": lambda m: m.body.append(nn.Tanh()),
    "0 has a hook": lambda m: m.body[0].register_forward_hook(lambda *call: call[2] + 1),
    "1.forward is": lambda m: setattr(m.body[1], "forward", torch.sin),
    "training is True": lambda m: m.train(),
}
