import pytest
import torch

from poros_py.optimizing import checking


@pytest.fixture(autouse=True)
def _seeded_and_untimed(monkeypatch):
    """On a GPU, PyTorch may beat the engines of a toy, which would leave nothing to test."""
    torch.manual_seed(0)
    monkeypatch.setattr(checking, "TIMED_ON", ())


@pytest.fixture(scope="session")
def device(poros_device):
    return poros_device
