import pytest
import torch

from graphs.torchscript import layers, resizes
from poros_py.frontends.torchscript import load_ir
from poros_py.testing import check, ir_for

CASES = [
    *resizes.POROS,
    *resizes.DISAGREEING_SCALES,
    *resizes.OTHERS,
    *layers.CONVOLUTIONS,
    *layers.SLICES,
    *layers.SQUEEZES,
    *layers.GRID_SAMPLES,
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_engine_matches_torchscript(case):
    check(case.ir, case.inputs, max_error=case.max_error)


def test_the_poros_suite_is_whole():
    assert len({case.ir for case in resizes.POROS}) == 20
    assert {case.max_error for case in resizes.POROS} == {2e-6}


@pytest.mark.parametrize("case", resizes.DISAGREEING_SCALES, ids=lambda case: case.name)
def test_ignoring_the_scales_would_show(case):
    unscaled = [None if isinstance(each, float) else each for each in case.arguments]
    right = load_ir(case.ir).reference(*case.inputs)
    wrong = load_ir(ir_for(case.op, *unscaled)).reference(*case.inputs)
    assert torch.dist(right, wrong, torch.inf) > 0.1
