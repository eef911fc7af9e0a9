import pytest
import torch

import poros_py as poros
from poros_py.testing import check

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool]


@pytest.mark.parametrize("source", [*DTYPES, torch.uint8], ids=str)
def test_between_all_dtypes(source):
    values = torch.tensor([0.0, 0.4, 0.5, 1.5, 2.9, 100.25, 255.0, -0.4, -2.9, -77.5])
    x = (values.abs() if source == torch.uint8 else values).to(source)
    check(lambda x: [x.to(dtype) for dtype in DTYPES], (x,), atol=0)


def test_edges_of_each_type():
    def model(floats, wide):
        return (
            floats.bool(),
            floats.half(),
            floats.bfloat16(),
            wide.bool(),
            wide.int(),
            wide.float(),
        )

    floats = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0, 1e-30, 7e4, 1.00048828125])
    check(model, (floats, torch.tensor([2**32, 2**53 + 1, -(2**31) - 1, 0])), atol=0)


def test_a_round_trip_keeps_its_rounding():
    def model(x):
        return x.half().float(), x.bfloat16().float(), x.int().float(), x.type_as(x.half()) * 1

    check(model, (torch.randn(64) * 10,), atol=0)


def test_a_cast_that_float32_cannot_hold_falls_back():
    compiled = poros.compile(lambda x: x.double(), (torch.tensor([1, 2**40 + 1, -5]),))
    assert "float64" in compiled.report.fallbacks[0].reason
