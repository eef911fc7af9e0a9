"""Dynamic sizes as the arguments of functions that export would fix them for."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import poros_py as poros
from poros_py.testing import check


def test_tensors_made_from_sizes_that_vary():
    def model(x):
        rows, columns = x.shape
        return [
            x * x.new_tensor([[columns, 1], [rows, 2.5]]).prod(),
            x + x.new_tensor(x.shape, dtype=torch.int32)[1] // 2,
            x + torch.as_tensor(columns / 3, device=x.device).ceil(),
            x + torch.as_tensor((rows, columns / 4), dtype=torch.int64, device=x.device)[1],
            x + torch.asarray(columns, device=x.device),
            torch.tensor(x.shape, device=x.device),
            x.new_tensor([1, 2]) * x.sum(),
        ]

    check(model, (poros.Input(min=(1, 2), opt=(2, 50), max=(4, 401)),))


@pytest.mark.parametrize(
    "scaled",
    [lambda n: 147 * n / 160, lambda n: n * 0.1, lambda n: (n - 960_100) / 7, lambda n: 9e6 / n],
    ids=["resampled", "tenth", "signed", "inverse"],
)
def test_a_scaled_size_rounds_as_in_float64(scaled):
    def model(x):
        return torch.as_tensor(scaled(x.shape[0]), device=x.device).ceil() + x[0]

    compiled = check(model, (poros.Input(min=(2,), opt=(500,), max=(1_000_000,)),))
    for size in (*range(10, 200, 10), 960_024, 960_030, 960_061, 960_093, 960_107):
        x = torch.zeros(size)
        assert compiled(x).item() == model(x).item()


def test_linspace_with_a_count_that_varies():
    def model(x):
        width = x.shape[0]
        grid = torch.linspace(-1, 1, steps=width, device=x.device)
        return x * grid, x[torch.linspace(0, width - 1, width, device=x.device).long()]

    compiled = check(model, (poros.Input(min=(1,), opt=(50,), max=(500,)),))
    for width in (1, 2, 42, 48, 50, 99, 108):
        assert_close(compiled(x := torch.randn(width)), model(x))


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("rank", [2, 3])
def test_affine_grid_at_the_size_of_an_input(rank, align_corners):
    def model(x, theta):
        return F.affine_grid(theta, x.shape, align_corners=align_corners)

    sizes = {"min": (2, 3, 2), "opt": (3, 4, 5), "max": (6, 7, 8)}
    image = poros.Input(**{key: (2, 1, *each[:rank]) for key, each in sizes.items()})
    check(model, (image, torch.randn(2, rank, rank + 1)))


def test_the_peak_of_a_centre_crop():
    def model(x):
        top, left = (round((size - 4) / 2.0) for size in x.shape)
        return x[top : top + 4, left : left + 4] * 2, torch.unravel_index(x.argmax(), x.shape)

    compiled = check(model, (poros.Input(min=(4, 4), opt=(9, 12), max=(40, 40)),))
    for shape in ((5, 7), (9, 11), (6, 13)):
        assert_close(compiled(x := torch.randn(shape)), model(x))


@pytest.mark.parametrize("periodic", [False, True])
def test_windows_of_a_length_that_varies(periodic):
    def model(x):
        (length,), where = x.shape, {"device": x.device}
        windows = (torch.hann_window, torch.blackman_window, torch.bartlett_window)
        made = [window(length, periodic=periodic, **where) for window in windows]
        return x + torch.stack([*made, torch.hamming_window(length, periodic, 0.6, 0.3, **where)])

    compiled = check(model, (poros.Input(min=(1,), opt=(50,), max=(500,)),))
    for length in (1, 2, 3, 64, 401):
        assert_close(compiled(x := torch.zeros(length)), model(x))


def test_one_hot_with_a_count_of_classes_that_varies():
    def model(x, classes):
        return F.one_hot(classes, x.shape[1]) * x

    inputs = poros.Input(min=(3, 3), opt=(3, 8), max=(3, 40)), torch.tensor([2, 0, 1])
    compiled, x = check(model, inputs), torch.randn(3, 17)
    assert_close(compiled(x, classes := torch.tensor([16, 0, 5])), model(x, classes))
    beyond = torch.tensor([17, -1, 99])
    assert not compiled(x, beyond).any()
    with pytest.raises(IndexError, match=r"out of range \(0 to 16\)"):
        poros.compile(model, inputs, checks=True)(x, beyond)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_tensor_split_of_a_size_with_any_remainder(count):
    def model(x):
        return [piece * n for n, piece in enumerate(x.tensor_split(count, dim=-1), 2)]

    compiled = check(model, (poros.Input(min=(2, 3), opt=(2, 8), max=(2, 40)),))
    for width in (3, 4, 5, 6, 37):
        assert_close(compiled(x := torch.randn(2, width)), model(x))


def test_a_cache_that_is_ready_for_sizes_with_no_hash():
    """As that of einops is."""

    def flat(shape):
        return [shape[0] * shape[1]]

    def model(x):
        try:
            shape = cached(x.shape)
        except TypeError:
            shape = flat(x.shape)
        return x.reshape(shape) * 2

    cached = functools.lru_cache(flat)
    compiled = check(model, (poros.Input(min=(2, 2), opt=(3, 4), max=(9, 40)),))
    assert_close(compiled(x := torch.randn(7, 11)), model(x))


@pytest.mark.parametrize("step", [lambda n: 50, lambda n: n, lambda n: (n + 2) // 3])
def test_a_loop_over_chunks_takes_a_graph_for_each_count_of_them(step):
    def model(x):
        width = step(x.shape[0])
        return torch.cat([x[at : at + width].softmax(0) for at in range(0, x.shape[0], width)])

    compiled = check(model, (poros.Input(min=(20,), opt=(70,), max=(140,)),))
    for size in (20, 49, 50, 51, 100, 101, 140):
        assert_close(compiled(x := torch.randn(size)), model(x))


def test_a_reshape_into_patches_of_patches_stays_in_the_engine():
    def model(x):
        for width in (2, 4, 8):
            assert x.shape[1] % 2 == 0
            x = x.reshape(x.shape[0], x.shape[1] // 2, width).tanh()
        return x

    check(model, (poros.Input(min=(1, 8, 1), opt=(2, 16, 1), max=(3, 64, 1)),))


def test_loops_over_chunks_and_over_the_rest_are_refused():
    def model(x):
        for _ in range(x.shape[0] // 8):
            x = x.sin()
        for _ in range(x.shape[0] % 8):
            x = x.cos()
        return x

    with pytest.raises(poros.PorosError, match="over 8 graph variants"):
        poros.compile(model, (poros.Input(min=(8,), max=(39,)),))
