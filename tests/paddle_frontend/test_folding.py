"""Arithmetic on symbolic sizes must give what float32 and int64 tensors would, for every size."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from poros_py.frontends.paddle.registry import FOLDS, NotFoldable
from poros_py.frontends.paddle.values import Known, Ratio

SIZES = np.arange(1, 4097)
CONSTANTS = st.builds(lambda p, q: float(np.float32(p / q)), st.integers(1, 12), st.integers(1, 12))
IN_NUMPY = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "floor": lambda x, _: np.floor(x),
    "ceil": lambda x, _: np.ceil(x),
}


def folded(steps):
    """An array of all sizes stands in for a symbolic one."""
    value = Known.of([Ratio(SIZES, 1)], (), torch.float32)
    for op, constant in steps:
        operands = [value, Known.of([constant], (), torch.float32)]
        value = FOLDS[f"pd_op.{op}"](operands[: 1 if op in ("floor", "ceil") else 2], {}, None)
    (ratio,) = value.items
    return ratio.numerator, ratio.denominator


@settings(max_examples=600, derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(list(IN_NUMPY)), CONSTANTS), min_size=1, max_size=3))
def test_a_folded_float_rounds_to_the_sizes_that_float32_gives(steps):
    expected = SIZES.astype(np.float32)
    for op, constant in steps:
        expected = IN_NUMPY[op](expected, np.float32(constant))
    try:
        numerator, denominator = folded(steps)
    except NotFoldable:
        return
    assert np.array_equal(numerator // denominator, np.floor(expected))
    assert np.array_equal(-(-numerator // denominator), np.ceil(expected))


@pytest.mark.parametrize("factor", [0.5, 1.5, 1 / 3, 0.1, 0.7])
def test_usual_factors_fold(factor):
    numerator, denominator = folded([("multiply", factor)])
    assert np.allclose(numerator / denominator, SIZES * factor)
