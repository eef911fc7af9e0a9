import itertools

import pytest
import torch
import torch.nn.functional as F

from poros_py import Input
from poros_py.testing import check

RANKS = pytest.mark.parametrize("rank", [1, 2, 3])
WINDOWS = [(3, 2, 1), (2, 3, 1), (3, 2, 0)]
"""Size, stride and padding. With the second, `ceil_mode` drops a window that is all padding."""


def functional(name, x, rank=None):
    return getattr(F, f"{name}{rank or x.ndim - 2}d")


def max_pools(x, rank=None, **options):
    pool = functional("max_pool", x, rank)
    return [pool(x, *window, ceil_mode=up, **options) for window in WINDOWS for up in (False, True)]


def avg_pools(x, rank=None):
    switches = list(itertools.product((False, True), repeat=2))
    return [
        functional("avg_pool", x, rank)(x, *window, *each)
        for window in WINDOWS
        for each in switches
    ]


def adaptive_pools(x, sizes=(1, 3, 4, 11)):
    average, maximum = (functional(f"adaptive_{kind}_pool", x) for kind in ("avg", "max"))
    return [(average(x, size), maximum(x, size, return_indices=True)) for size in sizes]


def image(rank, *outer):
    return torch.randn(*outer, *[8, 5, 6][:rank])


@RANKS
def test_windows(rank):
    check(lambda x: (max_pools(x), avg_pools(x)), (image(rank, 2, 3) - 2,))


@RANKS
def test_unbatched(rank):
    check(lambda x: (max_pools(x, rank)[1], avg_pools(x, rank)[2:4]), (image(rank, 3),))


@RANKS
def test_indices_and_dilation(rank):
    def pools(x):
        return max_pools(x, return_indices=True), max_pools(x, dilation=2, return_indices=True)

    check(pools, (image(rank, 2, 2).round(),))  # Rounded, to make ties.


@RANKS
def test_adaptive(rank):
    check(adaptive_pools, (image(rank, 2, 2).round(),))


def test_settings_that_differ_by_axis():
    def pools(x):
        return (
            F.max_pool2d(x, 3, stride=1, dilation=2, ceil_mode=True),
            F.max_pool2d(x, (2, 3), (1, 2), (1, 0), (3, 1), return_indices=True),
            F.avg_pool2d(x, (2, 4), padding=(0, 2), ceil_mode=True, divisor_override=3),
            F.avg_pool2d(x, 2, divisor_override=-2),
            F.adaptive_avg_pool2d(x, (None, 2)),
            F.adaptive_max_pool2d(x, (1, 5)),
            F.lp_pool2d(x, 2, 3),
        )

    check(pools, (torch.randn(1, 2, 9, 9),))


@pytest.mark.parametrize(
    "pools",
    [
        max_pools,
        avg_pools,
        lambda x: max_pools(x, return_indices=True)[:4],
        lambda x: adaptive_pools(x, (1, 5)),
    ],
    ids=["max", "avg", "indices", "adaptive"],
)
def test_every_size_in_a_range(pools):
    compiled = check(pools, (Input(min=(1, 2, 3), max=(3, 2, 14)),))
    for length in range(3, 15):
        x = torch.randn(2, 2, length)
        torch.testing.assert_close(compiled(x), pools(x))


def test_windows_that_follow_the_input():
    def pools(x):
        size = x.shape[2:]
        columns = F.max_pool2d(x, (size[0], 1), stride=(1, 2))
        return F.avg_pool2d(x, size), F.max_pool2d(x, size), columns, F.adaptive_avg_pool2d(x, 3)

    check(pools, (Input(min=(1, 3, 1, 1), opt=(1, 3, 5, 6), max=(2, 3, 9, 12)),))


def test_nan_and_infinities():
    x = image(2, 1, 3)
    x[0, 0, ::3, ::2], x[0, 1], x[0, 2, 2, 2] = torch.nan, -torch.inf, torch.inf

    def pools(x):
        return (
            max_pools(x)[1],
            max_pools(x, return_indices=True)[1],
            avg_pools(x)[:4],
            adaptive_pools(x, (3,)),
        )

    check(pools, (x,))


def test_integers_beyond_float64():
    check(lambda x: max_pools(x, return_indices=True)[1], (torch.randint(9, (1, 2, 5, 6)) - 2**60,))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sums_of_halves_do_not_overflow(dtype):
    x = (torch.rand(1, 2, 8, 5) * 60_000).to(dtype)
    check(lambda x: (max_pools(x)[:2], avg_pools(x)[:4], adaptive_pools(x, (1, 3))), (x,))


@pytest.mark.parametrize(
    "settings", [(3, 2, 1), (2, 2), ((3, 2), (2, 3), (1, 0), 1, True), (3, 3, 1, 1, True)], ids=str
)
def test_small_windows_of_halves_keep_nan_and_ignore_the_padding(settings):
    x = -torch.rand(2, 8, 9, 11).half()
    x[0, 1, 4, 4], x[1, 2] = torch.nan, -torch.inf
    images = Input(min=(1, 8, 3, 3), max=(2, 8, 12, 14), example=x)
    check(lambda x: F.max_pool2d(x, *settings), (images,), atol=0)
