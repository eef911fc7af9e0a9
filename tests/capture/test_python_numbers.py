"""`int`, `float` and `len` of sizes and of values, and loops over a size."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poros_py as poros

LENGTH = poros.Input(min=(2, 4), opt=(300, 4), max=(500, 4))


def test_a_size_stays_dynamic_through_int_float_and_len():
    def model(x):
        half = int(len(x) * 0.5)
        assert isinstance(half, int) and type(int("3")) is int and len([x]) == 1
        return x[:half].to(int) + sum(x.sum() / float(n) for n in x.shape)

    code = model.__code__
    compiled = poros.compile(model, (LENGTH,), fallback=False)
    assert model.__code__ is code and len(compiled.report.engines) == 1
    assert_close(compiled(x := torch.randn(37, 4)), model(x))


def test_arithmetic_on_a_size():
    def model(x):
        length = x.shape[0]
        whole, rest = divmod(length, 7)
        scaled = x / math.sqrt(length) + x * np.sqrt(length / 2) + divmod(900, length)[1]
        return scaled[: round(length / 3)] * whole + rest * abs(length - 40) / math.sqrt(4)

    sqrt = math.sqrt
    compiled = poros.compile(model, (LENGTH,), fallback=False)
    assert len(compiled.report.engines) == 1
    assert math.sqrt is sqrt and not hasattr(torch.SymInt, "__divmod__")
    for length in (37, 38, 39, 44):
        assert_close(compiled(x := torch.randn(length, 4)), model(x), rtol=1e-5, atol=1e-3)


def test_the_root_of_a_size_with_few_values_is_a_size():
    def model(x):
        side = int(math.sqrt(x.shape[0]))
        return x[: side * side].reshape(side, side, 4).sum(0)

    compiled = poros.compile(model, (poros.Input(min=(8, 4), max=(9, 4)),), fallback=False)
    assert_close(compiled(x := torch.randn(9, 4)), model(x))


def test_len_of_a_size_with_few_values_takes_one_engine():
    def model(x):
        return x.reshape(len(x), 2, 2).sum(1) / len(x)

    compiled = poros.compile(model, (poros.Input(min=(2, 4), max=(6, 4)),))
    assert len(compiled.report.engines) == 1
    assert_close(compiled(x := torch.randn(3, 4)), model(x))


@pytest.mark.slow
def test_len_gives_a_plain_int_where_nothing_else_will_do():
    def model(x):
        return x * len(x).to_bytes()[0]

    compiled = poros.compile(model, (poros.Input(min=(2, 4), max=(3, 4)),))
    for x in (torch.randn(2, 4), torch.randn(3, 4)):
        assert_close(compiled(x), model(x))


@pytest.mark.slow
def test_a_length_regulator():
    head = nn.Linear(4, 2)

    def model(x):
        durations = (x[:, 0].abs() * 2).long()
        return head(
            torch.cat([row.expand(int(n), -1) for row, n in zip(x, durations, strict=True)])
        )

    compiled = poros.compile(model, (torch.randn(3, 4) + 2,))
    assert not [each for each in compiled.report.fallbacks if "linear" in each.op]
    for x in (torch.randn(3, 4) * 3, torch.eye(3, 4), torch.zeros(3, 4)):
        assert_close(compiled(x), model(x))


@pytest.mark.parametrize("rows", [lambda x: (x[n] for n in range(x.shape[0])), iter])
def test_a_loop_over_a_dynamic_size_is_refused_after_short_traces(rows, capsys):
    def model(x):
        total = 0
        for row in rows(x):
            total = (total + row).tanh()
            print("step")
        return total

    with pytest.raises(poros.PorosError, match=r"over 8 graph variants.*poros\.optimize"):
        poros.compile(model, (LENGTH,))
    assert capsys.readouterr().out.count("step") == 2 + 3 + 4


@pytest.mark.slow
def test_a_size_that_is_fixed_to_no_effect_is_still_served():
    def model(x):
        return x * 2 if range(x.shape[0]) else x

    compiled = poros.compile(model, (poros.Input(min=(2,), max=(11,)),))
    assert len(compiled.report.engines) == 1
    assert_close(compiled(x := torch.randn(7)), x * 2)


def test_a_module_that_is_moved_to_where_it_is():
    linear = nn.Linear(4, 2)
    compiled = poros.compile(lambda x: linear.to(x.dtype).float()(x), (x := torch.randn(3, 4),))
    assert_close(compiled(x), linear(x))


def test_what_an_op_asks_only_to_choose_strides_takes_no_second_trace(capsys):
    def model(x):
        print("traced")
        return x.transpose(0, 1).contiguous().relu()

    poros.compile(model, (poros.Input(min=(1, 3), max=(4, 3)),), verify=False)
    assert capsys.readouterr().out.count("traced") == 1
