"""What `forward` keeps between calls is carried, or refused with its line and a way out."""

import collections
import copy
import dataclasses
import functools
import itertools
import random
import types

import numpy
import pytest
import torch
from torch import nn

import poros_py as poros
from poros_py.testing import assert_matches

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def module(step, **attributes):
    """A module with these attributes whose forward is `step`."""
    model = type(step.__name__, (nn.Module,), {"forward": step})()
    for name, value in copy.deepcopy(attributes).items():
        setattr(model, name, value)
    return model


def zeros():
    return torch.zeros(3)


def assert_runs_alike(compiled, eager, shapes=((3,),) * 6):
    for shape in shapes:
        x = torch.randn(shape)
        with torch.no_grad():
            assert_matches(compiled(x), eager(x.clone()), atol=1e-5, rtol=1e-4)


def summing(self, x):
    self.h = self.h + x
    return self.h


def adding_in_place(self, x):
    self.h += x
    return self.h * 1


def through_data(self, x):
    self.h.data = self.h.data * 0.5 + x
    return self.h * 1


def counting_in_a_tensor(self, x):
    self.n += 1
    return x * self.n


def delaying(self, x):
    old, self.h, self.g = self.h, self.g, x
    return old


def copying_twice(self, x):
    y = self.h - self.g * 2 + x
    self.h.copy_(y)
    self.g.copy_(y)
    return y


def parting(self, x):
    self.h, self.g = self.h + x, self.g - self.h
    return self.g * 2


def swapping(self, x):
    self.h, self.g = self.g, self.h
    return x + self.h


def in_a_list(self, x):
    self.h[1] = self.h[0] + self.h[1] + x
    return self.h[1] * 2


def into_a_list_item(self, x):
    self.h[0][1:].add_(x[1:])
    return self.h[0] * 2


def in_a_dict(self, x):
    self.h["a"]["b"] = self.h["a"]["b"] * 0.5 + x
    return self.h["a"]["b"] * 2


def in_a_tuple(self, x):
    self.h = (self.h[1] + x, self.h[0] * 2)
    return self.h[0] - self.h[1]


def in_a_deque(self, x):
    self.h.append(x)
    return torch.stack(list(self.h)).mean(0)


def in_an_object(self, x):
    self.h.total = self.h.total + x
    return self.h.total * 2


@dataclasses.dataclass(frozen=True, slots=True)
class Pair:
    total: torch.Tensor
    last: torch.Tensor


def as_an_object(self, x):
    y, self.h = self.h.last * self.h.total, Pair(self.h.total + x, x)
    return y


def in_children(self, x):
    return self.children_[1](self.children_[0](x))


def from_none(self, x):
    self.h = x * 1 if self.h is None else self.h * 0.5 + x
    return self.h + 1


def from_nothing(self, x):
    if not hasattr(self, "h"):
        self.h = x
    return x - self.h


def zeros_at_first(self, x):
    if self.h is None:
        self.h = torch.zeros_like(x)
    self.h = self.h + x
    return self.h.tanh()


def with_a_flag(self, x):
    y, self.is_first = x * 2 if self.is_first else x + 1, False
    return y


def round_a_ring(self, x):
    self.h[self.at] = x
    self.at = (self.at + 1) % 3
    self.calls += 1
    return self.h.sum(0) + self.h[0]


def broadcast_once(self, x):
    self.h = self.h + x
    return x + self.h


def in_a_window(self, x):
    self.h = torch.cat([self.h, x[None]])[-2:]
    return self.h.mean(0)


CARRIED = {
    "attribute": (summing, {"h": zeros()}),
    "buffer": (summing, {"h": None}),
    "in place": (adding_in_place, {"h": zeros()}),
    "tensor counter": (counting_in_a_tensor, {"n": torch.tensor(0)}),
    "delay line": (delaying, {"h": zeros(), "g": zeros() + 1}),
    "list": (in_a_list, {"h": [zeros() + 1, zeros()]}),
    "None at first": (from_none, {"h": None}),
    "zeros at first": (zeros_at_first, {"h": None}),
}
MORE = {
    ".data": (through_data, {"h": zeros()}),
    "one value for two": (copying_twice, {"h": zeros(), "g": zeros() + 1}),
    "one tensor at first": (parting, dict.fromkeys("hg", zeros() + 1)),
    "swap": (swapping, {"h": zeros(), "g": zeros() + 1}),
    "list item in place": (into_a_list_item, {"h": [zeros()]}),
    "dict": (in_a_dict, {"h": {"a": {"b": zeros()}}}),
    "tuple": (in_a_tuple, {"h": (zeros(),) * 2}),
    "full deque": (in_a_deque, {"h": collections.deque([zeros()] * 20, 20)}),
    "filling deque": (in_a_deque, {"h": collections.deque(maxlen=3)}),
    "object": (in_an_object, {"h": types.SimpleNamespace(total=zeros())}),
    "new object": (as_an_object, {"h": Pair(zeros(), zeros())}),
    "children": (in_children, {"children_": [module(summing, h=zeros()) for _ in range(2)]}),
    "missing at first": (from_nothing, {}),
    "flag": (with_a_flag, {"is_first": True}),
    "ring": (round_a_ring, {"h": torch.zeros(3, 3), "at": 0, "calls": 0}),
    "broadcast": (broadcast_once, {"h": torch.ones(1)}),
    "window": (in_a_window, {"h": torch.zeros(0, 3)}),
}


