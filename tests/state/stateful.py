"""Modules that keep something between calls, and a comparison over several calls."""

import copy
import functools

import pytest
import torch
from torch import nn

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


def from_none(self, x):
    self.h = x * 1 if self.h is None else self.h * 0.5 + x
    return self.h + 1
