"""Paddle's own TensorRT tests, at their tolerances: one engine each, and no fallback."""

import pickle

import pytest

from graphs.paddle import convolutions, grid_samples, slices, squeezes
from poros_py.testing.paddle import assert_matches_paddle, check_paddle, record

TOLERANCES = {"fp32": {"rtol": 1e-5, "atol": 1e-5}, "fp16": {"max_error": 1e-3}}
both_precisions = pytest.mark.parametrize("precision", TOLERANCES)


def over(*cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def check_one_engine(case, precision="fp32"):
    compiled = check_paddle(case, precision, **TOLERANCES[precision])
    assert (len(compiled.report.engines), compiled.report.fallbacks) == (1, [])
    return compiled


def test_the_suites_are_whole():
    suites = (convolutions, slices, grid_samples, squeezes)
    assert [len(suite.CASES) for suite in suites] == [19, 8, 4, 4]


@both_precisions
@over(*convolutions.CASES)
def test_convolution(case, precision):
    compiled = check_one_engine(case, precision)
    (x,) = record(case).runs[-1].inputs
    assert compiled(x).shape == (len(x), *convolutions.SHAPES[case.name])


@both_precisions
@over(*convolutions.AS_MEANT)
def test_convolution_with_the_arguments_that_paddles_test_drops(case, precision):
    check_one_engine(case, precision)


@pytest.mark.parametrize("name", slices.CASES)
def test_slice(name):
    case, precision, is_reloaded = slices.CASES[name]
    assert case.inputs[0].unique().numel() > 40
    compiled = check_one_engine(case, precision)
    if is_reloaded:
        reloaded = pickle.loads(pickle.dumps(compiled))
        del compiled
        assert_matches_paddle(reloaded, record(case), **TOLERANCES[precision])


@both_precisions
@over(*grid_samples.CASES, *grid_samples.BEYOND)
def test_grid_sample(case, precision):
    check_one_engine(case, precision)
    assert any(run.inputs[1].abs().max() > 1 for run in record(case).runs)


@over(*squeezes.CASES)
def test_squeeze(case):
    assert check_one_engine(case)(*case.inputs).shape == squeezes.SHAPES[case.name]
