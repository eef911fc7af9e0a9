import concurrent.futures
import copy
import threading

import pytest
import torch
from torch import nn

import poros_py as poros
from poros_py.runtime import execution_pool
from poros_py.runtime.context import Context
from poros_py.testing import assert_matches

pytestmark = pytest.mark.poros_gpu
RANGE = poros.Input(min=(1, 32), opt=(3, 32), max=(64, 32))


def network():
    return nn.Sequential(nn.Linear(32, 32), nn.Tanh()).cuda().requires_grad_(False)


def rows(count):
    return torch.randn(count, 32, device="cuda")


def engines(compiled):
    return [engine.gpu for engine in compiled._engines]


def recorded(compiled):
    return sorted(shapes[0][0] for shapes in engines(compiled)[0]._replays)


@pytest.fixture(scope="module")
def model():
    return network()


@pytest.fixture(scope="module")
def fixed(model):
    return poros.compile(model, (rows(3),))


@pytest.fixture(scope="module")
def dynamic(model):
    return poros.compile(model, (RANGE,), ladder=False)


def test_a_replay_never_overwrites_an_earlier_result(model, fixed):
    assert recorded(fixed) == [3]
    inputs = [rows(3) for _ in range(20)] + [rows(32)[:, :3].T]
    assert_matches(list(map(fixed, inputs)), list(map(model, inputs)))


def test_graphs_can_be_turned_off(model):
    compiled, x = poros.compile(model, (rows(3),), cuda_graphs=False), rows(3)
    assert_matches(compiled(x), model(x))
    assert recorded(compiled) == []


def test_every_frequent_shape_is_kept_while_there_is_room(model, dynamic):
    compiled = copy.deepcopy(dynamic)
    assert recorded(compiled) == [3]
    inputs = [rows(count) for _ in range(5) for count in range(1, 25)]
    assert_matches(list(map(compiled, inputs)), list(map(model, inputs)))
    assert recorded(compiled) == list(range(1, 25))


def test_past_the_budget_a_frequent_shape_takes_the_place_of_a_rare_one(
    model, dynamic, monkeypatch
):
    # Room for eight graphs, beside the megabytes of scratch memory that they share.
    monkeypatch.setenv("POROS_GRAPH_MB", "8900")
    layers = dynamic.report.engines[0].layers
    monkeypatch.setattr(execution_pool, "BYTES_PER_LAYER", 10**9 // layers)
    compiled = copy.deepcopy(dynamic)
    inputs = [rows(count) for _ in range(5) for count in range(12, 0, -1)] + [rows(64)] * 20
    inputs += [rows(count) for count in range(1, 13)]
    assert_matches(list(map(compiled, inputs)), list(map(model, inputs)))
    assert len(recorded(compiled)) == 8
    assert {3, 64} <= set(recorded(compiled))


def test_each_rung_of_the_ladder_is_recorded_before_the_first_call(model):
    compiled = copy.deepcopy(poros.compile(model, (RANGE,)))
    assert recorded(compiled) == [1, 2, 3, 4, 8, 16, 32, 64]
    inputs = [rows(count) for _ in range(5) for count in range(1, 65)]
    assert_matches(list(map(compiled, inputs)), list(map(model, inputs)))
    assert len(recorded(compiled)) == 8 and engines(compiled)[0]._general is None


def test_shapes_are_recorded_while_other_threads_wait_for_the_device(model, dynamic):
    compiled, is_done = copy.deepcopy(dynamic), threading.Event()

    def synchronize():
        while not is_done.is_set():
            torch.cuda.synchronize()
            torch.rand(4, device="cuda")

    inputs = [rows(count) for _ in range(5) for count in range(1, 13)]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        waiting = [pool.submit(synchronize) for _ in range(2)]
        try:
            results = list(pool.map(compiled, inputs))
        finally:
            is_done.set()
    assert [each.result() for each in waiting] == [None, None]
    assert_matches(results, list(map(model, inputs)))
    assert recorded(compiled) == list(range(1, 13))


def test_tensorrt_is_not_enqueued_on_the_default_stream(model):
    compiled, x, streams = poros.compile(model, (rows(3),), cuda_graphs=False), rows(3), []
    context = engines(compiled)[0]._general

    class Spy:
        def __getattr__(self, name, raw=context.raw):
            return getattr(raw, name)

        def execute_async_v3(self, stream, raw=context.raw):
            streams.append(stream)
            return raw.execute_async_v3(stream)

    context.raw = Spy()
    torch.cuda._sleep(10**8)  # The engine must wait for its input, and the sum for the engine.
    assert_matches(compiled(x * 2) + 1, model(x * 2) + 1)
    assert len(streams) == 1 and streams[0]


def test_a_context_that_cannot_be_captured_is_refused_in_the_callers_capture(fixed, monkeypatch):
    compiled, x = copy.deepcopy(fixed), rows(3)
    monkeypatch.setattr(Context, "is_capturable", lambda *_: False)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        with pytest.raises(poros.PorosError, match="outside the capture"):
            compiled(x)


@pytest.mark.parametrize(("kind", "count"), [("fixed", 3), ("dynamic", 3), ("dynamic", 7)])
def test_inside_the_callers_own_capture(model, kind, count, request):
    compiled, x = copy.deepcopy(request.getfixturevalue(kind)), rows(count)
    compiled(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = compiled(x * 2) + 1
    for other in (rows(3), rows(count if kind == "fixed" else 20)):
        x.copy_(rows(count))
        assert_matches(compiled(other), model(other))
        graph.replay()
        assert_matches(y, model(x * 2) + 1)


def test_a_capture_with_no_call_before_it_is_refused(dynamic):
    x = rows(41)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        with pytest.raises(poros.PorosError, match="call it once at these shapes"):
            dynamic(x)


def test_the_engines_of_a_model_share_their_memory(model, opaque):
    def parts(x):
        return model(opaque(model(opaque(model(x))).repeat(8, 1)))

    compiled, inputs = poros.compile(parts, (rows(3),)), [rows(3), rows(3)]
    replays = [replay for engine in engines(compiled) for replay in engine._replays.values()]
    assert len(replays) == 3
    assert len({replay._memory.data_ptr() for replay in replays}) == 1
    assert_matches(list(map(compiled, inputs)), list(map(parts, inputs)))
