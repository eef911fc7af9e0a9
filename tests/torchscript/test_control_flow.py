"""Scripted branches and loops, compiled once and then run down each of their paths."""
# TorchScript reads these functions as they are written.
# ruff: noqa: UP045, SIM108

from typing import Optional

import pytest
import torch
from torch import Tensor, nn

import poros_py as poros
from poros_py.testing import assert_matches

ROWS = poros.Input(min=(1, 4), opt=(3, 4), max=(6, 4))


def samples():
    """Every sign and magnitude that the models below tell apart, at several lengths."""
    generator = torch.Generator().manual_seed(0)
    for rows in (1, 2, 5, 6):
        for shift in (-3.0, -0.3, 0.3, 3.0):
            yield torch.randn(rows, 4, generator=generator) + shift


def compiled_and_right(model):
    scripted = torch.jit.script(model)
    compiled = poros.compile(scripted, (ROWS,))
    with torch.no_grad():
        for x in samples():
            ours, theirs = x.clone(), x.clone()
            assert_matches((compiled(ours), ours), (scripted(theirs), theirs))
    return compiled


def converted(compiled, op):
    return any(op in name for engine in compiled.report.engines for name in engine.ops)


def on_data(x):
    if x.sum() > 0:
        y = x.sin()
    else:
        y = x.cos()
    return y.tanh()


def on_shape(x):
    if x.size(0) > 3:
        y = x.sin()
    else:
        y = x.cos()
    return y.tanh()


def early_return(x):
    if x.mean() > 1:
        return x.sin()
    if x.mean() < -1 and x.size(0) > 1:
        return x.cos()
    return x.tanh()


def until_small(x):
    while x.abs().max() > 0.5:
        x = x.sin() * x.cos()
    return x.tanh()


def over_rows(x):
    h = torch.zeros(4)
    for i in range(x.size(0)):
        h = h.sin() + x[i].cos()
    return h.tanh()


@pytest.mark.parametrize("model", [on_data, on_shape, early_return, until_small, over_rows])
def test_each_block_gets_an_engine(model):
    compiled = compiled_and_right(model)
    assert all(converted(compiled, op) for op in ("sin", "cos", "tanh"))
    assert not compiled.report.fallbacks


def scalars_from_a_branch(x):
    if x.sum() > 0:
        count, scale, flag = 2, 0.5, True
    else:
        count, scale, flag = x.size(0), float(x.max()), False
    return (x * scale + count if flag else x - count), count, flag


def other_sizes(x):
    y = x[:, :1] if x.sum() > 0 else x * 2
    return y + x


def other_rank_and_dtype(x):
    y = x.sum(0).long() if x.sum() > 0 else x
    return x + y


def optional_from_a_branch(x):
    bias: Optional[Tensor] = None
    if x.sum() > 0:
        bias = x.exp()
    return x * 2 if bias is None else x + bias


def containers_changed_in_a_branch(x):
    parts, named = [x], {"a": x}
    if x.sum() > 0:
        parts.append(x * 2)
        named["a"] = x + 1
    return torch.stack(parts).sum(0) + named["a"]


def written_in_a_branch(x):
    y = x * 2
    first = y[0]
    if x.sum() > 0:
        y += 1
        y[:, 1] = 7
    return y, first


def input_written_in_a_branch(x):
    if x.sum() > 0:
        x.mul_(2)
    return x + 1


def written_after_a_branch(x):
    y = x + 1
    if x.sum() > 0:
        y = y * 2
    return y.relu_()


def perhaps_empty(x):
    large = x[x > 2]
    return large.max() if large.numel() > 0 else large.sum() - 1


def carried_scalars(x):
    total, weight, odd = 0, 1.0, False
    h = x[0]
    for i in range(1, x.size(0)):
        total += i
        weight *= 0.5
        odd = not odd
        h = h + x[i] * weight - x[i - 1]
    return (-h if odd else h) + total, total, weight


def breaks_and_continues(x):
    h = torch.zeros(4)
    for i in range(x.size(0)):
        if x[i, 0] < 0:
            continue
        if h.sum() > 10:
            break
        h = h + x[i]
    return h


def returns_from_a_loop(x):
    for i in range(x.size(0)):
        if x[i].sum() > 1:
            return x[i] * i
    return x[0] - 1


def fixed_count_with_a_break(x):
    steps = 0
    for _ in range(5):
        if x.abs().max() < 1:
            break
        x = x / 2
        steps += 1
    return x, steps


def counted_by_data(x):
    for _ in range(int(x[0, 0])):
        x = x * 0.5 + 1
    return x


def growing(x):
    y = x[:1]
    for row in x:
        y = torch.cat([y, y.mean(0, keepdim=True) + row])
    return y * 2


def filtered(x):
    kept = [x[0]]
    for row in x.unbind(0):
        if row.sum() > 0:
            kept.append(row * 2)
    return torch.stack(kept, 1), len(kept)


def in_chunks(x):
    parts: list[Tensor] = []
    for start in range(0, x.size(0), 2):
        parts.append(x[start : start + 2].softmax(0))
    return torch.cat(parts) + x


def preallocated(x):
    out = torch.zeros_like(x)
    h = torch.zeros(4)
    for i in range(x.size(0)):
        h += x[i]
        out[i] = h.tanh()
    return out, h


def written_then_replaced(x):
    h = torch.ones(4)
    for i in range(x.size(0)):
        h += x[i]
        h = h.tanh()
    return h


