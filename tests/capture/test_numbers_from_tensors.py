"""Numbers that are read from tensors, and random numbers that nothing uses, need no fallback."""

import pytest
import torch
from torch.testing import assert_close

import poros_py as poros

STRIDES = torch.tensor([8.0, 16.0])
BATCH = poros.Input(min=(2, 4), max=(4, 4))


def assert_in_one_engine(function, x, example=BATCH):
    compiled = poros.compile(function, (example,), fallback=False)
    assert len(compiled.report.engines) == 1
    assert_close(compiled(x), function(x))


def test_a_number_from_a_weight():
    def model(x):
        return x + x.new_full((x.shape[0], 1), STRIDES[1]), x * (STRIDES[0].item() / 16)

    assert_in_one_engine(model, torch.randn(3, 4))


def test_a_number_from_an_input():
    def model(x):
        top, count = x.max().item(), (x > 0).sum().item()
        return (
            *(x / top, x * (2 * count - x.shape[0]), x.long() - count, x.long() + top),
            *(x < top, x.long() >= top, x.clamp(-0.5, top), x.masked_fill(x < 0, top)),
            *(x.new_full((x.shape[0], 2), top), torch.full_like(x, count, dtype=torch.int32)),
        )

    assert_in_one_engine(model, torch.randn(3, 4))


@pytest.mark.slow
def test_a_number_from_the_last_row_of_an_input_that_is_written():
    def model(x):
        return x.add_(1) * x[-1, 0].item()

    compiled, x = poros.compile(model, (BATCH,), fallback=False), torch.randn(3, 4)
    assert_close(compiled(x.clone()), model(x))


def test_a_number_past_the_range_of_fp16():
    x = torch.tensor([300.0, 1.0, 200.0], dtype=torch.float16)
    assert_in_one_engine(lambda x: x / x.float().square().sum().item(), x, x)


@pytest.mark.slow
def test_a_weight_that_is_loaded_later_gives_the_new_number():
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.tensor([2.0]))

        def forward(self, x):
            return x * self.scale.item()

    compiled = poros.compile(Scaled(), (x := torch.randn(3),), fallback=False)
    compiled.load_weights({"scale": torch.tensor([3.0])})
    assert_close(compiled(x), x * 3)


def test_a_random_number_that_nothing_uses_is_dropped():
    def layer_drop(x, training=False):
        return x if torch.rand([]) is None or training else x.relu()

    assert_in_one_engine(layer_drop, torch.randn(3, 4))


def test_an_unused_draw_still_moves_a_later_one_on():
    def model(x):
        torch.rand_like(x)
        return x + torch.rand_like(x)

    compiled = poros.compile(model, (x := torch.zeros(3),))
    assert [each.op for each in compiled.report.fallbacks] == ["aten.rand_like.default"] * 2
    if compiled.report.executor == "simulator":
        torch.manual_seed(1)
        expected = model(x)
        torch.manual_seed(1)
        assert_close(compiled(x), expected)
