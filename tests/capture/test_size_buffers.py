"""Sizes that a model computes in 0-d tensors, from int buffers that are settings."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import poros_py as poros


def setting(value):
    return nn.Buffer(torch.tensor(value), persistent=False)


class Padded(nn.Conv1d):
    """Pads so that the last window is whole, as audio codecs do."""

    def __init__(self):
        super().__init__(1, 2, 6, 3)
        self.window, self.step = setting(6), setting(3)

    def forward(self, x):
        length = x.shape[-1]
        frames = torch.ceil((length - self.window) / self.step + 1).to(torch.int64)
        extra = (frames - 1) * self.step + self.window - length
        left = self.step // 2
        mode = "reflect" if length > max(left, extra) else "constant"
        return super().forward(F.pad(x, (left, extra + self.step - left), mode))[..., :frames]


@pytest.mark.slow
def test_padding_that_follows_from_the_length():
    model = Padded()
    compiled = poros.compile(model, (poros.Input(min=(1, 1, 8), max=(1, 1, 40)),), fallback=False)
    for length in (8, 9, 10, 11, 40):
        assert_close(compiled(x := torch.randn(1, 1, length)), model(x))


class Counter(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.calls, self.count = setting(0), count

    def forward(self, x):
        result = x * 2 if self.calls > 1 else x
        self.count(self)
        return result


@pytest.mark.parametrize(
    "count",
    [
        lambda m: m.calls.add_(1),
        lambda m: m.calls.view(1).add_(1),
        lambda m: setattr(m, "calls", m.calls + 1),
    ],
)
def test_a_buffer_that_changes_is_no_setting(count):
    with pytest.raises(poros.PorosError, match="cannot be captured"):
        poros.compile(Counter(count), (torch.ones(2),), verify=False)


def test_a_result_that_is_written_to_is_no_longer_known():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.start = setting(1)

        def forward(self, x, more):
            start = self.start + 1
            start += more
            return x[start:]

    x = torch.arange(6.0)
    compiled = poros.compile(Model(), (x, torch.tensor(0)), verify=False)
    assert_close(compiled(x, torch.tensor(2)), x[4:])
