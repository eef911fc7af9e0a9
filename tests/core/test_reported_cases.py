"""Small models after public bug reports against other converters."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poros_py as poros
from poros_py import Input
from poros_py.testing import assert_matches, check

f32 = torch.randn
aten = torch.ops.aten


def f16(*shape):
    return torch.randn(shape).half()


def holding(weight, function):
    return lambda x: function(x, weight.to(x.device))


def scaled_in_place(x):
    y = x[..., :2] * 2
    y[:, 2:] *= 3
    return y


def attend_to_itself(x):
    return F.scaled_dot_product_attention(*x.permute(2, 0, 3, 1, 4).unbind(0), scale=0.35)


def sample_at_border(x, grid):
    return F.grid_sample(x, grid, mode="bilinear", padding_mode="border", align_corners=True)


FIXED = {
    "bicubic to a size": (
        lambda x: F.interpolate(x, size=(4, 6), mode="bicubic", align_corners=True),
        [f32(1, 2, 4, 4)],
    ),
    "bilinear by 2": (
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=False),
        [f32(1, 3, 8, 8)],
    ),
    "output padding beyond the padding": (
        holding(f32(4, 2, 3, 3), lambda x, w: F.conv_transpose2d(x, w, None, 2, 0, 1)),
        [f32(1, 4, 5, 5)],
    ),
    "circular padding": (
        nn.Conv3d(2, 3, 3, stride=2, padding=(1, 2, 3), padding_mode="circular"),
        [f32(2, 2, 4, 4, 4)],
    ),
    "one padding for two axes": (
        holding(
            f32(6, 3, 1, 1),
            lambda x, w: aten.convolution(x, w, None, [1, 1], [1], [1, 1], False, [0, 0], 1),
        ),
        [f32(1, 3, 8, 8)],
    ),
    "transposed in groups": (
        holding(f32(4, 2, 3, 3, 3), lambda x, w: F.conv_transpose3d(x, w, groups=2)),
        [f32(1, 4, 3, 3, 3)],
    ),
    "grid sample at the border": (sample_at_border, [f32(1, 3, 32, 52), f32(1, 32, 52, 2)]),
    "grid sample between casts": (
        lambda x, grid: sample_at_border(x.float(), grid.float()).half(),
        [f16(1, 3, 8, 8), f16(1, 8, 8, 2)],
    ),
    "dilated max pool": (
        lambda x: F.max_pool2d(x, 3, stride=1, dilation=2, ceil_mode=True),
        [f32(1, 2, 9, 9)],
    ),
    "adaptive pool that does not divide": (
        lambda x: F.adaptive_avg_pool2d(x, 3),
        [f32(1, 3, 5, 6)],
    ),
    "remainder of a vast integer": (
        lambda x: torch.remainder(x, 196613),
        [torch.tensor([[5950571286963681280]])],
    ),
    "true division of integers": (
        lambda a, b: a / b,
        [torch.tensor([7, -7]).int(), torch.tensor([2, 2]).int()],
    ),
    "integers times a float": (lambda x: x * 0.5, [torch.tensor([1, 3, 5])]),
    "where in bfloat16": (
        lambda a, b: torch.where(a > 0, a, b),
        [f32(2, 3).bfloat16(), f32(2, 3).bfloat16()],
    ),
    "a write through a view": (scaled_in_place, [f32(1, 4, 5)]),
    "an expanded input": (holding(f32(4, 3, 3, 3), F.conv2d), [f32(1, 3, 8, 8).expand(2, 3, 8, 8)]),
    "attention with a bool mask": (
        F.scaled_dot_product_attention,
        [f32(1, 2, 4, 8), f32(1, 2, 4, 8), f32(1, 2, 4, 8), torch.ones(4, 4).tril().bool()],
    ),
    "attention on a packed tensor": (attend_to_itself, [f32(2, 16, 3, 2, 8)]),
    "an empty tensor in a cat": (lambda e, x: torch.cat([e, x], -1), [f32(0), f16(2, 3)]),
}
RANGED = {
    "bilinear by 1.5": (
        lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear", align_corners=True),
        Input(min=(1, 2, 4, 4), opt=(1, 2, 5, 7), max=(1, 2, 16, 16)),
        (1, 2, 9, 6),
    ),
    "a slice beyond the end": (
        lambda x: x[:, :100] * 2,
        Input(min=(2, 2), opt=(2, 64), max=(2, 128)),
        (2, 120),
    ),
    "a table cut to the length": (
        holding(f32(1, 32, 8), lambda x, table: x + table[:, : x.shape[1]]),
        Input(min=(1, 2, 8), opt=(2, 5, 8), max=(4, 31, 8)),
        (3, 9, 8),
    ),
    "a squeeze of an axis that is seldom 1": (
        lambda x: x.squeeze(-1),
        Input(min=(1, 1, 1, 1), opt=(2, 2, 3, 4), max=(10, 10, 10, 10)),
        (1, 1, 2, 3),
    ),
    "a size among the results": (
        lambda x: ((x * 2).sum(), x.shape[0]),
        Input(min=(2, 4), opt=(16, 4), max=(32, 4)),
        (5, 4),
    ),
}


@pytest.mark.parametrize("name", FIXED)
def test_fixed_shapes(name):
    model, inputs = FIXED[name]
    check(model, inputs, expected=model(*inputs))


@pytest.mark.parametrize("name", RANGED)
def test_dynamic_shapes(name):
    model, dynamic, other_shape = RANGED[name]
    x = f32(other_shape)
    assert_matches(check(model, (dynamic,))(x), model(x))


def test_a_mask_whose_count_varies():
    compiled = poros.compile(lambda x: x[x < 0.5], (f32(10),))
    for x in (f32(10), torch.ones(10), torch.zeros(10)):
        assert_matches(compiled(x), x[x < 0.5])


def test_a_buffer_that_accumulates():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.state = nn.Buffer(torch.zeros(2, 3))

        def forward(self, x):
            self.state.add_(x)
            return self.state

    x = f32(2, 3)
    compiled = check(Total(), (x,))
    assert_matches([compiled(x), compiled(x)], [x, 2 * x])


def test_a_call_outside_the_range():
    compiled = check(holding(f32(4, 3, 3, 3), F.conv2d), (f32(1, 3, 8, 8),))
    with pytest.raises(poros.PorosError, match="size 3 on axis 0 but was compiled for 1"):
        compiled(f32(3, 3, 8, 8))