@pytest.mark.parametrize("name", [*CARRIED, *map(slow, MORE)])
def test_state_is_carried(name):
    step, attributes = (CARRIED | MORE)[name]
    model, twin = module(step, **attributes), module(step, **attributes)
    for each in (model, twin) if name == "buffer" else ():
        del each.h
        each.register_buffer("h", zeros())
    compiled = poros.compile(model, (torch.randn(3),))
    assert compiled.report.engines
    assert_runs_alike(compiled, twin)
    if name in ("attribute", "zeros at first"):
        assert len(compiled.report.engines) == 1
    fresh = module(step, **attributes | ({"h": zeros()} if name == "buffer" else {}))
    assert_runs_alike(model, fresh)


TOTAL = torch.zeros(3)


def test_closures_globals_and_class_attributes(monkeypatch):
    monkeypatch.setitem(globals(), "TOTAL", first := zeros())
    last = zeros()

    class Shared:
        top = zeros()

    def model(x):
        global TOTAL
        nonlocal last
        TOTAL, Shared.top = TOTAL + x, Shared.top.maximum(x)
        y, last = TOTAL + Shared.top - last, x
        return y

    compiled = poros.compile(model, (torch.randn(3),))
    assert TOTAL is first and not last.any() and not Shared.top.any()
    assert_runs_alike(compiled, model)


def test_a_buffer_that_decays_in_place_under_dynamic_shapes():
    model = module(lambda self, x: x * self.h.mul_(0.5))
    model.register_buffer("h", zeros() + 1)
    compiled = poros.compile(model, (poros.Input(min=(1, 2, 3), max=(3, 2, 3)),), verify=False)
    assert_runs_alike(compiled, model, [(1, 2, 3), (3, 2, 3)])


def test_a_recurrent_layer_over_chunks_of_any_length():
    def streaming(self, x):
        y, self.h = self.gru(x, self.h)
        return y

    model = module(streaming, gru=nn.GRU(3, 8), h=None)
    compiled = poros.compile(model, (poros.Input(min=(2, 1, 3), max=(5, 1, 3)),))
    assert_runs_alike(compiled, model, [(n, 1, 3) for n in (2, 5, 3)])


@pytest.mark.slow
def test_one_graph_variant_sets_what_another_reads():
    def prefill_or_step(self, x):
        if x.shape[0] > 1:
            self.h = x.sum(0)
            return x * 2
        return x + self.h

    model = module(prefill_or_step, h=zeros())
    compiled = poros.compile(model, (poros.Input(min=(1, 3), max=(4, 3)),))
    assert_runs_alike(compiled, model, [(n, 3) for n in (1, 3, 1, 1, 2, 1)])


def caching_a_table(self, x):
    if self.table is None or x.shape[0] > self.length:
        self.length, self.table = x.shape[0], torch.arange(x.shape[0]).float().sin()
    return x + self.table[: x.shape[0]]


def caching_by_size(self, x):
    if (key := (x.shape[0], x.device)) not in self.tables:
        self.tables[key] = torch.arange(x.shape[0]).cos()
    return x + self.tables[key] + ramp(x.shape[0])


@functools.lru_cache
def ramp(n):
    return torch.arange(n) / n


def keeping_the_last_map(self, x):
    self.table = (x[:, None] * x).softmax(-1)
    return self.table @ x


def keeping_statistics(self, x):
    self.length += x.shape[0]
    self.log.append(x.sum())
    self.table = x.max().item()
    return x * 2


def drawing_for_training_only(self, x):
    is_dropped = self.training and numpy.random.rand() < 0.5
    draw = random.random()
    return x if is_dropped or (self.training and draw < 0.5) else x * 2


