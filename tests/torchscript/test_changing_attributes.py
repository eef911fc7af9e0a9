"""Attributes of a scripted module that are no tensors of one shape, as in a streaming detector."""

import copy
import importlib.util
import pathlib

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poros_py as poros

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")


class Streaming(nn.Module):
    last: torch.Tensor | None

    def __init__(self):
        super().__init__()
        self.context, self.rate, self.last = torch.zeros(0), 0, None

    def forward(self, x, rate: int):
        if self.rate != rate or not len(self.context):
            self.context = torch.zeros(x.shape[0], 2)
        joined, last = torch.cat([self.context, x], 1), self.last
        self.context, self.rate, self.last = joined[:, -2:], rate, x.sum()
        return joined.cumsum(1) if last is None else joined.cumsum(1) - last


def test_numbers_and_tensors_that_start_empty_are_carried():
    source, oracle = torch.jit.script(Streaming()), Streaming()
    compiled = poros.compile(source, (torch.randn(2, 3), 16), fallback=False)
    assert source.rate == 0 and source.last is None and not source.context.numel()
    chunks = torch.randn(4, 2, 3)
    expected = [oracle(x, 16) for x in chunks]
    assert_close([compiled(x, 16) for x in chunks[:2]], expected[:2])
    later = copy.deepcopy(compiled)
    assert_close([later(x, 16) for x in chunks[2:]], expected[2:])
    compiled.reset_state()
    assert_close(compiled(chunks[0], 16), expected[0])


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "shape"), [(16000, (512,)), (8000, (2, 256))])
def test_silero_vad(rate, shape):
    if (package := importlib.util.find_spec("silero_vad")) is None:
        pytest.skip("silero-vad is not installed")
    path = pathlib.Path(package.origin).parent / "data" / "silero_vad.jit"
    compiled = poros.compile(path, (torch.randn(shape), rate), fallback=False)
    oracle = torch.jit.load(path)
    for step in range(8):
        x = (torch.arange(shape[-1]) * 0.02 * (step + 1)).sin() + torch.randn(shape) * 0.05
        assert_close(compiled(x, rate), oracle(x, rate), atol=1e-4, rtol=1e-3)
