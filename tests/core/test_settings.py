"""The caller's settings do not reach a compiled model, and ours do not reach the caller."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poros_py as poros
from poros_py.builder import keys
from poros_py.graph.torch_private import true_float32
from poros_py.network.binding import LOGGER, trt
from poros_py.runtime.float32 import without_tf32
from poros_py.testing import assert_matches

aten = torch.ops.aten


def flags():
    cudnn = torch.backends.cudnn
    kernels = torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn
    return [cudnn.enabled, torch.backends.mkldnn.enabled, *(x.fp32_precision for x in kernels)]


@pytest.mark.parametrize("in_torch", [["linear"], []], ids=["fallback", "engine"])
def test_the_callers_autocast_changes_nothing(in_torch, poros_device):
    layer, x = nn.Linear(64, 64).requires_grad_(False), torch.randn(4, 64)
    compiled = poros.compile(lambda x: layer(x).tanh(), (x,), torch_ops=in_torch)
    with torch.autocast(poros_device, torch.bfloat16):
        result = compiled(x.to(poros_device))
    assert_matches(result, layer(x).tanh())


def test_new_weights_and_loading_ignore_the_callers_autocast(poros_device, tmp_path):
    model, x = nn.Sequential(nn.Linear(64, 64)), torch.randn(4, 64)
    compiled = poros.compile(model.requires_grad_(False), (x,))
    model[0].bias += 1
    with torch.autocast(poros_device, torch.bfloat16):
        compiled.load_weights(model.state_dict())
        compiled.save(tmp_path / "model.poros")
        loaded = poros.load(tmp_path / "model.poros")
    assert not loaded.report.fallbacks
    assert_matches(loaded(x), model(x))


def test_threads_compile_at_once():
    def work(width):
        model, x = nn.Sequential(nn.Conv1d(width, 2, 1), nn.Mish()), torch.randn(1, width, 3)
        return poros.compile(model, (x,), fallback=False), model, x

    before = flags()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(2, 6)))
    for compiled, model, x in results:
        assert_matches(compiled(x), model(x).detach())
    assert flags() == before


class ReadsFlags(nn.Conv1d):
    def forward(self, x):
        torch.backends.cuda.matmul.allow_tf32, torch.get_float32_matmul_precision()
        with torch.backends.cudnn.flags(enabled=False):
            return super().forward(x).relu()


CHOICES = {
    "defaults": lambda: None,
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "cublas": lambda: torch._C._set_cublas_allow_tf32(True),
    "no cudnn tf32": lambda: torch._C._set_cudnn_allow_tf32(False),
    "ieee": lambda: torch._C._set_fp32_precision_setter("generic", "all", "ieee"),
    "tf32": lambda: torch._C._set_fp32_precision_setter("generic", "all", "tf32"),
}


@pytest.fixture(autouse=True)
def _default_flags_afterwards():
    yield
    torch._C._set_cudnn_allow_tf32(True)
    torch.set_float32_matmul_precision("highest")
    for flag in [("generic", "all"), ("cuda", "matmul"), ("mkldnn", "matmul")]:
        torch._C._set_fp32_precision_setter(*flag, "none")


def older_flags():
    def read(getter):
        try:
            return getter()
        except RuntimeError:
            return "mixed"

    getters = torch._C._get_cudnn_allow_tf32, torch._C._get_cublas_allow_tf32
    return [*map(read, getters), read(torch.get_float32_matmul_precision)]


@pytest.mark.parametrize("choice", CHOICES)
def test_the_older_tf32_flags_can_be_read_and_are_put_back(choice):
    CHOICES[choice]()
    before = flags(), older_flags()
    with true_float32():
        assert older_flags() == [False, False, "highest"]
        with torch.backends.cudnn.flags(enabled=False):
            pass
        assert flags()[2:] == ["ieee"] * 3
    assert (flags(), older_flags()) == before


@pytest.mark.parametrize("choice", ["defaults", "high"])
def test_a_model_may_use_the_older_tf32_flags(choice, poros_device):
    model, x = ReadsFlags(4, 4, 3).to(poros_device), torch.randn(2, 4, 9).to(poros_device)
    expected = model(x).detach()
    CHOICES[choice]()
    assert_matches(poros.compile(model, (x,), fallback=False)(x), expected)
    assert_matches(poros.optimize(model, lambda model: model(x))(x).detach(), expected)


def test_each_thread_has_its_own_tensorrt_errors():
    def other():
        LOGGER.take_errors()
        LOGGER.log(trt.ILogger.Severity.ERROR, "theirs")

    LOGGER.take_errors()
    LOGGER.log(trt.ILogger.Severity.ERROR, "ours")
    (thread := threading.Thread(target=other)).start()
    thread.join()
    assert LOGGER.take_errors() == "ours"


@pytest.mark.parametrize("op", ["aten.masked_fill", "aten.isnan"])
def test_torch_ops_leaves_the_barriers(op):
    layer = nn.Linear(16, 16).half()
    x = torch.randn(2, 5, 16).half()
    compiled = poros.compile(lambda x: (y := x.tanh()) + F.silu(layer(y)), (x,), torch_ops=[op])
    (engine,) = compiled.report.engines
    assert "aten.isnan.default" in engine.ops and not compiled.report.fallbacks


def test_the_tf32_override_is_part_of_the_key(monkeypatch):
    def plan():
        model, x = nn.Linear(4, 4), torch.randn(2, 4)
        model.load_state_dict({"weight": torch.eye(4), "bias": torch.ones(4)})
        return poros.compile(model, (x,), executor="simulator", verify=False)._engines[0].plan

    plain, machine = plan(), keys.machine_key(torch.device("cpu"))
    assert plan().key == plain.key
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert plan().key != plain.key and keys.machine_key(torch.device("cpu")) != machine


CALLS = {
    "conv1d": lambda r: (aten.conv1d.default, r(2, 64, 9), r(64, 64, 3)),
    "conv2d": lambda r: (
        aten.conv2d.default,
        r(2, 64, 9, 9),
        r(64, 32, 3, 3),
        r(64),
        [2],
        [1],
        [1],
        2,
    ),
    "same": lambda r: (aten.conv2d.padding, r(2, 64, 9, 9), r(64, 64, 3, 3), None, [1], "same"),
    "unbatched": lambda r: (aten.conv2d.default, r(64, 9, 9), r(64, 64, 3, 3)),
    "transposed": lambda r: (
        *(aten.conv_transpose2d.input, r(2, 64, 9, 9), r(64, 64, 3, 3), None),
        *([2, 2], [1, 1], [1, 0], 1, [1, 2]),
    ),
    "traced": lambda r: (
        *(aten._convolution.default, r(2, 64, 9, 9), r(64, 64, 3, 3), None, [1, 1], [0, 0], [1, 1]),
        *(False, [0, 0], 1, False, False, True, True),
    ),
    "linear": lambda r: (aten.linear.default, r(64, 64), r(64, 64)),
    "gru": lambda r: (
        *(aten.gru.input, r(3, 16, 64), r(1, 16, 64), [r(192, 64) / 8, r(192, 64) / 8]),
        *(False, 1, 0.0, False, False, False),
    ),
}


@pytest.fixture(params=["none", "tf32"])
def matmul_flag(request):
    torch.backends.cuda.matmul.fp32_precision = request.param


@pytest.mark.parametrize("name", CALLS)
def test_a_fallback_is_true_float32_and_sets_no_flag(name, matmul_flag, poros_device, monkeypatch):
    def arguments(dtype):
        torch.manual_seed(0)
        return CALLS[name](lambda *shape: torch.randn(shape).to(poros_device, dtype))

    op, *wide = arguments(torch.float64)
    expected = torch.utils._pytree.tree_map(torch.Tensor.float, op(*wide))
    with monkeypatch.context() as patch:
        patch.delattr(torch._C, "_set_fp32_precision_setter")
        result = without_tf32(*arguments(torch.float32))
    assert_matches(result, expected)
