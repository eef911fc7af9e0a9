"""What `forward` keeps between calls is carried."""

import collections
import dataclasses
import types

import pytest
import torch
from torch import nn

import poros_py as poros
from tests.state.stateful import assert_runs_alike, from_none, module, slow, zeros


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
