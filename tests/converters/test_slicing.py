import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import poros_py as poros
from poros_py.testing import assert_matches, check

EXACT = {"atol": 0}

BOUNDS = st.none() | st.integers(-12, 12) | st.sampled_from([sys.maxsize, -sys.maxsize, 2**31])
SLICES = st.builds(slice, BOUNDS, BOUNDS, st.integers(1, 4) | st.sampled_from([11, 2**40]))


def sliced(x, dim, span):
    return torch.ops.aten.slice(x, dim, span.start, span.stop, span.step)


def written(x, dim, span):
    source = -sliced(x, dim, span)
    return torch.slice_scatter(x, source, dim, span.start, span.stop, span.step)


@settings(max_examples=6)
@given(st.lists(st.tuples(st.integers(-3, 2), SLICES), min_size=20, max_size=20))
def test_any_slice_of_a_fixed_shape(cases):
    def model(x):
        return [-x, *(op(x, *case) for case in cases for op in (sliced, written))]

    check(model, (torch.randn(7, 1, 10),), **EXACT)


def sweep_a_range(span, low, high):
    def model(x):
        return -x, sliced(x, 1, span), written(x, 1, span)

    spec = poros.Input(min=(2, low), opt=(2, (low + high) // 2), max=(2, high))
    compiled = poros.compile(model, (spec,), verify=False)
    for length in range(low, high + 1):
        x = torch.randn(2, length)
        assert_matches(compiled(x), model(x), **EXACT)
    if all(range(length)[span] for length in range(low, high + 1)):
        assert not compiled.report.fallbacks


@settings(max_examples=8)
@given(SLICES, st.integers(1, 6), st.integers(7, 14))
def test_any_slice_at_every_size_of_a_range(span, low, high):
    sweep_a_range(span, low, high)


@pytest.mark.slow
@settings(max_examples=150)
@given(SLICES, st.integers(1, 6), st.integers(7, 14))
def test_many_more_slices_of_a_range(span, low, high):
    sweep_a_range(span, low, high)


def test_an_end_that_only_some_sizes_reach():
    spec = poros.Input(min=(2, 2), opt=(2, 64), max=(2, 128))
    compiled = check(lambda x: x[:, :100] * 2, (spec,), **EXACT)
    for length in (99, 100, 101, 120):
        x = torch.randn(2, length)
        assert_matches(compiled(x), x[:, :100] * 2, **EXACT)


def test_a_table_cut_to_the_length_of_the_input():
    table = torch.randn(1, 32, 8)

    def model(x):
        return x + table[:, : x.shape[1]], x + table[:, -x.shape[1] :], table[:, x.shape[1] - 4]

    spec = poros.Input(min=(1, 2, 8), opt=(2, 5, 8), max=(4, 31, 8))
    compiled = check(model, (spec,), **EXACT)
    x = torch.randn(3, 9, 8)
    assert_matches(compiled(x), model(x), **EXACT)


def test_splitting_over_a_range():
    def model(x):
        length = x.shape[2]
        return (
            x.split(4, 1),
            x.split([1, 0, 5], -2)[::2],
            x.split([1, length - 1], 2),
            x.chunk(4, 1),
            x.chunk(2, 2),
            x.tensor_split(4, 1),
            x.unbind(1)[3:5],
            x.narrow(2, -2, 2),
            x.narrow(2, 1, length // 2),
            x[:, -1, length // 2],
        )

    check(model, (poros.Input(min=(1, 6, 4), opt=(2, 6, 5), max=(3, 6, 9)),), **EXACT)


def test_a_split_with_an_empty_piece():
    check(lambda x: x.split([2, 0, 1], 1), (torch.randn(2, 3),), **EXACT)


@pytest.mark.parametrize("dynamic", [False, True])
def test_writes_through_views(dynamic):
    def model(x):
        y = x[..., :4] * 2
        y[:, 2:] *= 3
        y[0] = 7
        y[:, -1, ::2] = x[:, 0, :2]
        y[:, 1, 1] = (x[:, 0, 0] > 0).long()
        y.transpose(0, 2)[1].add_(1)
        y.diagonal(1, 1, 2).neg_()
        y.view(-1)[1::3] = 0.5
        y.chunk(2, 2)[1].mul_(2)
        y[:, :0] = 9
        return y

    spec = poros.Input(min=(1, 4, 5), opt=(2, 5, 5), max=(3, 7, 5))
    check(model, (spec if dynamic else torch.randn(1, 4, 5),), **EXACT)


def test_an_empty_piece_that_nothing_reads():
    def model(x):
        return torch.tensor_split(x, [x.shape[1]], dim=1)[0] + 1

    check(model, (poros.Input(min=(1, 2, 3), max=(4, 6, 3)),))
