import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import poros_py as poros
from poros_py.testing import assert_matches, check

CONVS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
TRANSPOSED = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}


def dynamic_input(rank, channels=4):
    return poros.Input(
        min=(1, channels, *[7] * rank),
        opt=(2, channels, *[8] * rank),
        max=(3, channels, *[10] * rank),
    )


class Each(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


@pytest.mark.parametrize("precision", [None, "fp16", "bf16"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_every_setting_over_a_range(rank, precision):
    conv, transposed = getattr(nn, f"Conv{rank}d"), getattr(nn, f"ConvTranspose{rank}d")
    layers = [
        conv(4, 6, 3, stride=2, padding=1, dilation=2, groups=2),
        conv(4, 4, 3, groups=4, bias=False),
        conv(4, 8, 3, groups=4),
        conv(4, 3, 4, padding="same", dilation=1),
        conv(4, 3, 2, padding="same", dilation=3),
        conv(4, 3, 3, padding="valid"),
        transposed(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2),
        transposed(4, 2, 3, stride=2, output_padding=1),
        transposed(4, 2, 2, stride=3, padding=1, output_padding=2, dilation=2),
        transposed(4, 2, 2, dilation=3, output_padding=2, bias=False),
        transposed(4, 4, 3, stride=2, groups=4),
    ]
    check(Each(layers), (dynamic_input(rank),), precision=precision)


@st.composite
def convolutions(draw):
    rank, groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))

    def per_axis(low, high):
        return draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    ins, outs = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    options = {"stride": per_axis(1, 3), "padding": per_axis(0, 3), "dilation": per_axis(1, 3)}
    batch = draw(st.sampled_from([(), (1,), (2,)]))
    x = torch.randn(*batch, ins * groups, *per_axis(1, 9))
    if draw(st.booleans()):
        limits = map(max, options["stride"], options["dilation"])
        options["output_padding"] = [draw(st.integers(0, limit - 1)) for limit in limits]
        function, weight = TRANSPOSED[rank], torch.randn(ins * groups, outs, *per_axis(1, 4))
    else:
        function, weight = CONVS[rank], torch.randn(outs * groups, ins, *per_axis(1, 3))
    bias = torch.randn(outs * groups) if draw(st.booleans()) else None
    try:
        assume(function(x, weight, bias, groups=groups, **options).numel())
    except RuntimeError:
        assume(False)
    return lambda x: function(x, weight, bias, groups=groups, **options), x


@settings(max_examples=12)
@given(st.lists(convolutions(), min_size=4, max_size=4))
def test_sweep(cases):
    functions, inputs = zip(*cases, strict=True)
    check(lambda *xs: [f(x) for f, x in zip(functions, xs, strict=True)], inputs, max_error=1e-5)


def test_weights_that_are_inputs():
    def model(x, weight, bias):
        return (
            F.conv2d(x, weight, bias, padding=1),
            F.conv_transpose2d(x, weight, bias, stride=2, dilation=2, output_padding=1),
        )

    check(model, (dynamic_input(2), torch.randn(4, 4, 3, 2), torch.randn(4)))


@pytest.mark.parametrize("scale", [1.0, 1e30, 1e-25])
def test_float32_is_really_float32(scale, record_property):
    layers = Each(
        [
            nn.Conv2d(256, 64, 3, padding=1, bias=False),
            nn.Conv2d(256, 256, 3, groups=256, bias=False),
            nn.Conv2d(256, 256, 3, groups=32, bias=False),
            nn.ConvTranspose2d(256, 16, 3, stride=2, bias=False),
        ]
    )
    x = torch.randn(2, 256, 14, 14) * scale
    actual = check(layers, (x,))(x)
    with torch.no_grad():
        expected = layers.double()(x.double())
    pairs = zip(actual, expected, strict=True)
    record_property("error", [float((a - e).abs().max() / e.abs().max()) for a, e in pairs])
    assert_matches([each.double() for each in actual], expected, max_error=1e-5)


@pytest.mark.parametrize("layer", [nn.Conv2d(1024, 32, 3), nn.Linear(25088, 32)], ids=str)
def test_long_sums_stay_float32(layer, record_property):
    x = torch.randn(2, 1024, 7, 7) if isinstance(layer, nn.Conv2d) else torch.randn(8, 25088)
    actual = check(layer, (x,))(x).double()
    with torch.no_grad():
        expected = copy.deepcopy(layer).double()(x.double())
    record_property("error", float((actual - expected).abs().max() / expected.abs().max()))
    assert_matches(actual, expected, max_error=1e-5)


def test_tf32_is_what_the_split_avoids():
    conv, x = nn.Conv2d(64, 64, 3), torch.randn(2, 64, 14, 14)
    with pytest.raises(AssertionError, match="differs"):
        check(conv, (x,), precision="tf32", max_error=1e-5)


def test_infinity_and_nan_stay_where_they_are():
    x = torch.randn(1, 8, 9, 9)
    x[0, 0, 0, 0], x[0, 1, 4, 4], x[0, 2, 8, 8] = torch.inf, -torch.inf, torch.nan
    transposed = [
        nn.ConvTranspose2d(8, 2, 3, stride=2, padding=1, output_padding=1),
        nn.ConvTranspose2d(8, 2, 2, stride=3),
        nn.ConvTranspose2d(8, 2, 3, stride=(2, 3), dilation=2),
    ]
    check(Each([nn.Conv2d(8, 8, 3), *transposed]), (x,))
