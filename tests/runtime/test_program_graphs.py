"""One CUDA graph over engines and the PyTorch ops between them."""

import concurrent.futures

import pytest
import torch
from torch import nn

import poros_py as poros
from poros_py.runtime import torch_private
from poros_py.runtime.program_graphs import can_record
from poros_py.testing import assert_matches

on_gpu = pytest.mark.poros_gpu


class Sandwich(nn.Module):
    def __init__(self, between=torch.tanh):
        super().__init__()
        self.first, self.second, self.between = nn.Linear(32, 32), nn.Linear(32, 32), between
        self.requires_grad_(False)

    def forward(self, x):
        return self.second(self.between(self.first(x)))


class Accumulator(Sandwich):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3, 32))

    def forward(self, x):
        self.total += super().forward(x)
        return self.total.clone()


def rows(count=3):
    return torch.randn(count, 32, device="cuda")


def graphs(compiled):
    (executable,) = compiled._executables
    return [graph for shape in executable._graphs._shapes.values() for graph in shape.graphs]


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        (torch.tanh, True),
        (lambda x: x + torch.rand_like(x), False),
        (lambda x: torch.linalg.inv(x.T @ x + torch.eye(32))[:3], False),
        (lambda x: torch.ops.poros_tests.opaque(x), False),
    ],
)
def test_only_ops_that_do_nothing_on_the_host_are_recorded(between, expected):
    options = {"torch_ops": ["aten.tanh"], "verify": False, "precision": "tf32"}
    compiled = poros.compile(Sandwich(between), (torch.randn(3, 32),), **options)
    assert compiled.report.fallbacks and compiled.report.engines
    assert can_record(compiled._executables[0].program) == expected


def test_a_device_sync_waits_for_a_recording_and_is_restored_after_it(monkeypatch):
    order = []
    for name in torch_private.DEVICE_SYNCS:
        monkeypatch.setattr(torch._C, name, sync := lambda: order.append("sync"), raising=False)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with torch_private.device_syncs_held_back():
            waiting = pool.submit(getattr(torch._C, name))
            concurrent.futures.wait([waiting], timeout=0.05)
            order.append("recorded")
        waiting.result()
    assert order == ["recorded", "sync"] and getattr(torch._C, name) is sync


@on_gpu
@pytest.mark.parametrize("op", ["aten.tanh", "aten.matmul", "aten.softmax"])
def test_engines_and_fallbacks_replay_as_one_graph(op):
    model = Sandwich(lambda x: (x.tanh() @ x.new_ones(32, 32)).softmax(-1) + x).cuda()
    compiled = poros.compile(model, (rows(),), torch_ops=[op])
    assert len(compiled.report.engines) > 1 and len(graphs(compiled)) == 1
    inputs = [rows() for _ in range(6)] + [rows(32)[:, :3].T]
    with torch.inference_mode():
        results = list(map(compiled, inputs[:3]))
    results += map(compiled, inputs[3:])
    torch.cuda.empty_cache()
    rubbish = [torch.full((n,), torch.nan, device="cuda") for n in range(1, 400, 7)]
    assert_matches([*results, compiled(inputs[0])], list(map(model, [*inputs, inputs[0]])))
    assert all(each.isnan().all() for each in rubbish)


@on_gpu
def test_dynamic_shapes_from_threads_on_their_own_streams():
    model, spec = Sandwich().cuda(), poros.Input(min=(1, 32), opt=(3, 32), max=(8, 32))
    compiled = poros.compile(model, (spec,), torch_ops=["aten.tanh"])
    inputs = [rows(count) for _ in range(8) for count in range(1, 9)]
    torch.cuda.synchronize()

    def call(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return compiled(x).cpu()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_matches(list(pool.map(call, inputs)), [model(x).cpu() for x in inputs])
    assert len(graphs(compiled)) == 8


@on_gpu
def test_state_is_written_once_a_call_and_can_be_reset():
    model, inputs = Accumulator().cuda(), [rows() for _ in range(5)]
    compiled = poros.compile(model, (rows(),))
    expected = list(map(model, inputs))
    for _ in range(2):
        assert_matches(list(map(compiled, inputs)), expected)
        compiled.reset_state()
    assert len(graphs(compiled)) == 1


@on_gpu
def test_an_input_that_is_written_to_is_used_where_it_lies():
    model = Sandwich().cuda()

    def step(cache, x):
        return cache.add_(model(x))

    compiled = poros.compile(step, (rows(), rows()))
    caches = [rows() for _ in range(6)]
    for cache in [*caches, caches[-1], caches[0]]:
        expected = cache.clone()
        for x in [rows() for _ in range(6)]:
            version = cache._version
            assert compiled(cache, x) is cache and cache._version > version
            assert_matches(cache, step(expected, x))
    assert len(graphs(compiled)) == 4


@on_gpu
def test_an_op_that_waits_for_the_gpu_leaves_the_program_running_step_by_step():
    model = Sandwich(lambda x: x + torch.histc(x, 32)).cuda()
    compiled = poros.compile(model, (rows(),), torch_ops=["aten.histc"])
    inputs = [rows() for _ in range(6)]
    assert_matches(list(map(compiled, inputs)), list(map(model, inputs)))
    assert not graphs(compiled)
