"""The simulator's contract, and what it refuses. No engine is built here."""

import copy
import json
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from poros_py.errors import PorosError
from poros_py.network.binding import trt
from poros_py.simulator.layers import EVALUATORS


def vector(rig, length=3):
    return rig.input(torch.arange(float(length)), dynamic=[0])


def scatter(rig, indices):
    fed = vector(rig), rig.input(indices), rig.input([5.0, 6])
    return rig.add("scatter", *fed, trt.ScatterMode.ELEMENT)


def failed_assertion(rig):
    x = vector(rig)
    rig.layer("assertion", rig.binary("EQUAL", rig.add("shape", x), rig.constant([4])), "not four")
    return rig.add("identity", x)


def top_four(rig):
    return rig.add("topk", rig.input([[1.0, 2]], dynamic=[1]), trt.TopKOperation.MAX, 4, 0b10)


def oversized_window(rig):
    x = rig.input(torch.ones(1, 1, 2, 2), dynamic=[2])
    return rig.add("pooling_nd", x, trt.PoolingType.MAX, (3, 1))


def ragged_softmax(rig):
    return rig.add(
        "ragged_softmax", rig.input([[[1.0, 2]]]), rig.input(torch.tensor([[[1]]]).int())
    )


FAULTS = {
    "out of bounds": lambda rig: rig.add("slice", vector(rig), (1,), (3,), (1,)),
    "invalid for input of size 3": lambda rig: rig.add("shuffle", vector(rig), reshape_dims=(2, 2)),
    "must match": lambda rig: rig.binary("SUM", vector(rig), vector(rig, 2)),
    "division by zero": lambda rig: rig.binary("FLOOR_DIV", rig.input([1]), rig.input([0])),
    "negative index": lambda rig: rig.add("gather", vector(rig), rig.input([-1]), 0),
    "not all of size 1": lambda rig: rig.add("squeeze", vector(rig), rig.constant([0])),
    "out of range": lambda rig: scatter(rig, [0, 3]),
    "written to one element": lambda rig: scatter(rig, [1, 1]),
    "random numbers": lambda rig: rig.add(
        "fill", (2,), trt.FillOperation.RANDOM_NORMAL, trt.float32
    ),
    "not four": failed_assertion,
    "k is 4": top_four,
    "does not fit": oversized_window,
    "does not know this type": ragged_softmax,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_faults_name_the_layer(rig, cause):
    with pytest.raises(PorosError, match=rf"simulated layer '\(Unnamed Layer.*{cause}"):
        rig.simulate(FAULTS[cause](rig))


@pytest.mark.parametrize("wrong", [torch.ones(3), torch.ones(2, 1), torch.ones(2).half()])
def test_results_are_checked_against_tensorrt(rig, monkeypatch, wrong):
    monkeypatch.setitem(EVALUATORS, "IDENTITY", lambda layer, x: [wrong])
    layer = rig.layer("identity", rig.input([1.0, 2]))
    layer.name, layer.metadata = "copy", "model.py:3"
    with pytest.raises(PorosError, match=r"'copy'.*model.py:3.*declares torch.float32 \[2\]"):
        rig.simulate(layer.get_output(0))


def test_inputs_are_checked(rig):
    rig.simulate(rig.add("identity", rig.input([1.0, 2])))
    with pytest.raises(PorosError, match="takes 1 inputs, not 0"):
        rig.simulation()([])
    with pytest.raises(PorosError, match=r"'input0' is torch.int64 \[2\]"):
        rig.simulation()([torch.tensor([1, 2])])


def test_an_invalid_network_is_refused(rig):
    rig.binary("SUM", rig.input([1.0, 2]), rig.input([1.0, 2, 3]))
    with pytest.raises(PorosError, match=r"finds no shape.*broadcast"):
        rig.simulation()


def test_it_is_plain_data_that_shares_the_side_table(rig):
    weight = torch.tensor([2, 3]).bfloat16()
    rig.simulate(rig.binary("PROD", rig.input(weight + 1), rig.constant(weight)))
    simulation = rig.simulation()
    del rig.network
    assert simulation.layers[0].weights["weights"] is weight
    record = simulation.layers[1]
    assert (record.type, json.dumps(record.parameters)) == ("ELEMENTWISE", '{"op": "PROD"}')
    assert record.inputs == ("input0", *simulation.layers[0].outputs)
    assert (record.shapes, record.dtypes) == (((2,),), (torch.bfloat16,))
    for twin in (simulation, copy.deepcopy(simulation), pickle.loads(pickle.dumps(simulation))):
        assert twin([weight])[0].tolist() == [4, 9]


def test_bfloat16_needs_the_side_table(rig):
    rig.constant(torch.ones(2).bfloat16())
    rig.side_table.clear()
    with pytest.raises(PorosError, match="side table"):
        rig.simulation()


def test_results_are_fresh_and_contiguous(rig):
    x = torch.ones(2, 3)
    (result,) = rig.simulate(rig.add("shuffle", rig.input(x), first_transpose=(1, 0)))
    assert result.zero_().is_contiguous()
    assert x.all()


def test_the_callers_modes_do_not_leak_in(rig):
    x, plain = rig.random(8, 8), trt.MatrixOperation.NONE
    (expected,) = rig.simulate(
        rig.add("matrix_multiply", rig.input(x), plain, rig.constant(x), plain)
    )
    with torch.autocast("cpu"):
        (result,) = rig.simulation()([x.clone().requires_grad_()])
    assert result.equal(expected)
    assert not result.requires_grad


def test_a_deep_network_frees_as_it_goes_and_serves_threads(rig, monkeypatch):
    x, one = rig.input([0]), rig.constant([1])
    for _ in range(1500):
        x = rig.binary("SUM", x, one)
    rig.network.mark_output(x)
    simulation = rig.simulation()
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(simulation, [[torch.tensor([start])] for start in range(4)])
    assert [result.item() for (result,) in results] == [1500, 1501, 1502, 1503]

    add, alive, counts = EVALUATORS["ELEMENTWISE"], weakref.WeakValueDictionary(), []

    def watched(layer, a, b):
        alive[layer.name] = a
        counts.append(len(alive))
        return add(layer, a, b)

    monkeypatch.setitem(EVALUATORS, "ELEMENTWISE", watched)
    simulation([torch.tensor([0])])
    assert max(counts) <= 2
