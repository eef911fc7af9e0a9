"""Key-value caches and other objects, as arguments and as results."""

import copy
import dataclasses
import enum
import io
import sys
import threading

import pytest
import torch
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import poros_py as poros
from poros_py.graph.objects import closed, opened


class Mode(enum.IntEnum):
    SUM, MEAN = 0, 1


class Layer:
    __slots__ = ("keys", "length")

    def __init__(self, keys, length):
        self.keys, self.length = keys, length


class Cache:
    def __init__(self, *layers):
        self.layers, self.kind, self.mode, self.marks = list(layers), Layer, Mode.SUM, {}


def attend(x, cache=None):
    cache = cache or Cache()
    if not cache.layers:
        cache.layers.append(cache.kind(x[:0], 0))
    layer = cache.layers[0]
    layer.keys, layer.length = torch.cat([layer.keys, x * 2]), layer.length + x.shape[0]
    cache.marks[0] = cache.mode is Mode.SUM
    return (x @ layer.keys.T).softmax(-1) @ layer.keys / layer.length, cache


def assert_same(actual, expected):
    ours, theirs = (pytree.tree_flatten(opened(each)) for each in (actual, expected))
    assert ours[1] == theirs[1]
    for got, wanted in zip(ours[0], theirs[0], strict=True):
        if isinstance(wanted, torch.Tensor):
            assert_close(got, wanted, atol=1e-4, rtol=1e-4)
        else:
            assert got == wanted


def reloaded(compiled):
    compiled.save(file := io.BytesIO())
    return poros.load(io.BytesIO(file.getvalue()))


@pytest.fixture(scope="module")
def decode():
    keys = poros.Input(min=(1, 4), opt=(3, 4), max=(8, 4), names={0: "past"})
    cache = Cache(Layer(keys, poros.Input(min=1, opt=3, max=8, names="past")))
    cache.marks[0] = True
    return poros.compile(attend, (torch.randn(1, 4), cache), fallback=False)


def test_a_cache_is_made_then_updated_in_place(decode):
    x = torch.randn(1, 4)
    prefill = poros.compile(attend, (x,), fallback=False)
    for first, step in [(prefill, decode), (reloaded(prefill), reloaded(decode))]:
        (_, ours), (_, theirs) = first(x), attend(x)
        assert type(ours) is Cache and ours.kind is Layer and ours.mode is Mode.SUM
        layer = ours.layers[0]
        for token in torch.randn(4, 1, 4):
            result = step(token, cache=ours)
            assert result[1] is ours and ours.layers[0] is layer
            assert_same(result, attend(token, theirs))
        assert layer.length == 5


def test_an_empty_cache_is_filled():
    x, example = torch.randn(2, 4), Cache()
    compiled = poros.compile(lambda x, cache: attend(x, cache)[0], (x, example))
    assert not example.layers
    assert_same((compiled(x, ours := Cache()), ours), attend(x))


def test_a_cache_of_another_kind_is_refused(decode):
    x = torch.randn(1, 4)
    with pytest.raises(poros.PorosError, match="cache is not nested as it was"):
        decode(x, Cache())
    cache = attend(x)[1]
    cache.marks[0] = False
    with pytest.raises(poros.PorosError, match=r"cache\.marks\[0\] was compiled in as True"):
        decode(x, cache)
    cache.marks[0], cache.layers[0].length = True, 2
    with pytest.raises(poros.PorosError, match="share a name must be equal"):
        decode(x, cache)


def test_a_class_that_is_not_imported_gets_a_stand_in(decode, monkeypatch):
    x = torch.randn(1, 4)
    theirs = attend(x)[1]
    ours = opened(theirs)
    expected = attend(x, theirs)[0]
    monkeypatch.delitem(sys.modules, __name__)
    assert_close(decode(x, ours := closed(ours))[0], expected)
    assert type(ours) is not Cache and ours.layers[0].length == 2


@pytest.mark.slow
def test_a_cache_of_full_size_is_written_in_place():
    @dataclasses.dataclass
    class Static:
        keys: torch.Tensor
        position: torch.Tensor

    def step(x, cache):
        cache.keys.index_copy_(0, cache.position, x)
        cache.position += 1
        return cache.keys.sum(0)

    ours = Static(torch.zeros(4, 3), torch.tensor([0]))
    theirs, keys = copy.deepcopy(ours), ours.keys
    compiled = poros.compile(step, (torch.randn(1, 3), ours), fallback=False)
    for x in torch.randn(3, 1, 3):
        assert_same((compiled(x, ours), ours), (step(x, theirs), theirs))
    assert ours.keys is keys


def test_a_tensor_that_is_stored_in_a_dict_or_a_list():
    def step(x, state, log):
        state["h"] = state["h"] + x
        log.append(x * 2)
        return state["h"].relu()

    x = torch.randn(3)
    compiled = poros.compile(step, (x, {"h": x}, []))
    ours, theirs = ({"h": x + 1}, []), ({"h": x + 1}, [])
    assert_same((compiled(x, *ours), ours), (step(x, *theirs), theirs))


@pytest.mark.slow
def test_a_list_that_is_written_and_passed_twice_is_refused():
    def step(first, second):
        first[0] = first[0] + 1
        return second[0] * 2

    x = torch.randn(3)
    with pytest.raises(poros.PorosError, match="hold twice"):
        poros.compile(step, ([x], [x]))(shared := [x], shared)


@pytest.mark.slow
def test_an_object_that_is_held_twice():
    def step(first, second):
        first.keys = first.keys + 1
        return second.keys * 2

    layer, x = Layer(torch.zeros(2), 0), torch.randn(2)
    compiled = poros.compile(step, (layer, layer))
    assert_close(compiled(ours := Layer(x, 0), ours), (x + 1) * 2)
    with pytest.raises(poros.PorosError, match="second is not nested as it was"):
        compiled(layer, ours)


def test_a_registered_pytree_is_updated_too():
    class Pair:
        def __init__(self, parts):
            self.parts = parts

    def step(pair):
        pair.parts = [pair.parts[0] * 2]
        return Pair([pair.parts[0] + 1])

    # It has no keys for its parts, as the outputs of diffusers have none.
    pytree.register_pytree_node(Pair, lambda x: (list(x.parts), None), lambda x, _: Pair(list(x)))
    x = torch.randn(2)
    assert_close(poros.compile(step, (Pair([x]),))(ours := Pair([x])).parts, [x * 2 + 1])
    assert_close(ours.parts, [x * 2])


@pytest.mark.parametrize("held", [threading.Lock(), lambda: 0, torch.nn.ReLU(), {1}])
def test_what_is_more_than_its_attributes_is_refused(held):
    with pytest.raises(poros.PorosError, match=r"input layer\.length is a"):
        poros.compile(lambda layer: layer.keys + 1, (Layer(torch.ones(2), held),))


def test_a_cache_of_tuples_that_starts_empty():
    def step(x, past):
        present = tuple(torch.cat([each, x * scale], 1) for scale, each in enumerate(past, 1))
        return (x @ present[0].mT).softmax(-1) @ present[1], present

    past = poros.Input(min=(2, 0, 4), opt=(2, 4, 4), max=(2, 8, 4), names={1: "past"})
    compiled = reloaded(poros.compile(step, (torch.randn(2, 1, 4), (past, past)), fallback=False))
    ours = theirs = (torch.zeros(2, 0, 4),) * 2
    for x in torch.randn(4, 2, 1, 4):
        (actual, ours), (expected, theirs) = compiled(x, ours), step(x, theirs)
        assert_close((actual, ours), (expected, theirs))
