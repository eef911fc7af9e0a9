"""What a deleted model leaves behind."""

import gc
import weakref

import pytest
import torch
from torch import nn

import poros_py as poros
from poros_py.capture import session
from poros_py.graph.torch_private import true_float32
from poros_py.network.binding import ContextFactory
from poros_py.runtime import runtime_cache_pool
from poros_py.runtime.runtime_cache_pool import LoadedKernels, spare_after, take_spare
from poros_py.testing import assert_matches

RANGE = poros.Input(min=(1, 8, 6, 6), opt=(2, 8, 8, 8), max=(4, 8, 12, 12))


class Owner:
    pass


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(8, 16, 3), nn.PReLU(16), nn.Conv2d(16, 16, 1))
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, x):
        return self.encoder(self.features(x).flatten(2).transpose(1, 2))


@pytest.fixture(autouse=True)
def _no_spares(monkeypatch):
    gc.collect()
    monkeypatch.setattr(runtime_cache_pool, "_spares", {})


@pytest.fixture
def _cache(tmp_path, monkeypatch):
    monkeypatch.setenv("POROS_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("POROS_CACHE_MB")


def kernels_of(compiled):
    (engine,) = compiled._engines
    return engine.gpu._loaded.contexts.cache


def test_kernels_are_spare_only_once_their_owner_is_gone_and_for_one_taker():
    owner, kernels = Owner(), LoadedKernels("cache", 100)
    spare_after(owner, "key", kernels)
    assert take_spare("key").cache is None
    del owner
    assert take_spare("other").cache is None
    assert take_spare("key") is kernels
    assert take_spare("key").cache is None


def test_the_oldest_spares_make_room_and_one_too_large_displaces_none(monkeypatch):
    monkeypatch.setattr(
        runtime_cache_pool, "MAX_SPARE_BYTES", 3 * LoadedKernels(None, 100).host_bytes
    )
    for key, shapes in [("old", 1), ("middle", 1), ("new", 2), ("large", 1000)]:
        kernels = LoadedKernels(key, 100)
        for size in range(shapes):
            kernels.meet(((size,),))
        assert len(kernels.shapes) <= 4
        spare_after(Owner(), key, kernels)
    found = [take_spare(key).cache for key in ("old", "middle", "new", "large")]
    assert found == [None, "middle", "new", None]


def test_a_compile_keeps_none_of_its_traces(monkeypatch):
    traces, declare = [], session.declare_symbol
    monkeypatch.setattr(
        session,
        "declare_symbol",
        lambda env, *more: traces.append(weakref.ref(env)) or declare(env, *more),
    )
    compiled = poros.compile(nn.Conv2d(8, 4, 3), (RANGE,))
    first = list(traces)
    poros.compile(nn.ReLU(), (torch.ones(2),))  # PyTorch holds on to its latest export.
    for _ in range(4):  # Each pass frees C++ tensors, which release more for the next.
        gc.collect()
    assert compiled.report.engines
    assert {trace() for trace in first} == {None}


@pytest.mark.poros_gpu
@pytest.mark.usefixtures("_cache")
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-4), ("fp16", 1e-2)])
def test_a_deleted_models_kernels_serve_other_weights(is_dynamic, precision, error):
    shapes = [RANGE.opt, RANGE.min, RANGE.max] if is_dynamic else [RANGE.opt]
    inputs = [torch.randn(shape, device="cuda") for shape in shapes]
    used, rubbish = [], []
    for _ in range(4):
        model = Mixed().eval().cuda().requires_grad_(False)
        spec = RANGE if is_dynamic else inputs[0]
        compiled = poros.compile(model, (spec,), precision=precision, verify=False, fallback=False)
        with true_float32():
            assert_matches(list(map(compiled, inputs)), list(map(model, inputs)), max_error=error)
        used.append(kernels_of(compiled))
        del compiled
        torch.cuda.empty_cache()
        rubbish.append(torch.full((2**22,), torch.nan, device="cuda"))
    assert used[0] is not used[1], "what had to be compiled is not kept"
    assert used[1] is used[2] is used[3]


@pytest.mark.poros_gpu
@pytest.mark.usefixtures("_cache")
def test_spare_kernels_are_seldom_saved(monkeypatch):
    saves, save = [], ContextFactory.kernels
    monkeypatch.setattr(ContextFactory, "kernels", lambda self: saves.append(1) or save(self))
    monkeypatch.setattr(runtime_cache_pool, "_LOANS_PER_CHECK", 3)
    x, counts = torch.randn(8, device="cuda"), []
    for _ in range(6):
        saves.clear()
        assert_matches(poros.compile(torch.tanh, (x,))(x), x.tanh())
        counts.append(len(saves))
    assert counts == [1, 1, 0, 0, 2, 0]


@pytest.mark.poros_gpu
def test_live_models_never_share_kernels_and_new_weights_load_none_again():
    def layer():
        return nn.Conv2d(8, 8, 3).cuda().requires_grad_(False)

    x = torch.randn(RANGE.opt, device="cuda")
    compiled, used = poros.compile(layer(), (RANGE,)), []
    for _ in range(4):
        model = layer()
        compiled.load_weights(model.state_dict())
        with true_float32():
            assert_matches(compiled(x), model(x))
        used.append(kernels_of(compiled))
    assert used[0] is used[2] is not used[1] is used[3]


@pytest.mark.poros_gpu
def test_a_load_leaves_no_garbage_to_stall_a_call(tmp_path):
    poros.compile(Mixed().eval().half(), (torch.randn(2, 8, 8, 8).half(),)).save(tmp_path / "m")
    loaded = poros.load(tmp_path / "m")
    assert gc.get_count()[2] == 0
    assert loaded.report.engines
