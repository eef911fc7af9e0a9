"""State that cannot be carried is refused, with its line and a way out."""

import itertools
import random

import numpy
import pytest
import torch

import poros_py as poros
from poros_py.testing import assert_matches
from tests.state.stateful import assert_runs_alike, from_none, module, slow, zeros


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
