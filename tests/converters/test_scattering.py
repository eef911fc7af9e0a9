import math

import pytest
import torch
import torch.nn.functional as F

import poros_py as poros
from poros_py.converters import scatter_duplicates
from poros_py.testing import assert_matches, check

REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")
REPEATED = torch.tensor([[0, 2, 0], [0, 2, 1], [3, 2, 0], [0, 2, 1], [3, 0, 0]])


def overwritten(x, index, source):
    rows = index[:, 0]
    return (
        x.scatter(0, index, source),
        x.scatter(0, index[:4, :2], source),
        x.scatter(0, index, 3),
        x.index_copy(0, rows, source),
        x.index_fill(0, rows - 4, 5),
        x.index_put((rows - 4, index[:, 2]), source[:, 1]),
        x.put(index - 2, source),
    )


@pytest.mark.parametrize("search", ["by comparing", "by halving"])
def test_the_last_write_wins(search, monkeypatch):
    """On a GPU PyTorch leaves this open, so the oracle runs on the CPU."""
    if search == "by halving":
        monkeypatch.setattr(scatter_duplicates, "_FEW_PAIRS", 0)
    spec = poros.Input(min=(4, 3), opt=(5, 3), max=(9, 3))
    source = torch.randn(5, 3)
    compiled = poros.compile(overwritten, (spec, REPEATED, source), fallback=False, verify=False)
    for rows in (4, 9):
        inputs = (torch.randn(rows, 3), REPEATED, source)
        assert_matches(compiled(*inputs), overwritten(*inputs), atol=0)


def test_overwriting_has_no_limit():
    x, order = torch.randn(2, 20_000), torch.stack([torch.randperm(20_000)] * 2)
    check(lambda x, order: (x > 0).scatter(1, order, x < 0.5), (x, order), atol=0)


def reduced(x, index, source):
    return [
        x.scatter_reduce(0, index, source, how, include_self=include_self)
        for how in REDUCTIONS
        for include_self in (True, False)
    ]


def test_a_nan_or_an_infinity_reaches_its_own_place_alone():
    x, source = torch.randn(5, 3), torch.randn(5, 3)
    source[0, 0], source[1, 1], source[2, 2], x[1, 2] = math.nan, math.inf, -math.inf, math.nan
    check(reduced, (x, REPEATED, source))


def test_reductions_of_large_integers_are_exact():
    x, source = torch.randint(-9, 9, (5, 3)), torch.randint(-9, 9, (5, 3))
    source[2, 0], source[4, 0], x[3, 0] = 2**60 + 1, -1, 1
    check(reduced, (x, REPEATED, source))


def test_a_sum_of_halves_does_not_overflow_on_the_way():
    source = torch.tensor([60000.0, 60000.0, -60000.0]).half()
    x, index = torch.zeros(2).half(), torch.zeros(3, dtype=torch.int64)
    compiled = poros.compile(
        lambda *each: torch.index_add(each[0], 0, *each[1:]), (x, index, source), verify=False
    )
    assert compiled(x, index, source).tolist() == [60000, 0]


def test_accumulating_over_a_range():
    fixed = torch.tensor([3, 0, 3, 3, 1])

    def model(x, index, source):
        flags = (x > 0).scatter_add(0, index, source > 1)
        return (
            flags,
            x.index_add(0, index[:, 0], source, alpha=-2),
            x.index_reduce(0, index[:, 1], source, "amax", include_self=False),
            x.index_put((index - 4, index[:1] % 3), source, accumulate=True),
            x.index_add(0, fixed, source[:1].expand(5, 3)),
        )

    index = poros.Input(min=(1, 3), max=(8, 3), example=REPEATED, names={0: "count"})
    source = poros.Input(min=(1, 3), opt=(5, 3), max=(8, 3), names={0: "count"})
    check(model, (torch.randn(4, 3), index, source))


def test_a_large_reduction_falls_back_unless_its_index_is_a_constant():
    x, index = torch.randn(9000), torch.randint(9000, (9000,))
    check(lambda x: x.index_add(0, index, x), (x,))
    (fallback,) = poros.compile(lambda x, i: x.index_add(0, i, x), (x, index)).report.fallbacks
    assert f"{scatter_duplicates.MAX_PAIRS} are allowed" in fallback.reason


def test_assigning_by_index():
    def model(x, rows, columns):
        results = [x.clone() for _ in range(5)]
        results[0][:, rows, :, columns] = x[0, 0, :, 0]
        results[1][:, rows, columns] = x[:, :1, :1]
        results[2][rows] = 4
        results[3][..., [0, -1]] = x[None, :1, ..., :2]
        results[4][:, columns] += 1
        return results

    spec = poros.Input(min=(2, 2, 2, 3), opt=(2, 3, 4, 5), max=(4, 4, 4, 6))
    check(model, (spec, torch.tensor([[0], [-1]]), torch.tensor([-2, -1])), atol=0)


def test_assigning_by_mask():
    def model(x):
        results = [x.clone() for _ in range(5)]
        results[0][x > 0] = -math.inf
        results[1][x[:, 0, 0] > 0] = x[0]
        results[2][:, x[0] > 0] = x[:, :1, 0]
        results[3][:, :, torch.tensor([True, False, True])] = x[..., :2]
        results[4].index_put_((x < 0,), torch.tensor(2.0), accumulate=True)
        return *results, x.masked_scatter(x[0] > 0, x.flip(1))

    check(model, (poros.Input(min=(1, 1, 3), opt=(2, 4, 3), max=(3, 5, 3)),), atol=0)


def test_unpooling_over_a_range():
    def model(x):
        pooled, indices = F.max_pool2d(x, 2, return_indices=True)
        return F.max_unpool2d(pooled, indices, 2)

    check(model, (poros.Input(min=(1, 2, 4, 4), opt=(2, 2, 6, 8), max=(2, 2, 64, 64)),), atol=0)
