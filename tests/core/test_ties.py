"""Models whose result depends on how a top-k orders equal values."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poros_py as poros


class SparseAttention(nn.Module):
    """Most of its scores are exactly 0, so the top-k picks among equals."""

    def __init__(self, is_stable=False):
        super().__init__()
        self.scores, self.route, self.is_stable = nn.Linear(64, 64), nn.Linear(16, 16), is_stable

    def forward(self, x):
        scores = (self.scores(x) - 1).relu()
        if self.is_stable:
            picked = scores.sort(descending=True, stable=True).indices[:, :16]
        else:
            picked = scores.topk(16).indices
        return self.route(x.gather(1, picked)).topk(2).values


@pytest.fixture
def x(poros_device):
    return torch.randn(32, 64).to(poros_device)


def keeps_equals_in_order(model, x):
    scores = (model.scores(x) - 1).relu()
    return torch.equal(scores.topk(16)[1], scores.sort(descending=True, stable=True)[1][:, :16])


def test_only_the_op_that_meets_ties_falls_back(x):
    model = SparseAttention().to(x.device)
    compiled = poros.compile(model, (x,))
    assert_close(compiled(x.flip(1)), model(x.flip(1)), rtol=1e-4, atol=1e-4)
    tied = [each for each in compiled.report.fallbacks if "equal values" in each.reason]
    assert len(tied) == (0 if keeps_equals_in_order(model, x) else 1)
    assert all("topk(16)" in each.source for each in tied)
    assert sum("linear" in op for engine in compiled.report.engines for op in engine.ops) == 2


def test_the_error_names_the_line_and_a_way_out_that_works(x):
    model = SparseAttention().to(x.device)
    if not keeps_equals_in_order(model, x):
        with pytest.raises(poros.PorosError, match=r"topk\(16\).*stable=True"):
            poros.compile(model, (x,), fallback=False)
    model.is_stable = True
    assert_close(poros.compile(model, (x,), fallback=False)(x), model(x), rtol=1e-4, atol=1e-4)
