import copy

import pytest
import torch

import poros_py as poros
from poros_py.optimizing import checking
from tests.optimizing.toys import Gated


@pytest.fixture(autouse=True)
def _seeded_and_untimed(monkeypatch):
    """On a GPU, PyTorch may beat the engines of a toy, which would leave nothing to test."""
    torch.manual_seed(0)
    monkeypatch.setattr(checking, "TIMED_ON", ())


@pytest.fixture(scope="session")
def device(poros_device):
    return poros_device


@pytest.fixture(scope="session")
def first():
    torch.manual_seed(0)
    model, x = Gated().eval(), torch.randn(2, 5, 4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checking, "TIMED_ON", ())
        return model, poros.optimize(model, lambda m: m(x))


@pytest.fixture
def pair(first):
    """The model and its optimized copy, to be changed at will."""
    return copy.deepcopy(first)
