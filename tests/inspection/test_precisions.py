"""One model in two precisions."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import poros_py as poros
from graphs.paddle.samples import normal

X, W = normal(16, 32), normal(32, 32, seed=1) / 6


def in_fp16(model, x=X, precision="fp16"):
    return poros.diff(model, inputs=(x,), precision=precision)


def test_an_accurate_model_shows_its_rounding_and_no_divergence():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.Conv2d(8, 8, 1))
    model[1].running_mean.fill_(0.5)
    diff = in_fp16(model.eval(), normal(1, 3, 12, 12))
    assert diff.matches and diff.first_divergence is None
    assert [row.a for row in diff.values.rows] == ["conv2d, batch_norm", "gelu", "conv2d"]
    assert all(5e-5 < row.error < 2e-3 for row in diff.values.rows)
    assert (diff.a.precision, diff.b.precision) == ("tf32", "fp16")


def test_overflow_is_blamed_on_the_op_that_overflows_alone():
    def model(x):
        large = F.linear(x @ W * 300, W * 300)
        return (large / 6e4).tanh() @ W

    diff = in_fp16(model)
    (found,) = diff.divergences
    assert not diff.matches and found.a.op == "aten.linear.default"
    assert "overflow" in found.cause and "65504" in found.cause and "large =" in found.a.location
    assert in_fp16(lambda x: F.linear(x @ W * 300, W * 300), precision="bf16").divergences == []


def test_cancellation_is_blamed_on_the_op_that_magnifies_the_rounding():
    diff = in_fp16(lambda x: F.layer_norm(x @ W + 500, [32]) @ W)
    assert not diff.matches and "magnifies" in diff.first_divergence.cause
    assert diff.first_divergence.a.op == "aten.layer_norm.default"


def test_an_error_that_only_builds_up_is_shown_where_it_grows_most():
    def model(x):
        for _ in range(8):
            x = (x @ W * 3).sin()
        return x

    diff = in_fp16(model)
    assert not diff.matches and "grows most" in diff.first_divergence.cause
    assert diff.values.rows[-1].accumulated > 10 * max(row.error for row in diff.values.rows)


def test_one_model_needs_a_half_precision():
    with pytest.raises(poros.PorosError, match="second model"):
        poros.diff(torch.relu, inputs=(X,))
    with pytest.raises(poros.PorosError, match="inputs="):
        poros.diff(torch.relu, (X,), precision="fp16")
