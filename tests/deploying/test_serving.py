import concurrent.futures
import gc
import weakref

import pytest
import torch
from torch import nn

import poros_py as poros
from poros_py import compiler
from poros_py.testing import assert_matches

IMAGES = poros.Input(min=(1, 4, 4, 4), opt=(2, 4, 6, 6), max=(4, 4, 9, 9))


def network():
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    nn.init.normal_(model[1].running_mean, std=0.3)
    return model.requires_grad_(False)


@pytest.mark.parametrize(
    "form",
    [lambda m: m, torch.jit.script, lambda m: torch.export.export(m, (torch.ones(2, 4, 6, 6),))],
)
def test_new_weights_need_no_capture(form, monkeypatch):
    x, new = torch.randn(2, 4, 6, 6), network()
    compiled = poros.compile(form(network()), (x,), precision="tf32")
    monkeypatch.setattr(compiler, "capture_model", None)
    compiled.load_weights(new.state_dict())
    assert_matches(compiled(x), new(x), max_error=2e-3)
    assert compiled.report.agreement
    compiled.load_weights({"1.bias": new[1].bias + 1})
    new[1].bias += 1
    assert_matches(compiled(x), new(x), max_error=2e-3)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"0.wieght": torch.ones(1)}, r"no weights named \['0.wieght'\]"),
        ({"0.bias": torch.ones(9)}, r"0.bias is float32\[9\], not float32\[8\]"),
        ({"0.bias": torch.ones(8).half()}, "is float16"),
        (nn.ReLU(), "give a state dict"),
    ],
)
def test_wrong_weights_leave_the_old_ones(weights, message):
    model, x = network(), torch.randn(2, 4, 6, 6)
    compiled = poros.compile(model, (x,), precision="tf32")
    with pytest.raises(poros.PorosError, match=message):
        compiled.load_weights(weights)
    assert_matches(compiled(x), model(x), max_error=2e-3)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)
        self.second.weight = self.first.weight
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        self.total += x
        return self.second(self.first(self.total))


def test_tied_weights_stay_tied_and_buffers_keep_their_state():
    model, x = Counting().requires_grad_(False), torch.randn(2)
    compiled = poros.compile(model, (x,))
    assert_matches(compiled(x), model(x))
    with pytest.raises(poros.PorosError, match="compiled as one weight"):
        compiled.load_weights({"first.weight": torch.ones(2, 2), "second.weight": torch.eye(2)})
    compiled.load_weights({"second.weight": model.first.weight.mul_(3)})
    assert_matches(compiled(x), model(x))


def test_a_deleted_model_frees_its_engines_and_holds_no_source():
    model = network()
    compiled = poros.compile(model, (IMAGES,))
    source, engine = weakref.ref(model[0].weight), weakref.ref(compiled._engines[0])
    del model
    gc.collect()
    assert source() is None
    del compiled
    gc.collect()
    assert engine() is None


def test_a_device_that_is_no_gpu_is_refused():
    with pytest.raises(poros.PorosError, match="device is 'xpu'"):
        poros.compile(torch.relu, (IMAGES,), device="xpu")


@pytest.mark.poros_gpu
def test_it_runs_on_the_device_that_it_was_given():
    last, x = torch.cuda.device_count() - 1, torch.randn(3)
    compiled = poros.compile(torch.sigmoid, (x,), device=last)
    with torch.cuda.device(0):
        assert compiled(x.cuda(last)).device.index == last
        assert_matches(compiled(x), x.sigmoid())
    with pytest.raises(poros.PorosError, match=f"there is no cuda:{last + 1}"):
        poros.compile(torch.sigmoid, (x,), device=last + 1)


@pytest.mark.poros_gpu
def test_threads_on_their_own_streams_with_mixed_shapes():
    model = network()
    compiled = poros.compile(model, (IMAGES,))
    inputs = [
        torch.randn(shape)
        for shape in (IMAGES.min, IMAGES.opt, IMAGES.opt, IMAGES.max, (3, 4, 5, 8))
    ]

    def serve(thread):
        with torch.cuda.stream(torch.cuda.Stream()):
            mine = [x * (thread + 1) for x in inputs[thread % 5 :] + inputs] * 2
            results = list(map(compiled, [x.cuda() for x in mine]))
            assert_matches(results, list(map(model, mine)))

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        list(pool.map(serve, range(16)))


@pytest.mark.poros_gpu
def test_running_out_of_memory_raises_and_leaves_it_usable():
    def model(x):
        return x[:, None] * x

    compiled = poros.compile(model, (poros.Input(min=(1,), opt=(8,), max=(20_000,)),), verify=False)
    small, large = torch.randn(8, device="cuda"), torch.randn(20_000, device="cuda")
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 2**26
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        for _ in range(5):
            with pytest.raises(torch.OutOfMemoryError):
                compiled(large)
            assert_matches(compiled(small), model(small))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert compiled(large).equal(model(large))
