"""An optimized model notices what is done to it, and its parked weights come back."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poros_py as poros
from poros_py.optimizing import digests, parking
from poros_py.optimizing.torch_private import mark_multi_tensor_writes
from poros_py.optimizing.writes import WriteWatch
from tests.optimizing.toys import CHANGES, CLOSE, parts, saved


@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_to_the_copy_takes_effect(pair, reason):
    model, fast = pair
    before = model(x := torch.randn(2, 5, 4))
    assert_close(fast(x), before, **CLOSE)
    CHANGES[reason](fast)
    assert_close(model(x), before, atol=0, rtol=0)
    CHANGES[reason](model)
    assert_close(fast(x), model(x), **CLOSE)
    assert reason in fast.poros.report.misses[0].reason


def fused_step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr=0.5, fused=True).step()


WRITES = {
    "data": lambda weight: weight.data.mul_(2),
    "a view's data": lambda weight: weight.detach()[1].data.fill_(3),
    "other strides": lambda weight: setattr(weight, "data", weight.as_strided((8, 4), (1, 8))),
    "storage": lambda weight: weight.untyped_storage().fill_(0),
    "a fused optimizer": fused_step,
    "a moving average": lambda weight: torch._foreach_mul_([weight.data], 0.5),
}


@pytest.mark.parametrize("way", WRITES)
@pytest.mark.parametrize("is_parked", [False, True])
@torch.no_grad()
def test_a_write_that_no_version_counts_is_seen(pair, way, is_parked, device, monkeypatch):
    model, fast = (each.to(device) for each in pair)
    if is_parked:
        monkeypatch.setattr(parking, "DEVICE_TYPES", (device,))
        monkeypatch.setattr(parking, "MIN_BYTES", 64)
        parking.park(fast.body)
    x = torch.randn(2, 5, 4).to(device)
    assert_close(fast(x), model(x), **CLOSE)
    assert parts(fast)["body"] == 1
    for each in (model, fast):
        WRITES[way](each.body[0].weight)
    assert_close(fast(x), model(x), **CLOSE)
    assert "0.weight has other values" in fast.poros.report.misses[0].reason


@pytest.mark.parametrize(
    "lend",
    [
        lambda weight: weight.data,
        lambda weight: weight.detach().numpy(),
        lambda weight: weight.share_memory_().data,
    ],
)
def test_a_write_through_what_was_lent_before_the_last_call_is_seen(pair, lend):
    model, fast = pair
    x, lent = torch.randn(2, 5, 4), [lend(each.body[0].weight) for each in pair]
    for factor, calls in ((1, 1), (2, 1), (0.5, 2), (3, 2)):
        for each in lent:
            each *= factor
        assert_close(fast(x), model(x), **CLOSE)
        assert parts(fast)["body"] == calls


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}])
def test_watching_multi_tensor_ops_leaves_their_results_alone(options, device):
    def trained(**options):
        weight = nn.Parameter(torch.ones(3, device=device))
        weight.grad = torch.arange(3.0, device=device)
        torch.optim.AdamW([weight], lr=0.1, **options).step()
        return weight

    mark_multi_tensor_writes()
    assert_close(trained(**options), trained(foreach=False))


def test_each_watch_of_a_tied_weight_sees_a_write():
    weight = torch.ones(4)
    first, second = WriteWatch([weight]), WriteWatch([weight[1:]])
    assert first.is_quiet() and second.is_quiet()
    weight.data.zero_()
    assert WriteWatch([weight]).is_quiet() and not second.is_quiet()


def test_weights_that_are_only_read_are_not_hashed_again(pair, device, monkeypatch):
    fast, x = pair[1].to(device), torch.randn(2, 5, 4).to(device)
    fast(x)
    monkeypatch.setattr(digests, "hashlib", None)
    fast(x.repeat(9, 1, 1)), fast.state_dict(), fast(x)
    assert parts(fast)["body"] == 2


def test_engines_serve_again_when_a_change_is_undone(pair):
    model, fast = pair
    x = torch.randn(2, 5, 4)
    assert fast.double()(x.double()).dtype == torch.float64
    fast.float().load_state_dict(model.state_dict())
    assert_close(fast(x), model(x), **CLOSE)
    assert parts(fast) == {"body": 1, "usual": 1}


def test_parked_weights_come_back_when_they_are_used(first, monkeypatch):
    monkeypatch.setattr(parking, "DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(parking, "MIN_BYTES", 64)
    model, file, x = first[0], saved(first[1]).read(), torch.randn(2, 5, 4)
    uses = [
        lambda m: m(x.repeat(9, 1, 1)),
        lambda m: [each + 0 for each in m.parameters()],
        lambda m: m.state_dict(),
        lambda m: copy.deepcopy(m).state_dict(),
        lambda m: pickle.loads(pickle.dumps(m)).state_dict(),
        lambda m: m.double().float().state_dict(),
    ]
    fast = poros.load(io.BytesIO(file), into=model)
    for calls, use in enumerate(uses, 1):
        weight = fast.body[0].weight
        assert_close(fast(x), model(x), **CLOSE)
        assert (weight.shape, weight.dtype, weight.device) == ((8, 4), x.dtype, x.device)
        assert fast.poros.report.parked_bytes == (32 + 24) * 4
        assert parts(fast) == {"body": calls, "usual": calls}
        with torch.inference_mode(calls == 1):
            assert_close(use(fast), use(model), atol=0, rtol=0)
        assert type(weight) is nn.Parameter and not fast.poros.report.parked_bytes
        parking.park(fast.body), parking.park(fast.usual)
