"""Ints that vary, ranges from 0, and keywords at their defaults."""

import copy

import numpy
import pytest
import torch
from torch.testing import assert_close

import poros_py as poros
from poros_py import Input, PorosError


def appended(cache, new, at):
    return torch.cat([cache[:at], new]).sum(0) * (at + 1), at + 1


@pytest.fixture(scope="module")
def compiled():
    inputs = torch.randn(8, 2), torch.randn(1, 2), Input(min=0, opt=3, max=8)
    return poros.compile(appended, inputs, fallback=False)


def test_a_position_that_is_an_int(compiled):
    cache, new = torch.randn(8, 2), torch.randn(1, 2)
    for model in (compiled, copy.deepcopy(compiled)):
        for at in [*range(9), numpy.int64(5)]:
            assert_close(model(cache, new, at=at), appended(cache, new, int(at)))


@pytest.mark.parametrize(
    ("at", "message"),
    [
        (9, "at is 9 but was compiled for the range 0 to 8"),
        (-1, "at is -1 but"),
        (2.0, "at is a float; pass an int"),
        (True, "at is a bool"),
        (torch.tensor(2), "at is a Tensor"),
    ],
)
def test_another_number_is_refused(compiled, at, message):
    with pytest.raises(PorosError, match=message):
        compiled(torch.randn(8, 2), torch.randn(1, 2), at)


@pytest.mark.slow
def test_an_int_that_may_be_negative_and_chooses_a_path():
    def shifted(x, by):
        return x.roll(1) * by if by < 0 else x + by

    x = torch.randn(4)
    compiled = poros.compile(shifted, (x, Input(min=-3, max=3)), fallback=False)
    for by in range(-3, 4):
        assert_close(compiled(x, by), shifted(x, by))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"opt": 9}, "give ints in order"),
        ({"max": 2**40}, "lower max"),
        ({"dtype": torch.int32}, "no dtype or example"),
        ({"names": {0: "n"}}, "give one name"),
        ({"min": -1, "names": "n"}, "a min from 0 up"),
    ],
)
def test_a_bad_range_of_ints(arguments, message):
    with pytest.raises(PorosError, match=message):
        Input(**{"min": 0, "max": 4, **arguments})


def test_a_batch_that_may_be_empty():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.ReLU())
    compiled = poros.compile(model, (Input(min=(0, 3), max=(4, 3)),), fallback=False)
    for x in (torch.randn(n, 3) for n in range(5)):
        assert_close(compiled(x), model(x))


def test_a_default_may_be_passed_or_left_out():
    def model(x, mask=None, *, return_dict=True, scale=1):
        x = x * scale if mask is None else x * mask
        return {"x": x} if return_dict else (x,)

    x = torch.randn(3)
    compiled = copy.deepcopy(poros.compile(model, (x,), kwargs={"return_dict": True, "scale": 2}))
    for kwargs in ({}, {"mask": None}, {"return_dict": True, "mask": None}):
        assert_close(compiled(x, scale=2, **kwargs), {"x": x * 2})
    with pytest.raises(PorosError, match="scale was compiled in as 2 but is now 1"):
        compiled(x)
    with pytest.raises(PorosError, match=r"got 3 \(x, mask, scale\)"):
        compiled(x, mask=x, scale=2)
