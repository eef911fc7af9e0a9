import math

import pytest
import torch
from torch.nn import functional as F

import poros_py as poros
from poros_py import Input
from poros_py.testing import assert_matches, check

INF, NAN = math.inf, math.nan
AWKWARD = torch.tensor(
    [
        [1, 3, 3, 1, 2],
        [2, NAN, INF, NAN, 0],
        [-INF, -INF, -INF, -INF, -INF],
        [INF, 0, -INF, INF, 0],
    ]
)


def extremes(x):
    along = [(x.max(d), x.min(d, True), x.argmax(d), x.argmin(d), x.amax(d)) for d in (0, -1)]
    return along, x.max(), x.argmin(), x.cummax(-1), x.cummin(0)


def sums(x):
    # Beside an infinity, whether PyTorch's `std_mean` gives a NaN mean depends on the order.
    finite = x.masked_fill(x.isinf(), 1.0)
    moments = x.mean(-1), x.var(-1, correction=0), x.std(0), torch.std_mean(finite, 0, correction=0)
    norms = [torch.linalg.vector_norm(x, order, -1) for order in (0, 1, 2, 3.5, -1, INF, -INF)]
    running = x.cumsum(-1), x.cumprod(0), x.logcumsumexp(-1)
    return x.sum(), x.nansum(-1), x.prod(-1), x.logsumexp(-1), moments, norms, running


def test_ties_nans_and_infinities():
    check(lambda x: (extremes(x), sums(x), x.any(1), x.all(), x.count_nonzero(0)), (AWKWARD,))


def test_no_axes():
    check(lambda x: (extremes(x), sums(x)), (torch.tensor(-1.5),))


def test_ranges_from_size_one():
    def reduce(x):
        return extremes(x), sums(x), x.var(-1), (x > 0).sum(0)

    check(reduce, (Input(min=(1, 1), opt=(3, 4), max=(5, 19)),))


def test_integers_and_bools_are_exact():
    def reduce(x, mask):
        of_mask = mask.sum(1), mask.cumsum(1), mask.max(1), mask.sum(0, dtype=torch.bool)
        return extremes(x), x.sum(1), x.cumsum(1), x[1].prod(), x[1].cumprod(0), of_mask

    x = torch.tensor([[2**60, 2**60 + 1, 2**60 + 1], [-(2**20) - 1, 2**20 + 1, 2**20 + 3]])
    check(reduce, (x, torch.tensor([[False, True, True], [False, False, False]])))


def test_variance_far_from_zero():
    check(lambda x: (x.var(), x.std(0)), (torch.randn(50, 3) + 1000,))


def statistics(x):
    scaled = F.normalize(x), F.cosine_similarity(x, x.flip(0))
    return x.mean(1), x.std(1), x.var(), x.norm(dim=1), x.logsumexp(1), scaled


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_accumulate_in_float32(dtype):
    x = (torch.randn(2, 4096) * 100 + 300).to(dtype)
    check(lambda x: (statistics(x), (x / 64).cumsum(1), x.sum(dtype=torch.float32)), (x,))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_reduced_precision_does_not_overflow(precision):
    def reduce(x, weight):
        y = F.linear(x, weight)
        return (
            statistics(y),
            y.sum(),
            y.cumsum(1),
            y.square().mean(),
            y.nanmean(),
            torch.trapezoid(y),
        )

    check(reduce, (torch.rand(2, 8) * 100, torch.rand(4096, 8) * 10), precision=precision)


def test_an_axis_of_one_after_a_roll():
    def reductions(x):
        steps = (column := x[:, None]) - column.roll(1, 0)
        return steps.amax(1), steps.sum(1), (column != column.roll(1, 0)).any(1)

    check(reductions, (torch.randint(3, (12,)).float(),))


