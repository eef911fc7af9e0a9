import math

import pytest
import torch
from torch.testing import assert_close

import poros_py as poros
from poros_py.testing import check

LENGTH = poros.Input(min=(2, 2, 3), opt=(2, 13, 3), max=(4, 40, 3))


def padded(x):
    batch, extra = x.shape[0], -x.shape[1] % 8
    after = torch.cat([x, x.new_zeros(batch, extra, 3)], 1)
    before = torch.cat([x.new_full((batch, extra, 3), -math.inf), x], dim=-2)
    mask = torch.cat([x[..., 0] > 0, x.new_ones(batch, extra, dtype=torch.bool)], -1)
    return after, before, mask


def test_a_cat_with_filler_that_may_be_empty():
    compiled = check(padded, (LENGTH,))
    for length in (7, 8, 9, 16):
        assert_close(compiled(x := torch.randn(3, length, 3)), padded(x))


def test_torch_ops_still_names_the_cat():
    compiled = poros.compile(padded, (LENGTH,), torch_ops=["aten.cat"])
    assert len({x.source for x in compiled.report.fallbacks if "torch_ops" in x.reason}) == 3


@pytest.mark.parametrize("left", [0, 2])
def test_filler_on_both_sides(left):
    def model(x):
        rows, length = x.shape
        same = [x.new_zeros(rows, left), x, x.new_zeros(rows, -length % 4)]
        return torch.cat(same, 1), torch.cat([x.new_ones(rows, 1), x, x.new_zeros(rows, 2)], 1)

    inputs = (poros.Input(min=(2, 2), opt=(2, 7), max=(3, 12)),)
    compiled = poros.compile(model, inputs, fallback=False)
    for length in (2, 4, 7, 8):
        assert_close(compiled(x := torch.randn(3, length)), model(x))
