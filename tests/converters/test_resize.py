import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from poros_py import Input
from poros_py.testing import check

aten = torch.ops.aten

check_closely = functools.partial(check, max_error=2e-6)
LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


def interpolations(x, **size):
    """In every mode that the rank has."""
    rank = x.ndim - 2
    smooth = [LINEAR[rank], "bicubic"] if rank == 2 else [LINEAR[rank]]
    results = [F.interpolate(x, mode=mode, **size) for mode in ("nearest", "nearest-exact")]
    return results + [
        F.interpolate(x, mode=mode, align_corners=align, **size)
        for mode in smooth
        for align in (False, True)
    ]


def with_scales(x, size, scales):
    """The overloads that take both, which need not agree."""
    rank = len(size)
    nearest = [f"upsample_nearest{rank}d", f"_upsample_nearest_exact{rank}d"]
    smooth = [f"upsample_{LINEAR[rank]}{rank}d", *["upsample_bicubic2d"] * (rank == 2)]
    return [getattr(aten, name)(x, size, *scales) for name in nearest] + [
        getattr(aten, name)(x, size, align, *scales) for name in smooth for align in (False, True)
    ]


@st.composite
def resizes(draw):
    rank = draw(st.integers(1, 3))
    lengths = st.integers(1, {1: 700, 2: 90, 3: 9}[rank])
    before = [draw(lengths) for _ in range(rank)]
    after = [draw(st.sampled_from([1, n, 2 * n]) | lengths) for n in before]
    # PyTorch reads out of bounds if a scale is far too small for the sizes.
    stretch = st.sampled_from([1.0, 1.1, 1.37, 2.0])
    scales = [
        draw(st.none() | stretch.map((new / old).__mul__))
        for old, new in zip(before, after, strict=True)
    ]
    return before, after, scales


def agrees_on(case):
    before, after, scales = case
    check_closely(lambda x: with_scales(x, after, scales), (torch.randn(2, 2, *before),))


@pytest.mark.parametrize("count", [12, pytest.param(60, marks=pytest.mark.slow)])
def test_sweep(count):
    settings(max_examples=count)(given(resizes())(lambda case: agrees_on(case)))()


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_scale_factors(rank):
    def resized(x):
        return [interpolations(x, scale_factor=factor) for factor in (2, 1.7, 0.6)]

    check_closely(resized, (torch.randn(1, 2, *[5, 7, 4][:rank]),))


@pytest.mark.parametrize("factor", [2, 1.5])
def test_scale_factor_over_a_range(factor):
    x = Input(min=(1, 2, 1, 1), opt=(1, 2, 5, 7), max=(2, 2, 16, 77))
    compiled = check_closely(lambda x: interpolations(x, scale_factor=factor), (x,))
    other = torch.randn(1, 2, 9, 6)
    torch.testing.assert_close(compiled(other), interpolations(other, scale_factor=factor))


def test_every_pair_of_sizes_picks_the_same_elements():
    def resized(x, like):
        return interpolations(x, size=like.shape[0])

    inputs = Input(min=(1, 1, 1), opt=(1, 1, 9), max=(1, 1, 400)), Input(min=(1,), max=(500,))
    compiled = check_closely(resized, inputs)
    # At the first pairs, float32 and exact arithmetic give different indices.
    for before, after in [(2, 82), (14, 46), (26, 22), (300, 1), (1, 7), (33, 33), (399, 170)]:
        x, like = torch.randn(1, 1, before), torch.empty(after)
        torch.testing.assert_close(compiled(x, like), resized(x, like), rtol=0, atol=2e-6)


def test_shortcuts_are_taken_within_a_range():
    def resized(x):
        return with_scales(x, [8, 12], [1.3, 2.4])

    compiled = check_closely(resized, (Input(min=(1, 1, 7, 5), max=(1, 1, 9, 12)),))
    for size in [(8, 6), (7, 12), (8, 7)]:
        x = torch.randn(1, 1, *size)
        torch.testing.assert_close(compiled(x), resized(x))


@pytest.mark.parametrize(
    "x", [(1, 2, 31, 12), Input(min=(1, 2, 3, 4), max=(2, 2, 40, 33))], ids=["static", "dynamic"]
)
def test_antialiased(x):
    def resized(x):
        return [
            F.interpolate(x, mode=mode, antialias=True, **options)
            for mode in ("bilinear", "bicubic")
            for options in (
                {"size": (7, 20)},
                {"scale_factor": 0.4},
                # With one column instead, PyTorch's CPU kernel repeats the first row.
                {"size": (1, 9), "align_corners": True},
            )
        ]

    check_closely(resized, (x if isinstance(x, Input) else torch.randn(x),))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves(dtype):
    def resized(x):
        return [
            interpolations(x, scale_factor=2),
            interpolations(x, scale_factor=1.7),
            interpolations(x, size=(4, 6)),
        ]

    check(resized, (torch.randn(1, 2, 4, 9, dtype=dtype),))


def test_nearest_keeps_infinities_and_nan():
    x = torch.tensor([[[1.0, torch.inf, torch.nan, -torch.inf]]])
    check(lambda x: [F.interpolate(x, scale_factor=factor) for factor in (2, 2.5)], (x,))
