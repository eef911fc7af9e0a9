"""Caches, logs and hooks that no later call depends on are no state."""

import functools
import random

import numpy
import pytest
import torch
from torch import nn

import poros_py as poros
from tests.state.stateful import assert_runs_alike, module, slow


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


def test_a_hook_that_collects_features():
    model, features = nn.Linear(3, 3), []
    model.register_forward_hook(lambda _, inputs, output: features.append(output))
    compiled = poros.compile(model, (torch.randn(3),))
    assert not features
    assert_runs_alike(compiled, model)
