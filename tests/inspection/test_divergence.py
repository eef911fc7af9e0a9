"""Pairs that could fool a comparison by value. The catalogue of ports is in `test_ports.py`."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval

import poros_py as poros
from graphs.paddle.samples import normal

X, Y, IMAGE, TOKENS = normal(6, 8), normal(6, 8, seed=1), normal(2, 4, 6, 6), normal(2, 6, 8)
W, V, KERNEL = normal(8, 8, seed=2) / 3, normal(8, 8, seed=3) / 3, normal(4, 4, 3, 3, seed=4) / 6
FUTURE = torch.ones(6, 6, dtype=torch.bool).triu(1)


def faults(a, b, *inputs):
    found = poros.diff(a, b, inputs).divergences
    return [
        (each.a.aten.split(".")[1:2], each.b.aten.split(".")[1:2], each.cause) for each in found
    ]


def attend(x, mask=-1e9, scale=8**-0.5):
    scores = (x @ W * scale) @ (x @ V).mT + FUTURE * mask
    return scores.softmax(-1) @ x


def channels_last(x, padding_mode="constant", slope=0.1):
    x = F.leaky_relu(F.conv2d(x, KERNEL, padding=1).permute(0, 2, 3, 1), slope) @ W[:4, :4].T
    return F.conv2d(F.pad(x.tanh().permute(0, 3, 1, 2), [1] * 4, padding_mode), KERNEL)


def channels_first(x):
    x = F.conv2d(F.leaky_relu(F.conv2d(x, KERNEL, padding=1), 0.1), W[:4, :4, None, None])
    return F.conv2d(x.tanh(), KERNEL, padding=1)


def positions(is_by_exp):
    steps = torch.arange(8) / 8
    rates = (-math.log(1e4) * steps).exp() if is_by_exp else 1 / 1e4**steps
    return (torch.arange(500, 506)[:, None] * rates).sin()


SAME = {
    "scale moved past a matmul": (
        lambda x: (x * 0.3 @ W).tanh(), lambda x: (x @ W * 0.3).tanh(), X,
    ),
    "another size of mask": (attend, lambda x: attend(x, -1e4), TOKENS),
    "fused attention": (
        attend, lambda x: F.scaled_dot_product_attention(x @ W, x @ V, x, is_causal=True), TOKENS,
    ),
    "channels last": (channels_first, channels_last, IMAGE),
    "a softmax before an argmax": (lambda x: x.softmax(1).argmax(1), lambda x: x.argmax(1), X),
    "zeros like another value": (
        lambda x: torch.where(x > 0, x * 2, torch.zeros_like(x * 2)),
        lambda x: torch.where(x > 0, x, torch.zeros_like(x + 1)) * 2,
        X,
    ),
    "a stable softmax": (lambda x: x.softmax(1), lambda x: (x - x.amax(1, True)).softmax(1), X),
    "the same NaNs": (lambda x: x.log().relu() * 2, lambda x: (x.log() * 2).relu(), X),
    "a table rounded otherwise": (
        lambda x: (x + positions(True)) @ W, lambda x: (x + positions(False)) @ W, X,
    ),
    "a sum regrouped": (lambda x: x + x.sin() + x.cos(), lambda x: x.cos() + (x.sin() + x), X),
    "pooling before the ReLU": (
        lambda x: F.max_pool2d(x.relu(), 2), lambda x: F.max_pool2d(x, 2).relu(), IMAGE,
    ),
    "an RMS norm's default eps": (
        lambda x: F.rms_norm(x * 1e-3, [8]),
        lambda x: x * 1e-3 * ((x * 1e-3).square().mean(1, True) + 2**-23).rsqrt(),
        X,
    ),
    "a mask turned round": (
        lambda x: x.masked_fill(x < 0.5, 0) @ W, lambda x: (x * (x >= 0.5)) @ W, X,
    ),
    "sizes from data": (lambda x: x[x > 0].exp().sum(), lambda x: (x.exp() * (x > 0)).sum(), X),
    "complex values": (
        lambda x: torch.fft.rfft(x).abs(), lambda x: torch.fft.fft(x)[:, :5].abs(), X,
    ),
    "float16": (lambda x: (x * 0.1).tanh() * 3, lambda x: 3 * (x / 10).tanh(), X.half()),
    "nothing in the input": (lambda x: x.sin() * 2, lambda x: 2 * x.sin(), X[:0]),
}  # fmt: skip


@pytest.mark.parametrize("name", SAME)
def test_spellings_of_one_function_show_no_fault(name):
    a, b, x = SAME[name]
    assert faults(a, b, x) == []


DIFFERENT = {
    "behind a dead ReLU": (
        lambda x: (x @ W - 50).relu() + x, lambda x: (x @ W.T - 50).relu() + x, X,
        "matmul", "matmul", "transposed",
    ),
    "behind an argmax": (
        lambda x: (x * 2).argmax(1), lambda x: (x * 3).argmax(1), X, "mul", "mul", "2 in A and 3",
    ),
    "in a branch that is scaled to almost nothing": (
        lambda x: x + (x @ W).relu() * 1e-8, lambda x: x + (x @ W).tanh() * 1e-8, X,
        "relu", "tanh", "A computes relu, where B computes tanh",
    ),
    "under a large mask": (
        attend, lambda x: attend(x, scale=0.5), TOKENS, "mul", "mul", "0.353553 in A and 0.5",
    ),
    "a causal mask off by one": (
        lambda x: x @ W * torch.ones(6, 8).tril(), lambda x: x @ W * torch.ones(6, 8).tril(1), X,
        "tril", "tril", "diagonal is 0 in A and 1 in B",
    ),
    "another base in a table of positions": (
        lambda x: x * (1e4 ** (torch.arange(8) / -8)).cos(),
        lambda x: x * (1e3 ** (torch.arange(8) / -8)).cos(),
        X, "pow", "pow", "10000 in A and 1000 in B",
    ),
    "fused attention without its mask": (
        attend, lambda x: F.scaled_dot_product_attention(x @ W, x @ V, x), TOKENS,
        "add", "scaled_dot_product_attention", "B lacks A's add",
    ),
    "a shift that no argmax notices": (
        lambda x: x.argmax(1), lambda x: (x + torch.eye(8)[0] * 1e-3).argmax(1), X,
        "", "add", "extra add",
    ),
    "a scale that is moved and wrong": (
        lambda x: (x * 0.3 @ W).tanh(), lambda x: (x @ W * 0.4).tanh(), X,
        "mul", "mul", "0.3 in A and 0.4",
    ),
    "two ops in the other order": (
        lambda x: (x.relu() - 1) @ W, lambda x: (x - 1).relu() @ W, X, "", "", "",
    ),
    "in channels last": (
        channels_first, lambda x: channels_last(x, slope=0.2), IMAGE,
        "leaky_relu", "leaky_relu", "negative_slope",
    ),
    "after channels last": (
        channels_first, lambda x: channels_last(x, "reflect"), IMAGE, "conv2d", "conv2d", "reflect",
    ),
    "a NaN on one side": (
        lambda x: x.abs().sqrt() @ W, lambda x: x.sqrt() @ W, X, "abs", "sqrt", "B lacks A's abs",
    ),
    "beside NaNs on both sides": (
        lambda x: x.log() * 2, lambda x: x.log() * 3, X, "mul", "mul", "2 in A and 3",
    ),
    "one element": (
        lambda x: x.clamp(max=2.0).sin(), lambda x: x.clamp(max=2.001).sin(), X * 1.2,
        "clamp", "clamp", "max is 2 in A and 2.001",
    ),
    "integers": (
        lambda x: (x // 2 + 10**12) * 3,
        lambda x: (x.div(2, rounding_mode="trunc") + 10**12) * 3,
        torch.arange(-9, 9), "floor_divide", "div", "trunc",
    ),
    "constant inputs": (
        lambda x: x.sigmoid().exp() * 2, lambda x: x.tanh().exp() * 2, torch.ones(4),
        "sigmoid", "tanh", "A computes sigmoid",
    ),
    "the second output": (
        lambda x: (x.sin(), x.cumsum(0)), lambda x: (x.sin(), x.cumsum(1)), X,
        "cumsum", "cumsum", "dim is 0 in A and 1",
    ),
    "outputs in the other order": (
        lambda x: (x.sin(), x.cos()), lambda x: (x.cos(), x.sin()), X, "sin", "cos",
        "another value",
    ),
    "an output transposed": (
        lambda x: x @ W, lambda x: (x @ W).T, X, "matmul", "", "layouts differ",
    ),
    "an output's dtype": (lambda x: x > 0, lambda x: (x > 0).float(), X, "gt", "", "type"),
    "an output fewer": (lambda x: (x.sin(), x.cos()), lambda x: x.sin(), X, "cos", "sin", "number"),
    "a constant output": (lambda x: (x.sin(), 2), lambda x: (x.sin(), 3), X, "", "", "constant"),
    "a stray cast": (
        lambda x: x.sin() @ W, lambda x: x.sin().half().float() @ W, X, "sin", "to",
        "cast to float16",
    ),
    "a roll the other way": (
        lambda x: x.roll(1, 1) @ W, lambda x: x.roll(-1, 1) @ W, X, "roll", "roll", "shifts=[-1]",
    ),
    "an overflow that only float32 has": (
        lambda x: (x * 80).softmax(1),
        lambda x: (x * 80).exp() / (x * 80).exp().sum(1, True),
        X, "softmax", "exp", "overflow",
    ),
    "dropout left on": (
        lambda x: x.sin() @ W, lambda x: F.dropout(x.sin()) @ W, X, "sin", "dropout",
        "extra dropout",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", DIFFERENT)
def test_a_fault_is_located(name):
    a, b, x, ours, theirs, words = DIFFERENT[name]
    first = poros.diff(a, b, (x,)).first_divergence
    assert ours in first.a.aten and theirs in first.b.aten and words in first.cause, first


def test_inputs_in_the_other_order():
    ((_, _, cause),) = faults(lambda x, y: x @ W + y.sin(), lambda x, y: x @ W + x.sin(), X, Y)
    assert "input 1 in A, but input 0 in B" in cause


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()
        for each in self.norm.state_dict().values():
            each.copy_(torch.rand(each.shape) + 0.5)

    def forward(self, x):
        return x + self.act(self.norm(self.conv(x)))


@pytest.fixture
def blocks():
    return nn.Sequential(*(Block() for _ in range(4))).eval()


def folded(blocks):
    blocks = copy.deepcopy(blocks)
    for block in blocks:
        block.conv, block.norm = fuse_conv_bn_eval(block.conv, block.norm), nn.Identity()
    return blocks


def test_several_faults_are_each_found_with_their_own_error(blocks):
    port = copy.deepcopy(blocks)
    port[0].act, port[1].norm.eps, port[3].norm.eps = nn.GELU(), 2e-5, 1e-2
    port[3].conv.weight.data = port[3].conv.weight.data.transpose(0, 1)
    found = poros.diff(blocks, port, (IMAGE,)).divergences
    assert [each.b.layer for each in found] == ["in 0.act", "in 1.norm", "in 3.conv", "in 3.norm"]
    assert found[1].error < 1e-5 and 1e-3 < found[3].error < 1e-2


def test_a_folded_batch_norm_is_a_spelling_unless_it_is_folded_wrongly(blocks):
    assert faults(blocks, folded(blocks), IMAGE) == []
    port = copy.deepcopy(blocks)
    port[2].norm.eps = 1e-3
    (found,) = poros.diff(blocks, folded(port), (IMAGE,)).divergences
    assert found.b.layer == "in 2.conv" and "batch norm is folded" in found.cause


@pytest.mark.slow
def test_one_of_several_uses_of_one_block(blocks):
    def repeated(times):
        return nn.Sequential(*[blocks[0]] * times)

    assert "B lacks A's conv2d" in faults(repeated(4), repeated(3), IMAGE)[0][2]


class Unrolled(nn.Module):
    def __init__(self, lstm, order="ifgo"):
        super().__init__()
        self.lstm, self.order = lstm, order

    def forward(self, x):
        lstm, outputs = self.lstm, []
        h = c = x.new_zeros(len(x), 8)
        for step in x.unbind(1):
            gates = F.linear(step, lstm.weight_ih_l0, lstm.bias_ih_l0)
            gates = gates + F.linear(h, lstm.weight_hh_l0, lstm.bias_hh_l0)
            i, f, g, o = (gates.chunk(4, 1)[self.order.index(name)] for name in "ifgo")
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            outputs.append(h := o.sigmoid() * c.tanh())
        return torch.stack(outputs, 1)


@pytest.mark.slow
def test_an_unrolled_lstm_lines_up_with_the_op():
    lstm = nn.LSTM(8, 8, batch_first=True)

    def after(middle, slope=0.1):
        return lambda x: F.leaky_relu(middle(x @ W) @ V, slope)

    whole, right, wrong = (lambda x: lstm(x)[0]), Unrolled(lstm), Unrolled(lstm, "igfo")
    assert faults(after(whole), after(right), TOKENS) == []
    found = faults(after(whole), after(wrong, 0.2), TOKENS)
    assert [ours for ours, _, _ in found] == [["lstm"], ["leaky_relu"]]


class Counting(nn.Module):
    def __init__(self, gain, limit):
        super().__init__()
        self.gain, self.limit = gain, limit

    def forward(self, x):
        while bool(x.abs().sum() < 100):
            x = x * self.gain + 0.1
        return x.sin() if bool(x.max() > self.limit) else x.cos()


@pytest.mark.slow
def test_torchscript_loops_and_branches_are_followed():
    def script(gain=1.5, limit=0.0):
        return torch.jit.script(Counting(gain, limit))

    assert "1.5 in A and 1.6 in B" in faults(script(), script(gain=1.6), X)[0][2]
    assert "different branches" in faults(script(), script(limit=99.0), X)[0][2]


@pytest.mark.slow
def test_a_traced_model_agrees_with_its_source(blocks):
    traced = torch.jit.trace(blocks, IMAGE)
    assert faults(traced, blocks, IMAGE) == []
    blocks[1].conv.dilation = blocks[1].conv.padding = (2, 2)
    assert "dilation is [1, 1] in A and [2, 2] in B" in faults(traced, blocks, IMAGE)[0][2]


@pytest.mark.slow
def test_other_weights_end_the_search_early_with_advice(blocks):
    diff = poros.diff(blocks, nn.Sequential(*(Block() for _ in range(4))).eval(), (IMAGE,))
    assert diff.first_divergence.b.layer == "in 0.conv"
    assert any("copy_weights" in note for note in diff.values.notes)


def test_two_random_models_are_not_said_to_agree():
    diff = poros.diff(lambda x: F.dropout(x), lambda x: F.dropout(x), (X,))
    assert (diff.first_divergence is None) == diff.matches


def test_ops_that_agree_only_on_these_inputs_get_a_note():
    diff = poros.diff(lambda x: F.relu6(x) @ W, lambda x: F.relu(x) @ W, (X,))
    assert diff.first_divergence is None and "A's relu6 and B's relu" in diff.values.notes[0]
    assert poros.diff(F.relu6, lambda x: x.clamp(0, 6), (X,)).values.notes == []


@pytest.mark.slow
def test_a_wrong_table_that_every_layer_uses_is_one_fault():
    def rotating(base):
        def model(x):
            angles = torch.arange(6)[:, None] * base ** (torch.arange(8) / -8)
            cos, sin = angles.cos(), angles.sin()
            for _ in range(4):
                q, k = (each * cos + each.roll(4, 2) * sin for each in (x @ W, x @ V))
                x = (q @ k.mT).softmax(2) @ x + x
            return x

        return model

    assert faults(rotating(1e4), rotating(1e3), TOKENS) == [
        (["pow"], ["pow"], "the number is 10000 in A and 1000 in B")
    ]


class Accumulating(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        result = x + self.total
        self.total.add_(self.step)
        return result


def test_state_that_differs_shows_in_a_second_call():
    a = Accumulating(1)
    assert faults(a, Accumulating(1), X) == []
    assert "state" in faults(a, Accumulating(2), X)[0][2] and not a.total.any()