@pytest.mark.parametrize("length", [2, 5, 6, 7])
def test_a_short_axis_after_a_roll(length):
    def reductions(rows, x):
        steps = x - x.roll(1, 0)
        return (rows != rows.roll(1, 0)).any(1), steps.amin(1), steps.sum(1), steps.softmax(1)

    rows = torch.tensor([1, 1, 2, 2, 3, 1, 1, 2, 2])[:, None].repeat(1, length)
    check(reductions, (rows, torch.randn(9, length)))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float16])
def test_padding_never_wins_a_short_reduction(dtype):
    limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
    x = torch.tensor([[limits.min], [limits.max], [-3], [3]], dtype=dtype).repeat(1, 5)
    check(lambda x: (x.amax(1), x.amin(1)), (x,))


@pytest.mark.parametrize("length", [2, 6, 16])
def test_a_converters_own_fp16_mean_does_not_overflow(length, scratch_registry):
    @poros.converter(torch.ops.aten.mean.dim)
    def mean(net, x, dims, *_, **__):
        return x.mean(dims)

    x = (torch.rand(3, length) * 2e4 + 4e4).half()
    check(lambda x: x.mean(1), (x,), converters=[mean])


@pytest.mark.parametrize(
    "step",
    [
        lambda x, axis: x / (x.sum(axis, keepdim=True) + 1e-6),
        lambda x, axis: x - x.logsumexp(axis, keepdim=True),
        lambda x, axis: x / x.mean(axis, keepdim=True),
        lambda x, axis: (x + x.amin(axis, True)) / x.prod(axis, True) ** 0.2,
    ],
    ids=["sum", "logsumexp", "mean", "amin and prod"],
)
def test_a_long_chain_of_short_reductions_is_one_engine(step):
    def model(x):
        for axis in (-1, -2) * 12:
            x = step(x, axis)
        return x

    example = torch.rand(3, 4, 5) + 0.5
    compiled = check(model, (Input(min=(1, 4, 2), max=(9, 4, 5), example=example),))
    assert len(compiled.report.engines) == 1


@pytest.mark.parametrize("classes", [5, 6])
def test_the_confidence_among_few_classes(classes):
    def model(x):
        return x.softmax(1).amax(1), torch.stack([x.softmax(1).amin(1) for x in x.chunk(2)])

    check(model, (torch.randn(12, classes, 5),))
    check(model, (Input(min=(12, 2, 5), opt=(12, classes, 5), max=(12, 40, 5)),))


@pytest.mark.parametrize("how", ["shapes", "warm_up"])
def test_few_classes_in_a_wide_range_are_right_unverified(how):
    mix = torch.randn(5, 5)

    def model(x):
        return x.softmax(1).amax(1), x @ mix.to(x.device)

    wide = Input(min=(12, 2, 5), opt=(12, 20, 5), max=(12, 40, 5))
    calls = [torch.randn(12, classes, 5) for classes in (5, 6)]
    shapes = [x.shape for x in calls if how == "shapes"]
    compiled = poros.compile(model, (wide,), shapes=shapes, verify=False, fallback=False)
    if how == "warm_up":
        compiled.warm_up(calls[:1] * 30 + calls[1:])
    [engine] = compiled.report.engines
    assert (len(engine.pinned), len(engine.warm)) == ((3, 0) if how == "shapes" else (2, 1))
    assert engine.layers > poros.compile(model, (wide,), verify=False).report.engines[0].layers
    for x in (*calls, torch.randn(12, 9, 5)):
        assert_matches(compiled(x), model(x))


@pytest.mark.parametrize("length", [3, 5, 6])
@pytest.mark.parametrize(
    "first",
    [lambda x: x.softmax(1), lambda x: x.log_softmax(1), lambda x: x / x.abs().sum(1, True)],
    ids=["softmax", "log_softmax", "normalised"],
)
def test_two_short_reductions_in_a_row(first, length):
    seconds = (torch.amin, torch.logsumexp, torch.softmax, torch.var, torch.prod)

    def model(*inputs):
        return [second(first(x) * 2, 1) for second, x in zip(seconds, inputs, strict=True)]

    check(model, tuple(torch.randn(3, length, 5) for _ in seconds))
