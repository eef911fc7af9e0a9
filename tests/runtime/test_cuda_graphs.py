import concurrent.futures
import copy

import pytest
import torch
from torch import nn

import poros_py as poros
from poros_py.runtime import gpu
from poros_py.testing import assert_matches

pytestmark = pytest.mark.poros_gpu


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
    return poros.compile(model, (poros.Input(min=(1, 32), opt=(3, 32), max=(64, 32)),))


def test_a_replay_never_overwrites_an_earlier_result(model, fixed):
    assert recorded(fixed) == [3]
    inputs = [rows(3) for _ in range(20)] + [rows(32)[:, :3].T]
    assert_matches(list(map(fixed, inputs)), list(map(model, inputs)))


def test_graphs_can_be_turned_off(model):
    compiled, x = poros.compile(model, (rows(3),), cuda_graphs=False), rows(3)
    assert_matches(compiled(x), model(x))
    assert recorded(compiled) == []


def test_the_most_frequent_shapes_are_kept_and_no_more(model, dynamic):
    compiled = copy.deepcopy(dynamic)
    assert recorded(compiled) == [3]
    inputs = [rows(count) for _ in range(5) for count in range(1, 13)] + [rows(64)] * 20
    inputs += [rows(count) for count in range(1, 13)]
    assert_matches(list(map(compiled, inputs)), list(map(model, inputs)))
    assert len(recorded(compiled)) == gpu.MAX_REPLAYS
    assert 64 in recorded(compiled)


def test_nothing_is_recorded_once_several_threads_call(model, dynamic):
    compiled, x = copy.deepcopy(dynamic), rows(5)
    compiled(x)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert_matches(list(pool.map(compiled, [x] * 10)), [model(x)] * 10)
    assert recorded(compiled) == [3]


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
