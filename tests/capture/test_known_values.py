"""Branches on weights and constants are taken; those on inputs or on state are still refused."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poros_py as poros

X = torch.randn(2, 3)


class Flagged(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.scale, self.times = step, nn.Parameter(torch.rand(3) + 1), torch.arange(3.0)
        self.register_buffer("is_ready", torch.tensor(True))
        self.register_buffer("count", torch.tensor(2))

    def forward(self, x):
        return self.step(self, x)


def on_a_flag(self, x):
    return x * self.scale if self.is_ready else x - x.mean()


def on_a_count(self, x):
    for _ in range(self.count):
        x = x.sin() + self.count
    return x if self.count.item() == 0 else x * 2


def on_constants(self, x):
    steps = torch.tensor([0.0, 0.5, 2.0]).diff()
    is_sorted = (steps < 0).all() or (self.times[1:] > self.times[:-1]).all()
    return x * self.scale if is_sorted and self.scale.min() > 0 else -x


def within_an_op(self, x):
    return [piece * 2 for piece in x.tensor_split(self.count.item(), 1)]


@pytest.mark.parametrize("step", [on_a_flag, on_a_count, on_constants, within_an_op])
def test_the_branch_is_taken_and_saved(step, tmp_path):
    model = Flagged(step)
    compiled = poros.compile(model, (poros.Input(min=(2, 3), max=(5, 3)),), fallback=False)
    compiled.save(tmp_path / "model.poros")
    assert_close(poros.load(tmp_path / "model.poros")(x := torch.randn(4, 3)), model(x))


def test_weights_for_the_other_side_give_no_answer():
    model = Flagged(on_a_flag)
    compiled = poros.compile(model, (X,))
    with pytest.raises(poros.PorosError, match=r"assertion failed.*if self.is_ready"):
        compiled.load_weights(model.state_dict() | {"is_ready": torch.tensor(False)})
        compiled(X)


def counting(self, x):
    y = x * 2 if self.count < 100 else x
    self.count += 1
    return y


def counting_anew(self, x):
    y = x * 2 if self.count < 100 else x
    self.count = self.count + 1
    return y


def counting_in_a_plain_tensor(self, x):
    y = x * 2 if self.times[0] < 100 else x
    self.times[0] += 1
    return y


def through_a_view(self, x):
    seen = torch.zeros(2)
    seen[0] = x[0, 0]
    return x * 2 if seen.sum() < 100 else x


def by_chance(self, x):
    return x * 2 if torch.rand(()) < 2 else x


def on_an_input(self, x):
    return x * 2 if self.count < x.sum() + 100 else x


@pytest.mark.parametrize(
    "step",
    [counting, counting_anew, counting_in_a_plain_tensor, through_a_view, by_chance, on_an_input],
)
def test_what_a_later_call_could_turn_is_refused(step):
    with pytest.raises(poros.PorosError, match=r"x \* 2 if .*torch.where or torch.cond"):
        poros.compile(Flagged(step), (X,), verify=False)


def test_an_op_that_asks_about_an_input_is_refused():
    with pytest.raises(poros.PorosError, match=r"unbind.*torch.where or torch.cond"):
        poros.compile(lambda x: x[x > 0].unbind(), (X,))


def test_a_check_of_state_is_still_made_on_each_call():
    def checked(self, x):
        if self.count > 9:
            raise ValueError("too many calls")
        self.count += 4
        return x * self.count

    compiled = poros.compile(Flagged(checked), (X,), verify=False)
    assert_close([compiled(X), compiled(X)], [X * 6, X * 10])
    with pytest.raises(poros.PorosError, match="an assertion failed"):
        compiled(X)