@pytest.mark.parametrize(
    "step",
    [
        caching_a_table,
        caching_by_size,
        keeping_the_last_map,
        slow(keeping_statistics),
        slow(drawing_for_training_only),
    ],
)
def test_what_is_cached_or_only_written_is_not_state(step, tmp_path):
    model = module(step, table=None, tables={}, length=0, log=[]).eval()
    compiled = poros.compile(model, (poros.Input(min=(2,), opt=(4,), max=(9,)),))
    assert (model.table, model.length, model.log) == (None, 0, [])
    compiled.export_plan(tmp_path / "stateless.plan")
    assert_runs_alike(compiled, model, [(3,), (9,), (2,)])


def counting(self, x):
    self.n += 1
    return x * self.n


def counting_to_a_hundred(self, x):
    self.n += 1
    return x * 2 if self.n < 100 else x


def growing(self, x):
    self.h = torch.cat([self.h, x])
    return self.h.sum()


def remembering_all(self, x):
    self.log.append(x)
    return sum(self.log)


def drawing(self, x):
    return x * 2 if self.rng.random() < 1e-9 else x + 1


def drawing_with_numpy(self, x):
    return x + numpy.random.rand()


def drawing_with_torch(self, x):
    return x + torch.rand(3, generator=self.generator)


def taking_the_next(self, x):
    return x * next(self.steps)


def counting_in_an_array(self, x):
    self.array[0] += 1
    return x * float(self.array[0])


def sharing_memory(self, x):
    y = self.g + self.h.add_(x)
    self.g = self.h
    return y


def warming_up(self, x):
    y, self.n = (x * 2 if self.n else None), 1
    return y


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (counting, r"self.n at .*py:\d+: self.n \+= 1.*reads it at .*x \* self.n.*torch.tensor"),
        slow(counting_to_a_hundred, r"reads it at .*self.n < 100"),
        slow(growing, r"self.h at .*torch.cat.*from float32\[3\] to float32\[27\].*full size"),
        slow(remembering_all, r"self.log at .*append.*reads it at .*sum\(self.log\)"),
        slow(drawing, r"random number at .*1e-9.*torch.rand"),
        slow(drawing_with_numpy, r"random number at .*numpy.random.rand"),
        (drawing_with_torch, r"torch.Generator at .*generator=self.generator"),
        (taking_the_next, r"self.steps at .*next\(self.steps\)"),
        slow(counting_in_an_array, r"self.array at .*\+= 1"),
        slow(sharing_memory, r"shares memory.*clone"),
        (warming_up, r"self.n at .*its results change.*compile it then"),
    ],
)
def test_other_state_is_refused(step, message):
    model = module(step, n=0, h=zeros(), g=zeros(), log=[], array=numpy.zeros(1))
    model.rng, model.generator, model.steps = random.Random(0), torch.Generator(), itertools.count()
    with pytest.raises(poros.PorosError, match=message):
        poros.compile(model, (torch.randn(3),), verify=False)
    assert (model.n, model.log, model.array[0], next(model.steps)) == (0, [], 0, 0)
    assert model.rng.random() == random.Random(0).random()
    assert_matches(model.h, zeros())


def test_state_whose_shape_follows_the_input_is_refused():
    with pytest.raises(poros.PorosError, match=r"self.h at .*one size of that axis"):
        poros.compile(module(from_none, h=None), (poros.Input(min=(1, 3), max=(4, 3)),))


def test_a_dynamic_size_is_not_looked_up_in_a_set():
    with pytest.raises(poros.PorosError, match=r"looked up .*in \{5, 7\}"):
        poros.compile(lambda x: -x if x.shape[0] in {5, 7} else x, poros.Input(min=(2,), max=(9,)))


def test_a_hook_that_collects_features():
    model, features = nn.Linear(3, 3), []
    model.register_forward_hook(lambda _, inputs, output: features.append(output))
    compiled = poros.compile(model, (torch.randn(3),))
    assert not features
    assert_runs_alike(compiled, model)


@pytest.mark.slow
def test_the_way_out_for_a_position_counter():
    def writing_at(self, x):
        self.keys[self.at] = x
        self.at += 1
        return self.keys.cumsum(0)

    model = module(writing_at, keys=torch.zeros(64, 3), at=0)
    with pytest.raises(poros.PorosError, match=r"torch.tensor\(0\)"):
        poros.compile(model, (torch.randn(3),))
    model.at = torch.tensor(0)
    assert_runs_alike(poros.compile(model, (torch.randn(3),)), model)


def test_a_view_of_a_written_buffer_is_refused():
    model = module(lambda self, x: self.h.add_(x) + self.head.sum(), h=zeros())
    model.head = model.h[:2]
    with pytest.raises(poros.PorosError, match="another view"):
        poros.compile(model, (torch.randn(3),), verify=False)