def none_at_first(x):
    h: Optional[Tensor] = None
    for i in range(x.size(0)):
        h = x[i] if h is None else h * 0.5 + x[i]
    assert h is not None
    return h


def broadcast_at_first(x):
    total = torch.zeros(1)
    for i in range(x.size(0)):
        total = total + x[i]
    return total


def nested(x):
    total = torch.zeros(4)
    for i in range(x.size(0)):
        for j in range(i + 1):
            total = total + x[i] * x[j]
    return total


def list_of_numbers(x):
    best: list[int] = []
    weights = [1.0, 2.0, 4.0, 8.0]
    total = 0.0
    for i in range(x.size(0) - 1, -1, -1):
        best.append(int(x[i].argmax()))
        total += weights[best[-1]]
    return torch.tensor(best), total


def shrinking(x):
    while x.size(0) > 1:
        x = x[1:] + x[:-1]
    return x


def beyond_unrolling(x):
    for _ in range(1100):
        x = x + 0.25
    return x


@pytest.mark.parametrize(
    "model",
    [
        scalars_from_a_branch,
        other_sizes,
        other_rank_and_dtype,
        optional_from_a_branch,
        containers_changed_in_a_branch,
        written_in_a_branch,
        input_written_in_a_branch,
        written_after_a_branch,
        perhaps_empty,
        carried_scalars,
        breaks_and_continues,
        returns_from_a_loop,
        fixed_count_with_a_break,
        counted_by_data,
        growing,
        filtered,
        in_chunks,
        preallocated,
        written_then_replaced,
        none_at_first,
        broadcast_at_first,
        nested,
        list_of_numbers,
        shrinking,
        pytest.param(beyond_unrolling, marks=pytest.mark.slow),
    ],
)
def test_every_path_is_right(model):
    compiled_and_right(model)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.input, self.hidden, self.head = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, x):
        steps = x.unbind(0)
        h = torch.zeros(8)
        outputs: list[Tensor] = []
        for i in range(len(steps)):
            h = torch.tanh(self.input(steps[i]) + self.hidden(h))
            outputs += [h]
        return self.head(torch.stack(outputs)).softmax(-1), h


def test_a_written_out_rnn_serves_any_length_with_one_loop():
    scripted = torch.jit.script(Recurrent())
    compiled = poros.compile(scripted, (poros.Input(min=(2, 4), opt=(8, 4), max=(40, 4)),))
    for length in (2, 17):
        x = torch.randn(length, 4)
        assert_matches(compiled(x), scripted(x))
    assert converted(compiled, "softmax")
    assert sum("tanh" in op for engine in compiled.report.engines for op in engine.ops) == 1


@torch.jit.interface
class Expert(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        pass


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)])

    def forward(self, x):
        expert: Expert = self.experts[int(x[0, :3].argmax())]
        return expert.forward(x)


def test_a_module_chosen_by_data():
    assert converted(compiled_and_right(Routed()), "linear")


def asserts_on_data(x):
    if x.max() > 100:
        raise ValueError("too large")
    return x.sin()


def asserts_inside_a_branch(x):
    if x.sum() > 0:
        assert x.max() <= 100, "too large"
    return x.sin()


@pytest.mark.parametrize("model", [asserts_on_data, asserts_inside_a_branch])
def test_a_raise_that_depends_on_data_is_kept(model):
    compiled = compiled_and_right(model)
    with pytest.raises((poros.PorosError, RuntimeError), match="too large"):
        compiled(torch.full((2, 4), 101.0))


def asserts_on_shape(x):
    assert x.size(0) < 5, "too long"
    return x.sin()


def ambiguous_write(x):
    y = x + 1
    z = y if x.sum() > 0 else y * 2
    z += 1
    return y, z


def written_after_append(x):
    h = torch.zeros(4)
    seen: list[Tensor] = []
    for i in range(x.size(0)):
        h += x[i]
        seen.append(h)
    return torch.stack(seen)


def two_ranks(x):
    return x.sum(0) if x.sum() > 0 else x


def returns_a_varying_list(x):
    return x[x > 0].unbind(0)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (asserts_on_shape, r"too long at .*\.py:\d+: assert x.size"),
        (ambiguous_write, r"in-place op at .*\.py:\d+: z \+= 1 may or may not"),
        (written_after_append, r"in-place op at .*\.py:\d+: h \+= x\[i\] may or may not"),
        (two_ranks, r"prim::If at .*\.py:\d+: return x.sum.*1-D.*2-D"),
        (returns_a_varying_list, "list whose length depends on data"),
    ],
)
def test_what_cannot_be_represented_is_refused(model, message):
    with pytest.raises(poros.PorosError, match=message):
        poros.compile(torch.jit.script(model), (ROWS,))


def with_cond(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)).tanh()


def with_while_loop(x):
    [y] = torch.while_loop(lambda x: x.abs().max() > 0.5, lambda x: (x.sin() * x.cos(),), (x,))
    return y.tanh()


@pytest.mark.parametrize(("model", "plain"), [(with_cond, on_data), (with_while_loop, until_small)])
def test_pytorchs_own_control_flow(model, plain):
    compiled = poros.compile(model, (ROWS,))
    for x in samples():
        assert_matches(compiled(x), plain(x))
    assert all(converted(compiled, op) for op in ("sin", "cos", "tanh"))
