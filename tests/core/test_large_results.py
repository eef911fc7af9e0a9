"""Large results are compared on the GPU, with the verdicts that the CPU gives."""

import math

import pytest
import torch

from poros_py.verification.comparison import MIN_ELEMENTS_ON_GPU, errors, excess, mismatches
from poros_py.verification.tolerances import TOLERANCES


@pytest.mark.poros_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.complex64])
@pytest.mark.parametrize("fault", [0.0, 3.0, math.nan, math.inf])
def test_the_gpu_and_the_cpu_agree(dtype, fault):
    expected, limit = torch.randn(2, MIN_ELEMENTS_ON_GPU // 2).to(dtype), TOLERANCES["fp16"]
    actual = expected * 1.001
    actual[1, 5] += fault
    lines = list(mismatches(actual.cuda(), expected, limit))
    assert lines == list(mismatches(actual, expected, limit))
    assert bool(lines) == bool(fault)
    assert excess(actual.cuda(), expected.cuda(), limit) == pytest.approx(
        excess(actual, expected, limit)
    )
    assert errors(actual.cuda(), expected) == pytest.approx(errors(actual, expected), nan_ok=True)
