"""Small Paddle models, each with a correct port and one that has a mistake.

The op in question stands between two convolutions, so it must be located and not just noticed.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from graphs.paddle.samples import normal
from graphs.ports.recogniser import Lambda
from poros_py.testing.paddle import PaddleCase, record

CHANNELS, SIZE = 8, 8
IMAGE = normal(2, 3, SIZE, SIZE)


class Port(NamedTuple):
    paddle: Callable
    """Takes the `paddle` module, its `nn.functional` and the features."""
    right: Callable
    wrong: Callable
    """Each is a function of the features, or a class of module."""
    paddle_op: str
    aten: str
    """The op of the wrong port that is at fault."""
    words: str
    """What the first divergence must say."""
    spoil: Callable[[nn.Module], None] | None = None
    """A mistake made after the weights are copied."""

    def model(self, name):
        def build(paddle, x):
            x = paddle.nn.Conv2D(3, CHANNELS, 3, padding=1)(x)
            x = self.paddle(paddle, paddle.nn.functional, x)
            return paddle.tanh(paddle.nn.Conv2D(CHANNELS, 4, 1)(x))

        return record(PaddleCase(f"port-{name}".replace(" ", "-"), build, (IMAGE,))).model


def port_around(op):
    op = op() if isinstance(op, type | Make) else Lambda(op)
    first, last = nn.Conv2d(3, CHANNELS, 3, padding=1), nn.Conv2d(CHANNELS, 4, 1)
    return nn.Sequential(first, op, last, nn.Tanh()).eval()


class Make:
    """A module that is yet to be made."""

    def __init__(self, kind, *args, **kwargs):
        self.make = lambda: kind(*args, **kwargs)

    def __call__(self):
        return self.make()


def conv(*args, **kwargs):
    return Make(nn.Conv2d, CHANNELS, CHANNELS, *args, **kwargs)


def evaluating(layer):
    layer.eval()
    return layer


class PaddedAtTheEnd(nn.Sequential):
    def __init__(self):
        super().__init__(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(CHANNELS, CHANNELS, 3, 2))


def resize_without_half_pixels(x):
    for axis in (2, 3):
        position = torch.arange(2 * SIZE) / 2
        low, share = position.long(), position.frac().reshape(-1, *[1] * (3 - axis))
        high = (low + 1).clamp(max=SIZE - 1)
        x = torch.lerp(x.index_select(axis, low), x.index_select(axis, high), share)
    return x


def gelu_by_erf(x):
    return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))


def gelu_by_tanh(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


class WrittenOutNorm(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.eps = eps
        self.gamma, self.beta = nn.Parameter(torch.ones(SIZE)), nn.Parameter(torch.zeros(SIZE))

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        variance = centred.square().mean(-1, keepdim=True)
        return self.gamma * (centred / torch.sqrt(variance + self.eps)) + self.beta


def paddle_cell(paddle, F, x):
    """One step of an LSTM along the last axis, from a cell state of `x`."""
    i, f, g, o = paddle.split(paddle.nn.Linear(SIZE, 4 * SIZE)(x), 4, axis=-1)
    return F.sigmoid(o) * paddle.tanh(F.sigmoid(f) * x + F.sigmoid(i) * paddle.tanh(g))


class Cell(nn.Module):
    def __init__(self, order="ifgo"):
        super().__init__()
        self.order, self.gates = order, nn.Linear(SIZE, 4 * SIZE)

    def forward(self, x):
        gates = dict(zip(self.order, self.gates(x).chunk(4, -1), strict=True))
        i, f, g, o = (gates[name] for name in "ifgo")
        return o.sigmoid() * (f.sigmoid() * x + i.sigmoid() * g.tanh()).tanh()


def reorder_gates(port):
    for weight in port[1].gates.parameters():
        i, f, g, o = weight.detach().clone().chunk(4)
        weight.detach().copy_(torch.cat([i, g, f, o]))


def transpose_weight(port):
    port[1].weight = nn.Parameter(port[1].weight.T.clone())


def swap_statistics(port):
    port[1].running_mean, port[1].running_var = port[1].running_var, port[1].running_mean


def sample(functional, x, **options):
    grid = (
        x[:, :2].transpose(1, 3)
        if isinstance(x, torch.Tensor)
        else x[:, :2].transpose([0, 3, 2, 1])
    )
    return functional.grid_sample(x, grid, **options)


def shuffle(x, groups):
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


PORTS = {
    "padding": Port(
        lambda paddle, F, x: paddle.nn.Conv2D(CHANNELS, CHANNELS, 3, padding=1)(x),
        conv(3, padding=1), conv(3), "conv2d", "conv2d", "padding is [1, 1] in A and [0, 0] in B",
    ),
    "SAME with a stride": Port(
        lambda paddle, F, x: paddle.nn.Conv2D(CHANNELS, CHANNELS, 3, 2, "SAME")(x),
        PaddedAtTheEnd, conv(3, 2, 1), "conv2d", "conv2d", "padding_algorithm=SAME",
    ),
    "SAME with dilation": Port(
        lambda paddle, F, x: paddle.nn.Conv2D(CHANNELS, CHANNELS, 3, 1, "SAME", 2)(x),
        conv(3, padding="same"), conv(3, padding="same", dilation=2), "conv2d", "conv2d",
        "dilation is",
    ),
    "order of four paddings": Port(
        lambda paddle, F, x: F.pad(x, [0, 0, 0, 0, 1, 0, 0, 2]),
        lambda x: F.pad(x, [0, 2, 1, 0]), lambda x: F.pad(x, [1, 0, 0, 2]), "pad", "pad", "pad is",
    ),
    "align_mode": Port(
        lambda paddle, F, x: F.interpolate(x, [16, 16], mode="bilinear", align_mode=1),
        resize_without_half_pixels, lambda x: F.interpolate(x, [16, 16], mode="bilinear"),
        "bilinear_interp", "upsample_bilinear2d", "align_mode=1",
    ),
    "align_corners": Port(
        lambda paddle, F, x: F.interpolate(x, [13, 13], mode="bilinear", align_corners=True),
        lambda x: F.interpolate(x, [13, 13], mode="bilinear", align_corners=True),
        lambda x: F.interpolate(x, [13, 13], mode="bilinear"),
        "bilinear_interp", "upsample_bilinear2d", "align_corners is True in A and False in B",
    ),
    "grid_sample's default": Port(
        lambda paddle, F, x: sample(F, x),
        lambda x: sample(F, x, align_corners=True), lambda x: sample(F, x, align_corners=False),
        "grid_sample", "grid_sampler", "align_corners is True in A and False in B",
    ),
    "exclusive pooling": Port(
        lambda paddle, F, x: F.avg_pool2d(x, 3, 1, 1),
        lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        lambda x: F.avg_pool2d(x, 3, 1, 1),
        "pool2d", "avg_pool2d", "exclusive=True",
    ),
    "ceil_mode": Port(
        lambda paddle, F, x: F.max_pool2d(x, 3, 2, ceil_mode=True),
        lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True), lambda x: F.max_pool2d(x, 3, 2),
        "pool2d", "max_pool2d", "ceil_mode",
    ),
    "batch norm eps": Port(
        lambda paddle, F, x: evaluating(paddle.nn.BatchNorm2D(CHANNELS, epsilon=1e-3))(x),
        Make(nn.BatchNorm2d, CHANNELS, 1e-3), Make(nn.BatchNorm2d, CHANNELS),
        "batch_norm", "batch_norm", "eps is 0.001 in A and 1e-05 in B",
    ),
    "layer norm eps": Port(
        lambda paddle, F, x: paddle.nn.LayerNorm(SIZE, 1e-6)(x),
        Make(nn.LayerNorm, SIZE, 1e-6), Make(nn.LayerNorm, SIZE),
        "layer_norm", "layer_norm", "eps is 1e-06 in A and 1e-05 in B",
    ),
    "eps in a norm that is written out": Port(
        lambda paddle, F, x: paddle.nn.LayerNorm(SIZE)(x * 30),
        Make(lambda: nn.Sequential(Lambda(lambda x: x * 30), WrittenOutNorm(1e-5))),
        Make(lambda: nn.Sequential(Lambda(lambda x: x * 30), WrittenOutNorm(1e-6))),
        "layer_norm", "add", "eps is 1e-05 in A and 1e-06 in B",
    ),
    "number of groups": Port(
        lambda paddle, F, x: paddle.nn.GroupNorm(2, CHANNELS)(x),
        Make(nn.GroupNorm, 2, CHANNELS), Make(nn.GroupNorm, 4, CHANNELS),
        "group_norm", "group_norm", "num_groups is 2 in A and 4 in B",
    ),
    "statistics swapped": Port(
        lambda paddle, F, x: evaluating(paddle.nn.BatchNorm2D(CHANNELS))(x),
        *[Make(nn.BatchNorm2d, CHANNELS)] * 2, "batch_norm", "batch_norm",
        "1.running_mean", swap_statistics,
    ),
    "GELU form": Port(
        lambda paddle, F, x: F.gelu(x, approximate=True),
        gelu_by_tanh, F.gelu, "gelu", "gelu", "approximate is tanh in A and none in B",
    ),
    "GELU form written out": Port(
        lambda paddle, F, x: F.gelu(x), gelu_by_erf, gelu_by_tanh, "gelu", "mul", "0.044715",
    ),
    "hard sigmoid slope": Port(
        lambda paddle, F, x: F.hardsigmoid(x, slope=0.2),
        lambda x: F.relu6(1.2 * x + 3) / 6, F.hardsigmoid, "hardsigmoid", "hardsigmoid",
        "slope=0.2",
    ),
    "leaky ReLU slope": Port(
        lambda paddle, F, x: F.leaky_relu(x, 0.1),
        lambda x: torch.maximum(x, 0.1 * x), F.leaky_relu,
        "leaky_relu", "leaky_relu", "negative_slope is 0.1 in A and 0.01 in B",
    ),
    "ReLU for ReLU6": Port(
        lambda paddle, F, x: F.relu6(x * 4),
        lambda x: (x * 4).clamp(0, 6), lambda x: F.relu(x * 4), "relu6", "relu", "relu6",
    ),
    "dropout at inference": Port(
        lambda paddle, F, x: F.dropout(x.abs(), 0.3, training=False, mode="downscale_in_infer"),
        lambda x: x.abs() * 0.7, lambda x: F.dropout(x.abs(), 0.3, training=False),
        "dropout", "abs", "B lacks A's mul(0.7)",
    ),
    "softmax axis": Port(
        lambda paddle, F, x: F.softmax(x, 1),
        lambda x: x.exp() / x.exp().sum(1, keepdim=True), lambda x: x.softmax(-1),
        "softmax", "softmax", "dim is 1 in A and 3 in B",
    ),
    "square weight transposed": Port(
        lambda paddle, F, x: paddle.nn.Linear(SIZE, SIZE)(x),
        *[Make(nn.Linear, SIZE, SIZE)] * 2, "", "linear", "transposed", transpose_weight,
    ),
    "gate order in the code": Port(
        paddle_cell, Cell, Make(Cell, "igfo"), "split", "chunk", "B takes part",
    ),
    "gate order in the weights": Port(
        paddle_cell, Cell, Cell, "", "linear", "in the order [0, 2, 1, 3]", reorder_gates,
    ),
    "operands swapped": Port(
        lambda paddle, F, x: x - F.sigmoid(x),
        lambda x: -x.sigmoid() + x, lambda x: x.sigmoid() - x, "subtract", "sub", "swapped",
    ),
    "reshape for transpose": Port(
        lambda paddle, F, x: x.flatten(2).transpose([0, 2, 1]).reshape([2, CHANNELS, 4, 16]),
        lambda x: x.permute(0, 2, 3, 1).reshape(2, CHANNELS, 4, 16),
        lambda x: x.reshape(2, CHANNELS, 4, 16), "", "reshape", "layouts differ",
    ),
    "channel shuffle groups": Port(
        lambda paddle, F, x: x.unflatten(1, [2, 4]).transpose([0, 2, 1, 3, 4]).flatten(1, 2),
        lambda x: F.channel_shuffle(x, 2), lambda x: shuffle(x, 4), "", "", "layouts differ",
    ),
    "missing residual": Port(
        lambda paddle, F, x: x + F.silu(x), lambda x: x * (1 + x.sigmoid()), F.silu,
        "add", "silu", "B lacks A's add",
    ),
}  # fmt: skip
