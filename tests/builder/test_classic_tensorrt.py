"""The paths that only classic TensorRT takes. TensorRT-RTX's library stands in for it."""

import contextlib
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import poros_py as poros
from poros_py.builder import keys, plans, workers
from poros_py.builder.timing_cache import timing_cache
from poros_py.network.records import HEAVY_LAYERS
from poros_py.options import Options
from poros_py.testing import assert_matches

GPUS = ("cuda:0", "cuda:1")
GPU = torch.device(GPUS[1])


@pytest.fixture
def classic(monkeypatch):
    for name, module in list(sys.modules.items()):
        if name.startswith("poros_py.") and "IS_RTX" in vars(module):
            monkeypatch.setattr(module, "IS_RTX", False)


def compiled(model, x):
    return poros.compile(model, (x,), executor="simulator", fallback=False)


@pytest.fixture
def network(built):
    compiled(torch.relu, torch.ones(2))
    return built.pop()


@pytest.mark.usefixtures("classic")
@pytest.mark.parametrize("model", [torch.nn.Linear(8, 8), torch.nn.Conv2d(8, 8, 3)], ids=str)
def test_float32_operands_are_not_split(model, built):
    x = torch.randn(2, 8, 8, 8)
    assert_matches(compiled(model, x)(x), model(x))
    (network,) = built
    assert network.exact_float32  # Which clears the builder's flag.
    assert sum(layer.type in HEAVY_LAYERS for layer in network.layers) == 1
    weights = [each.numel() for layer in network.layers for each in layer.weights.values()]
    assert max(weights) == model.weight.numel()


@pytest.mark.usefixtures("classic")
@pytest.mark.parametrize("processes", ["0", "1"])
def test_a_build_leaves_its_timings_in_the_cache(monkeypatch, tmp_path, processes):
    monkeypatch.setenv("POROS_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("POROS_CACHE_MB", "10")
    monkeypatch.setenv("POROS_BUILD_WORKERS", processes)
    compiled(torch.relu, torch.ones(2))
    (timings,) = tmp_path.glob("*.timings")
    assert timings.stat().st_size


class Config:
    """A builder's config, whose build adds a timing. It refuses those of another driver."""

    def create_timing_cache(self, data):
        return None if data == b"damaged" else SimpleNamespace(serialize=lambda: data + b"+")

    def set_timing_cache(self, cache, ignore_mismatch):
        self.cache = cache
        return ignore_mismatch or b"foreign" not in cache.serialize()


@pytest.mark.parametrize(
    ("before", "after"), [(b"old", b"old+"), (b"damaged", b"+"), (b"foreign", b"+")]
)
def test_timings_are_reused_unless_tensorrt_refuses_them(tmp_path, before, after):
    (file := tmp_path / "timings").write_bytes(before)
    with timing_cache(config := Config(), str(file)):
        assert config.cache.serialize() == after
    assert file.read_bytes() == after


@pytest.mark.parametrize("is_rtx", [True, False])
def test_only_an_rtx_plan_serves_another_gpu(network, monkeypatch, is_rtx):
    monkeypatch.setattr(keys, "IS_RTX", is_rtx)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: f"GPU {device.index}")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    first, second = (keys.keys_of(network, keys.Settings(), torch.device(i)) for i in GPUS)
    assert (first.plan == second.plan) == is_rtx and first.kernels != second.kernels


@pytest.mark.usefixtures("classic")
def test_a_worker_sees_the_models_gpu_alone(monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=device.index)
    )
    monkeypatch.setattr(workers, "_idle", [])
    monkeypatch.setattr(workers, "_Worker", lambda environment: environment)
    assert workers._take(GPU)["CUDA_VISIBLE_DEVICES"] == "GPU-1"
    assert "CUDA_VISIBLE_DEVICES" not in workers._take(torch.device("cpu"))


def test_a_build_in_this_process_runs_on_the_models_gpu(network, monkeypatch):
    current = []

    @contextlib.contextmanager
    def device(chosen):
        current.append(chosen)
        yield
        current.pop()

    monkeypatch.setenv("POROS_BUILD_WORKERS", "0")
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(plans, "build_here", lambda *_: list(current))
    builder = plans.Builder(replace(Options.of(executor="simulator"), device=GPU), {})
    assert list(builder._built([network])) == [(0, [GPU])]
