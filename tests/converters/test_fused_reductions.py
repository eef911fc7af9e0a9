"""Pointwise ops that TensorRT computes in a reduction's kernel, and gets wrong without a gather."""

import pytest
import torch
from torch.nn import functional as F

from poros_py import Input
from poros_py.testing import check


def rotary(x):
    first, second = x.chunk(2, 1)
    return x * 0.8 + torch.cat([-second, first], 1) * 0.6


TWO_VIEWS = {
    "roll": lambda x: x - x.roll(1, 0),
    "first column": lambda x: x - x[:, :1],
    "first row": lambda x: x[0] * x,
    "same start": lambda x: x[:, 2:] * x[:, 1:][:, 1:2],
    "step": lambda x: x[:, :5] * x[:, ::2],
    "shift by padding": lambda x: x * F.pad(x, (1, -1)),
    "flip": lambda x: x.flip(1) * x[:, 9:],
    "rotary": rotary,
    "pairs": lambda x: (column := x[:, 3:4]) - column.T,
    "pairs by new axes": lambda x: (row := x[3])[:, None] - row[None].expand(10, 10),
}
ROWS = {
    "softmax": lambda row: row.softmax(-1),
    "layer norm": lambda row: F.layer_norm(row, row.shape[-1:]),
    "shares": lambda row: (weights := row.exp()) / weights.sum(-1, True),
    "logsumexp": lambda row: row.logsumexp(-1, True),
}


@pytest.mark.parametrize("name", TWO_VIEWS)
def test_a_reduction_of_two_views_of_a_tensor(name, built):
    def model(x):
        y = TWO_VIEWS[name](x)
        return y.sum(1), y.softmax(0), F.layer_norm(y, y.shape[1:]), y.argmax(1), y.cumsum(1)

    check(model, (torch.randn(9, 10),))
    assert built.layers("GATHER") == 1


@pytest.mark.parametrize("width", [4, 10])
def test_an_element_equals_the_maximum(width):
    """A sum of products is rounded in two ways, if it is computed twice."""

    def model(x):
        y = rotary(x)
        return y == y.amax(1, True), y.argmin(1), y.cummax(1).indices

    check(model, (torch.randn(200, width),))


def test_two_views_with_dynamic_shapes(built):
    def model(x):
        return (x - x[:, :1]).sum(1), (x[:, -8:] * x[:, 2:3]).amax(1)

    check(model, (Input(min=(2, 8), opt=(9, 10), max=(20, 30)),))
    assert built.layers("GATHER")


@pytest.mark.parametrize("name", ROWS)
def test_a_row_that_is_broadcast_after_its_reduction(name, built):
    check(lambda x, row: x * ROWS[name](row), (torch.randn(3, 8, 33), torch.randn(3, 1, 33)))
    assert built.layers("GATHER")


def test_a_flip_of_the_axis_that_a_sum_keeps(built):
    check(lambda x: x.sum(0, True).flip(0), (torch.randn(33),))
    assert "SLICE" not in [layer.type for layer in built[0].layers]


@pytest.mark.parametrize("summed", [2, 9])
def test_a_step_on_another_axis_of_a_sum(summed, built):
    def model(x):
        return x.sum(1, True)[..., ::2], x.mean(1, True)[1::3], x.prod(1, True).flip(2)

    check(model, (torch.randn(7, summed, 17),))
    assert built.layers("GATHER") == 3


def test_dynamic_shapes_pay_for_no_gather(built):
    def model(x):
        row = torch.arange(x.shape[1], device=x.device).cos()  # Both views of it are the same.
        return x.argmax(1), x.var(1), (row[None].exp() * row.expand_as(x) + x).softmax(1)

    check(model, (Input(min=(2, 2), opt=(3, 4), max=(5, 19)),))
    assert built and not built.layers("GATHER")


@pytest.mark.parametrize(
    "model",
    [
        rotary,
        lambda x: F.layer_norm(x + x.tanh(), (10,)),
        lambda x: x * torch.rsqrt(x.square().mean(1, True)),
        lambda x: F.glu(x).sum(0),
        lambda x: x.roll((1, 2), (0, 1)).softmax(1),
        lambda x: (rotary(x) @ x.T).softmax(1),
        lambda x: F.scaled_dot_product_attention(*[x.expand(4, 9, 10)] * 3, x[:, :9].tanh()),
    ],
    ids=["no reduction", "layer norm", "RMS norm", "GLU", "roll", "matmul", "attention"],
)
def test_usual_layers_pay_for_no_gather(model, built):
    check(model, (torch.randn(9, 10),))
    assert built and not built.layers("GATHER")
