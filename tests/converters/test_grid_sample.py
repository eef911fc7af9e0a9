import pytest
import torch
import torch.nn.functional as F

import poros_py as poros
from poros_py import Input
from poros_py.testing import assert_matches, check

PADDINGS = ("zeros", "border", "reflection")


def sampled(*modes, paddings=PADDINGS):
    return lambda x, grid: [
        F.grid_sample(x, grid, mode, padding, align)
        for mode in modes
        for padding in paddings
        for align in (False, True)
    ]


@pytest.mark.parametrize(
    ("mode", "sizes"),
    [
        ("bilinear", (32, 52)),
        ("bilinear", (1, 4)),
        ("nearest", (5, 1)),
        ("bicubic", (5, 6)),
        ("bilinear", (3, 1, 5)),
        ("nearest", (3, 4, 5)),
    ],
    ids=str,
)
def test_every_padding_and_alignment(mode, sizes):
    grid = 2 * torch.randn(2, *[6] * len(sizes), len(sizes))
    check(sampled(mode), (torch.randn(2, 3, *sizes), grid))


@pytest.mark.parametrize("rank", [2, 3])
def test_nearest_rounds_ties_to_even(rank):
    steps = torch.arange(-24, 25) / 8  # Every half of an element, for both sizes and alignments.
    grid = torch.stack([steps.roll(5 * axis) for axis in range(rank)], -1)
    x = torch.randn(1, 2, *[4, 5, 8][:rank])
    check(sampled("nearest"), (x, grid.reshape(*[1] * rank, -1, rank)), atol=0)


@pytest.mark.parametrize("rank", [2, 3])
def test_grid_far_outside(rank):
    values = torch.tensor([-1e12, -3e9, -1000.0, 0.25, 77.0, 3e9, 1e12])
    grid = torch.cartesian_prod(*[values] * rank).reshape(*[1] * rank, -1, rank)
    x = torch.randn(1, 2, *[4] * rank)
    check(sampled("bilinear", "nearest", paddings=("zeros", "border")), (x, grid))


@pytest.mark.parametrize("rank", [2, 3])
def test_varying_sizes(rank):
    low, high = [1] * rank, [6] * rank
    x = Input(min=(1, 2, *low), max=(3, 2, *high), names={0: "batch"})
    grid = Input(min=(1, *low, rank), max=(3, *high, rank), names={0: "batch"})
    check(sampled("bilinear", "nearest", paddings=("reflection",)), (x, grid))


def test_half_is_sampled_at_full_precision():
    x, grid = torch.randn(1, 1, 3, 900).half(), torch.rand(1, 8, 8, 2).half()

    def sample(x, grid):
        return F.grid_sample(x, grid, padding_mode="border", align_corners=True)

    def in_float(x, grid):
        return sample(x.float(), grid.float()).half()

    check(in_float, (x, grid))
    compiled = poros.compile(sample, (x, grid), verify=False, fallback=False)
    assert_matches(compiled(x, grid), in_float(x, grid), max_error=1e-3)


def test_affine_grid():
    def warp(x, theta):
        return F.grid_sample(x, F.affine_grid(theta, [2, 3, 5, 6], False), align_corners=False)

    check(warp, (torch.randn(2, 3, 4, 4), torch.randn(2, 2, 3)))
