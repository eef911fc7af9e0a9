import pytest
import torch
from softcap import converters, softcap

import poros_py as poros
from poros_py.testing import check, check_converter


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_it_converts_over_a_range(dtype):
    rows = poros.Input(min=(1, 8), opt=(4, 8), max=(16, 8), dtype=dtype)
    check(lambda x: softcap(x, 0.5), (rows,), converters=[converters.softcap])


def test_the_hard_cases():
    print(check_converter(converters.softcap, (torch.randn(2, 3, 4), 0.5)))


def test_a_cap_of_zero_falls_back():
    fast = poros.compile(lambda x: softcap(x, 0.0), (torch.randn(4),))
    assert "divides by zero" in fast.report.fallbacks[0].reason
