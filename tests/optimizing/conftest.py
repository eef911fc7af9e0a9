import pytest
import torch

from poros_py.optimizing import checking


@pytest.fixture(autouse=True)
def _seeded_and_untimed(monkeypatch, request):
    """On a GPU, PyTorch may beat the engines of a toy, which would leave nothing to test."""
    torch.manual_seed(0)
    if "timed" not in request.node.name:
        monkeypatch.setattr(checking, "time_part", lambda *_: None)


@pytest.fixture(scope="session")
def device(poros_device):
    return poros_device
