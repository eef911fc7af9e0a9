"""The backend follows weights however they change, and keeps eager's strides."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poros_py as poros
from poros_py import backend
from poros_py.backend.weights import WeightWatch


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The options of each compile that the backend makes."""
    seen = []

    def compile(*args, **options):
        seen.append(options)
        return poros.compile(*args, **options)

    monkeypatch.setattr(backend, "compile", compile)
    torch.compiler.reset()
    yield seen
    torch.compiler.reset()


def fast(model, **settings):
    return torch.no_grad()(torch.compile(model, backend=backend.backend, **settings))


def test_changes_that_leave_the_version_as_it_was(calls, poros_device):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(poros_device).eval()
    compiled, x = fast(lambda x: model(x)), torch.randn(3, 4, device=poros_device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5, fused=True)

    def step():
        model(x).sum().backward()
        optimizer.step()

    def new_statistics():
        model.train()(x * 9)
        model.eval()

    counts = []
    for change in (list, list, step, new_statistics, model[0].weight.data.neg_, step):
        change()
        assert_close(compiled(x), model(x).detach(), atol=1e-4, rtol=1e-4)
        counts.append(len(calls))
    assert counts == [1, 1, 2, 3, 4, 4]  # Weights that keep changing become inputs.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_the_checksum_sees_any_write(dtype, poros_device):
    weights = [
        torch.randint(1, 99, shape).to(poros_device, dtype) for shape in [(6, 8), (7,), (0,)]
    ]
    matrix, vector = weights[0].data, weights[1].data
    for write in (matrix[:, 1].neg_, lambda: matrix.copy_(matrix.flip(0)), vector[-1].zero_):
        watch = WeightWatch(weights, by_content=True)
        assert watch.same_contents()
        write()
        assert watch.same_versions() and not watch.same_contents()


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_have_eagers_strides(dynamic, poros_device):
    def model(x):
        return x.relu() + 1, (x * 2).mT, (x * 3)[:, 1:, ::2], x.sum(0).expand(3, -1, -1, -1)

    compiled = fast(model, dynamic=dynamic, options={"fallback": False})
    for shape in [(2, 3, 4, 5), (2, 3, 6, 7)][: 1 + dynamic]:
        x = torch.randn(shape, device=poros_device).to(memory_format=torch.channels_last)
        assert_close(compiled(x), model(x), check_stride=True)


def test_modes(calls, poros_device):
    x = torch.randn(3, device=poros_device)
    assert_close(fast(lambda x: x.relu() + 1, mode="reduce-overhead")(x), x.relu() + 1)
    assert_close(fast(lambda x: x.relu() + 2, mode="max-autotune-no-cudagraphs")(x), x.relu() + 2)
    tuned = {"tune": True} if poros_device == "cuda" else {}
    assert calls == [{"cuda_graphs": True}, {"cuda_graphs": False, **tuned}]
    with pytest.raises(Exception, match="no mode 'fastest'"):
        fast(lambda x: x + 3, mode="fastest")(x)


def test_checks_name_the_users_line(poros_device):
    x, index = torch.randn(3, device=poros_device), torch.tensor([1], device=poros_device)
    compiled = fast(lambda x, index: x[index] * 2, options={"checks": True})
    assert_close(compiled(x, index), x[1:2] * 2)
    with pytest.raises(IndexError, match=r"index 4 .*test_backend_changes.py:\d+"):
        compiled(x, index * 4)
