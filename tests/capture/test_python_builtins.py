"""`max`, `min` and `math.pow` give Python's results, which export's stand-ins do not."""

import builtins
import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import poros_py as poros

ROWS = poros.Input(min=(2, 3), max=(9, 3))
EXTREMES = {
    "two tensors": lambda pick, x: pick(x[0], x[1]),
    "a number first": lambda pick, x: pick(0.5, x[0]),
    "a number last": lambda pick, x: pick(x[0], 0.5),
    "three": lambda pick, x: pick(x[0], 0.5, x[2]),
    "a generator": lambda pick, x: pick(2 * each for each in x),
    "one tensor": lambda pick, x: pick(x),
}


@pytest.mark.parametrize("name", EXTREMES)
def test_a_nan_wins_only_if_it_comes_first(name):
    def model(x):
        return torch.stack([x.new_ones(()) * EXTREMES[name](pick, x) for pick in (max, min)])

    compiled = poros.compile(model, (torch.randn(3),), fallback=False)
    for values in itertools.product((-1.0, 2.0, math.nan), repeat=3):
        assert_close(compiled(x := torch.tensor(values)), model(x), equal_nan=True)


def test_the_extremes_of_a_tensor_of_dynamic_length():
    def model(x):
        return x[:, 0].long() * max(x[:, 1].long()), x - min(x[:, :1])

    compiled = poros.compile(model, (ROWS,), fallback=False)
    assert len(compiled.report.engines) == 1
    assert_close(compiled(x := 9 * torch.randn(7, 3)), model(x))


def test_the_largest_of_constant_lengths_is_a_size():
    def model(x, lengths):
        return x[:, : max(lengths)] + min(len(x), 4, 7) + max([], default=3)

    lengths = torch.tensor([1, 2])
    compiled = poros.compile(model, (ROWS, poros.Input(constant=lengths)), fallback=False)
    assert_close(compiled(x := torch.randn(7, 3), lengths), model(x, lengths))


def test_a_power_is_a_float():
    def model(x):
        ints, rows = x.long(), x.shape[0]
        powers = math.pow(2, 3), math.pow(10, 30), math.pow(rows, 2), math.pow(ints[0, 0], 2)
        square = x[:, :1] * x[:, 0]
        return *(ints * each for each in powers), square.reshape(int(math.pow(rows, 2)))

    originals = max, min, math.pow
    compiled = poros.compile(model, (ROWS,), fallback=False)
    assert (builtins.max, builtins.min, math.pow) == originals
    assert_close(compiled(x := 9 * torch.randn(7, 3)), model(x))
