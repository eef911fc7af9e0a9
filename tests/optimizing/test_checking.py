"""A part that is wrong, or no faster than PyTorch, is left out."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poros_py as poros
from poros_py.optimizing import checking
from tests.optimizing.toys import AS_SEEN, Around, parts, reason_for


def test_a_part_that_is_wrong_on_a_later_call_is_left_out(monkeypatch):
    """Verification by `compile` has only the first call's values."""
    original = poros.CompiledModel.forward
    monkeypatch.setattr(
        poros.CompiledModel, "forward", lambda self, x: original(self, x.clamp(max=20))
    )
    model, x = nn.Linear(4, 2), torch.randn(2, 4)
    fast = poros.optimize(model, lambda m: [m(x), m(x + 40)][0], ranges=AS_SEEN)
    assert "differs on a real call" in reason_for(fast, "") and not parts(fast)


def test_a_part_whose_rounding_spoils_the_run_is_left_out():
    model, x = Around(nn.Linear(4, 64), lambda _, y: (y * 1e5).sin()), torch.randn(2, 4)
    fast = poros.optimize(model, lambda m: m(x), ranges=AS_SEEN, precision="fp16")
    assert "with it the run differs" in reason_for(fast, "inner")
    assert_close(fast(x), model(x))


@pytest.mark.slow
def test_auto_goes_back_to_the_models_precision():
    model, x = Around(nn.Linear(4, 64), lambda _, y: (y * 1e3).sin()), torch.randn(2, 4)
    fast = poros.optimize(model, lambda m: m(x), ranges=AS_SEEN, precision="auto")
    assert [each.report.precision for each in fast.poros.report.parts] == [None]
    assert_close(fast(x), model(x), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_a_near_tie_is_reported(caplog):
    model, x = Around(nn.Linear(4, 4096), lambda _, y: y.argsort(stable=True)), torch.randn(2, 4)
    fast = poros.optimize(model, lambda m: m(x), ranges=AS_SEEN, precision="fp16")
    assert "near tie" in fast.poros.report.run and "near tie" in caplog.text and parts(fast)


@pytest.mark.slow
def test_a_run_that_differs_each_time_is_said_to():
    x, generator = torch.randn(2, 4), torch.Generator()
    fast = poros.optimize(
        nn.Linear(4, 2), lambda m: [m(x), torch.rand(2, generator=generator)], ranges=AS_SEEN
    )
    assert "but for result[1], which differs each time" in fast.poros.report.run


def test_a_part_that_is_no_faster_is_left_out(monkeypatch):
    """On the host's tensors, no engine of one small layer beats PyTorch."""
    monkeypatch.setattr(checking, "TIMED_ON", ("cpu", "cuda"))
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    fast = poros.optimize(nn.Linear(4, 2), lambda m: m(torch.ones(2, 4)), ranges=AS_SEEN)
    assert "ms and PyTorch" in reason_for(fast, "") and not parts(fast)


def test_parts_are_timed_and_weights_parked_on_a_gpu(device, monkeypatch):
    if device != "cuda":
        pytest.skip("needs a GPU")
    monkeypatch.setattr(checking, "TIMED_ON", ("cuda",))
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(40))).half().cuda()
    x, large = (torch.randn(n, 512).half().cuda() for n in (2, 99))
    fast = poros.optimize(model, lambda m: m(x), ranges=AS_SEEN)
    assert_close(fast(x), model(x), atol=1e-2, rtol=1e-2)
    (part,) = fast.poros.report.parts
    assert part.milliseconds < part.pytorch_milliseconds and part.calls == 1
    assert fast.poros.report.parked_bytes == 40 * 512 * 512 * 2
    assert_close(fast(large), model(large))
    assert not fast.poros.report.parked_bytes
