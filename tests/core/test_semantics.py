"""Writes, aliases and sizes that depend on data: what PyTorch does beyond one op at a time."""

import copy

import pytest
import torch
from torch import nn

import poros_py as poros
from poros_py.testing import assert_matches, check


def through_a_slice(x):
    y = x[..., :2] * 2
    y[:, 2:] *= 3
    return y


def through_a_transpose(x):
    y = x + 1
    y.transpose(1, 2)[0, 1].zero_()
    return y


def seen_by_an_earlier_view(x):
    y = x + 1
    view = y.view(-1)
    y.mul_(2)
    return view


def through_dropout(x):
    y = x + 1
    torch.nn.functional.dropout(y, training=False).relu_()
    return y


def read_before_and_after(x):
    y = x + 1
    before = y * 2
    y.sub_(5)
    return before, y


def keeping_the_targets_dtype(x):
    y = x.half()
    y += x
    return y


def into_a_fresh_tensor(x):
    y = torch.zeros(3, 4, 5)
    y[1] = x[0]
    y[..., ::2] += 1
    return y


def under_no_grad_and_autocast(x):
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        return x.exp().add_(1)


@pytest.mark.parametrize(
    "model",
    [
        through_a_slice,
        through_a_transpose,
        seen_by_an_earlier_view,
        through_dropout,
        read_before_and_after,
        keeping_the_targets_dtype,
        into_a_fresh_tensor,
        under_no_grad_and_autocast,
    ],
)
def test_writes_inside_the_model(model):
    check(model, (torch.randn(1, 4, 5),))


def test_a_written_input(poros_device):
    def model(x, y):
        before = x + y
        x[:, 0].mul_(2)
        return before, x

    spec = poros.Input(min=(1, 3), max=(4, 3), names={0: "n"})
    compiled = check(model, (spec, spec))
    for device in {"cpu", poros_device}:
        x, y = torch.randn(3, 2, device=device).T, torch.randn(2, 3, device=device)
        expected = model(x.clone(), y)
        result = compiled(x, y)
        assert_matches(result, expected)
        assert result[1] is x
    with pytest.raises(poros.PorosError, match="shares memory"):
        compiled(x, x)


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("state", torch.zeros(2, 3))

    def forward(self, x):
        self.state.add_(x.sum(0) if x.shape[0] > 2 else x)
        return self.state


def test_a_written_buffer_is_state_that_starts_as_the_models():
    model = Accumulator()
    compiled = check(model, (poros.Input(min=(2, 3), max=(5, 3)),))
    assert not model.state.any()
    results, expected = [], []
    for rows in (2, 5, 2):
        x = torch.randn(rows, 3)
        results.append(compiled(x))
        expected.append(model(x).clone())
    assert_matches(results, expected)


def test_a_batch_norm_in_training_updates_its_own_statistics():
    class Twice(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x), self.running_mean * 1

    model = Twice(3)
    compiled, twin = poros.compile(model, (torch.randn(8, 3),)), copy.deepcopy(model)
    for x in torch.randn(2, 8, 3):
        assert_matches(compiled(x), twin(x))
    assert not model.running_mean.any()


def test_outputs_that_alias(poros_device):
    weight = torch.randn(3, device=poros_device)

    def model(x):
        y = x + 1
        return x, x.view(-1), y, y, y[0], weight, weight[:2]

    x = torch.randn(2, 3, device=poros_device)
    compiled = check(model, (x,))
    first = compiled(x)
    assert first[0] is x
    assert first[2] is first[3]
    for result in first[2:]:
        result.zero_()
    assert_matches(compiled(x), model(x))


def test_the_same_tensor_twice_as_an_example():
    x = torch.randn(3)
    assert_matches(check(lambda a, b: a - 2 * b, (x, x))(x, -x), 3 * x)


def test_a_size_that_depends_on_data():
    def model(x):
        return (x * 2)[x < 0.5] + 1, x.tanh()

    compiled = poros.compile(model, (torch.randn(10),))
    assert compiled.report.engines and compiled.report.fallbacks
    assert all("depends on a tensor's values" in each.reason for each in compiled.report.fallbacks)
    for x in (torch.randn(10), torch.ones(10), torch.zeros(10)):
        assert_matches(compiled(x), model(x))


def test_a_number_that_depends_on_data():
    def model(x):
        top = x.argmax().item()
        return x * top, top

    x = torch.randn(5)
    compiled = poros.compile(model, (x,))
    assert_matches(compiled(-x), model(-x))


def test_empty_tensors():
    def model(empty, x):
        return torch.cat([empty, x], -1), empty.sum(), empty * 2, x[:0], x + x[:, :0].sum(1, True)

    inputs = (torch.randn(0), torch.randn(2, 3).half())
    assert_matches(check(model, inputs)(*inputs), model(*inputs))


def test_as_strided_sees_the_layout_that_pytorch_had():
    def model(x):
        y = x.T * 2  # Laid out as x is, and so not contiguous.
        return y.as_strided((2, 2), (1, 3)), y[1:].as_strided((3,), (2,))

    check(model, (torch.randn(3, 4),))


def test_a_check_on_data_is_made_on_every_call():
    def model(x, count):
        n = count.item()
        torch._check(n == 3)
        return x[:n] * 2

    x = torch.randn(5)
    compiled = poros.compile(model, (x, torch.tensor(3)))
    with pytest.raises(RuntimeError, match="assertion failed"):
        compiled(x, torch.tensor(2))
