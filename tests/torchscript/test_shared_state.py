"""State that the TorchScript oracle and the captured graph could get wrong in the same way."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poros_py as poros

X = torch.ones(2)


@torch.jit.script
class Box:
    def __init__(self):
        self.total = torch.zeros(2)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = self.cell = self.first = self.last = self.twin = torch.zeros(2)
        self.box = Box()

    def forward(self, x):
        self.hidden, self.cell = self.hidden + x, self.cell - 2 * x
        self.box.total = self.box.total + 3 * x
        self.last = self.twin = self.last + self.twin + x
        return self.hidden * 1, self.cell + self.first, self.box.total * 1, self.last * 1


def test_attributes_that_start_as_one_tensor_or_lie_in_an_object():
    scripted, eager = torch.jit.script(Recurrent()), Recurrent()
    fast, expected = poros.compile(scripted, (X,)), [eager(X) for _ in range(3)]
    assert_close([fast(X) for _ in range(3)], expected)
    assert_close([scripted(X) for _ in range(3)], expected)


class Follower(nn.Module):
    def __init__(self):
        super().__init__()
        self.leader, self.follower = torch.zeros(2), torch.zeros(2)

    def forward(self, x):
        self.leader.add_(x)
        seen = self.follower * 1
        self.follower = self.leader
        return seen


def test_a_write_through_an_alias_from_the_call_before_is_refused():
    with pytest.raises(poros.PorosError, match=r"follower and leader share memory.*clone, at"):
        poros.compile(torch.jit.script(Follower()), (X,))
