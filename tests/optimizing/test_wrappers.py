"""`poros.optimize` on models that hold, copy or set up their modules in their own ways."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poros_py as poros
from poros_py import PorosError
from tests.optimizing.toys import CLOSE, parts, saved


class Anchored(nn.Module):
    """Remembers its anchors and their shape, as a YOLO head does."""

    def __init__(self):
        super().__init__()
        self.conv, self.shape = nn.Conv2d(3, 2, 1), None

    def forward(self, x):
        if self.shape != x.shape:
            self.anchors, self.shape = torch.arange(x.shape[3], device=x.device), x.shape
        return self.conv(x) + self.anchors


class Lazy(nn.Module):
    """On its first use it gives a copy of its layers to a predictor, as Ultralytics' YOLO does."""

    def __init__(self):
        super().__init__()
        self.layers, self.predictor = Anchored(), None

    def predict(self, x):
        self.predictor = self.predictor or SimpleNamespace(model=copy.deepcopy(self.layers))
        return self.predictor.model(x)


def test_a_model_that_copies_its_modules_on_first_use():
    model, x = Lazy().eval(), torch.randn(1, 3, 8, 8)
    with pytest.raises(PorosError, match="use it once before"):
        poros.optimize(model, lambda m: m.predict(x))
    model.predict(x)
    fast = poros.optimize(model, lambda m: m.predict(x))
    # A call in PyTorch changes the remembered shape, which must not turn the engines off.
    for each in (x, torch.randn(2, 3, 5, 11), torch.randn(3, 3, 8, 8)):
        assert_close(fast.predict(each), model.predict(each), **CLOSE)
    assert parts(fast) == {"predictor.model": 2}


def test_modules_that_a_module_holds_in_a_plain_list():
    class Ensemble(nn.Module):
        def __init__(self):
            super().__init__()
            self.members = [nn.Linear(4, 2), nn.Linear(4, 2)]

        def forward(self, x):
            return self.members[0](x) if x.sum() > 0 else self.members[1](x)

    model, x = Ensemble().eval(), torch.rand(2, 4)
    fast = poros.optimize(model, lambda m: (m(x), m(-x)))
    assert_close((fast(x), fast(-x)), (model(x), model(-x)), **CLOSE)
    assert parts(fast) == {"members.0": 1, "members.1": 1}
    assert all(each.weight.requires_grad for each in model.members)


@pytest.mark.parametrize("restores", [False, True])
def test_a_predict_that_calls_eval(restores):
    class Agent:
        def __init__(self):
            self.policy = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())

        def predict(self, x):
            actions = self.policy.eval()(x)
            self.policy.train(restores)
            return actions

    model, x = Agent(), torch.randn(2, 4)
    fast = poros.optimize(model, lambda m: m.predict(x))
    assert model.policy.training and fast.policy.training
    for each in (fast, poros.load(saved(fast), into=model)):
        assert_close(each.predict(x), model.predict(x), **CLOSE)
        assert parts(each) == {"policy": 1}
        each.policy.train()(x)
        assert "training is True" in each.poros.report.misses[0].reason


def test_a_run_that_yields():
    model, frames = nn.Linear(4, 2), torch.randn(3, 2, 4)
    report = poros.optimize(model, lambda m: (m(x) for x in frames)).poros.report
    assert report.parts[0].verified_calls == 3 and report.run == "agrees with the original's"


def test_a_hook_that_holds_the_original_does_not_lead_to_it():
    class Probe:
        def __call__(self, *_):
            pass

    model = nn.Sequential(nn.Linear(4, 2))
    model.probe = Probe()
    model.probe.model = model
    model[0].register_forward_hook(model.probe)
    fast = poros.optimize(model, lambda m: m(torch.ones(1, 4)))
    assert fast.probe is model.probe and model[0].weight.requires_grad
