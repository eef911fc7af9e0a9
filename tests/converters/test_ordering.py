import math

import pytest
import torch

import poros_py as poros
from poros_py import Input
from poros_py.testing import check

INF, NAN = math.inf, math.nan
HIGHEST = torch.finfo(torch.float32).max


def sorts(x):
    return [
        x.sort(dim=dim, descending=down, stable=True) for dim in (0, -1) for down in (False, True)
    ]


def test_ties_nans_and_infinities():
    def order(x):
        middles = x.median(1), x.nanmedian(1).values, x.median(), x.nanmedian()
        return sorts(x), middles, x.topk(3).values, x.kthvalue(4).values

    x = [[1, 3, 3, 1, -0.0, 0], [NAN, INF, HIGHEST, NAN, -INF, -HIGHEST], [NAN] * 6]
    check(order, (torch.tensor(x),), atol=0)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.bfloat16])
def test_other_dtypes(dtype):
    x = torch.randint(3, (4, 9))
    x = x + 2**60 if dtype == torch.int64 else x.to(dtype)
    check(lambda x: (sorts(x), x.mode(1).values), (x,), atol=0)


def test_ranges_from_size_one():
    def order(x):
        count = torch.sym_min(x.shape[1], 3)
        return sorts(x), x.median(1), x[0].topk(count), x.topk(1, 0, largest=False)

    check(order, (Input(min=(1, 1), opt=(3, 4), max=(5, 40)),), atol=0)


def test_longer_than_tensorrts_top_k():
    def order(x):
        return x.sort(stable=True), x.long().sort(descending=True, stable=True)

    x = torch.randint(-50, 50, (2, 5000)).float()
    check(order, (Input(min=(2, 2), max=(2, 8001), example=x),), atol=0)


def test_too_long_to_sort_falls_back():
    (fallback,) = poros.compile(
        lambda x: x.sort().values, (torch.randn(2**18 + 1),)
    ).report.fallbacks
    assert "sorts up to 262145 elements" in fallback.reason


def test_quantiles_and_covariances():
    def describe(x, q, weights):
        ways = ("linear", "lower", "higher", "nearest", "midpoint")
        levels = [x.nanquantile(q, 1, interpolation=way) for way in ways], x.quantile(0.3, 1, True)
        return levels, x[1:].cov(fweights=weights, aweights=weights / 3), x[1:].corrcoef()

    x = torch.randn(3, 8)
    x[0, 2] = NAN
    check(describe, (x, torch.tensor([0, 0.3, 0.5, 1]), torch.randint(1, 4, (8,))))


def test_histograms_count_both_ends_and_skip_the_rest():
    def count(x):
        edges = torch.tensor([0.0, 1, 3, 4])
        return x.histc(4, 0, 4), x[:-1].histc(3), x.histogram(edges, weight=x.nan_to_num())

    check(count, (torch.tensor([-1, 0, 0.5, 1, 1, 3, 4, 5, NAN]),))
