"""Writes that are taken out of a trace without a second one."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import poros_py as poros
from poros_py.capture import tracing
from poros_py.testing import assert_matches, check

PARTS = st.lists(
    st.sampled_from([0, -1, slice(None), slice(1, None), slice(None, -1), slice(0, None, 2)]),
    max_size=2,
).map(tuple)
STEPS = {
    "fill": lambda held, part: held[-1][part].fill_(len(held)),
    "scale": lambda held, part: held[0][part].mul_(-2),
    "set": lambda held, part: held[0].__setitem__(part, held[-1].sum() / 8),
    "keep a view": lambda held, part: held.append(held[0][part[:1]][None]),
    "keep a copy": lambda held, part: held.append(held[0] + 1),
    "keep what was written": lambda held, part: held.append(held[0][part].add_(3)[None, None]),
}


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), PARTS), min_size=2, max_size=5))
def test_any_order_of_writes_and_reads(steps):
    def model(x):
        held = [x * 2]
        for name, part in steps:
            STEPS[name](held, part)
        return [*(each + 1 for each in held), x + 1]

    check(model, (torch.randn(3, 4, 5),))


def test_setting_slices_needs_one_trace(monkeypatch):
    def model(x):
        y = x.relu()
        y[:, 1:3] = x[:, :2]
        y[-1, ::2] *= y[0, 0].clone()
        return y.add_(1)

    monkeypatch.delattr(tracing, "retraced")
    check(model, (poros.Input(min=(1, 5), max=(4, 5)),))


def through_an_expansion(x):
    rows = (x[0] + 1).expand(3, 4)
    rows[0] = 7
    return rows + x


def transposing_a_part(x):
    y = x + 1
    y[:2, :2].t_()
    return y


@pytest.mark.parametrize("model", [through_an_expansion, transposing_a_part])
def test_a_write_that_is_not_the_setting_of_a_slice(model):
    check(model, (torch.randn(3, 4),))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: (x + 1).lt_(2) + (x + 1).ge_(0),
        lambda x: (x + 1).logical_not_() + (x > 0),
        lambda x: (x * 4).int().cumsum_(0),
        lambda x: x.half().multiply_(x),
    ],
)
def test_a_write_in_pytorch_keeps_its_dtype(model):
    ops = ["aten.lt", "aten.ge", "aten.logical_not", "aten.add", "aten.cumsum", "aten.multiply"]
    x = torch.randn(3, 4)
    assert_matches(poros.compile(model, (x,), torch_ops=ops, verify=False)(x), model(x))
