"""Writes to slices are taken out of a trace without a second trace, and mean the same."""

import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from poros_py.capture import tracing
from poros_py.graph.in_place import remove_unobserved_writes
from poros_py.testing import check

VIEWS = [
    lambda x: x[1:],
    lambda x: x[..., ::2],
    lambda x: x[-1] if x.ndim > 1 else x[:1],
    torch.ops.aten.alias,
]
WRITES = [
    lambda part, value: part.copy_(value),
    lambda part, value: part.add_(value),
    lambda part, value: part.mul_(part + value),
]


def random_program(seed):
    def program(x):
        draw, held, seen = random.Random(seed), [x * 2, x + 1], []
        for _ in range(14):
            chosen, step = draw.choice(held), draw.random()
            if step < 0.35:
                held.append(draw.choice(VIEWS)(chosen))
            elif step < 0.75:
                part = draw.choice(VIEWS)(chosen)
                written = draw.choice(WRITES)(part, draw.choice(held).sum() / 50)
                held += [written] * (draw.random() < 0.1)
            elif step < 0.77:
                held.append(chosen.transpose(0, -1))
            else:
                seen.append(chosen + 1)
        return [*seen, *draw.sample(held, 2)]

    return program


def test_random_writes_through_views():
    x, removed = torch.randn(4, 5, 6), 0
    for program in map(random_program, range(150)):
        traced = make_fx(program, tracing_mode="fake")(x)
        removed += remove_unobserved_writes(traced.graph)
        traced.graph.lint()
        traced.recompile()
        torch.testing.assert_close(traced(x), program(x))
    assert removed > 75  # The rest are left to a second trace.


def interleaved(x):
    """As the rotary embedding of Qwen's vision-language models mixes its three axes."""
    angles = x * torch.tensor([1.0, 2.0, 3.0], device=x.device)[:, None, None]
    first = angles[0]
    for axis in (1, 2):
        first[..., axis::3] = angles[axis, ..., axis::3]
    return first.cos(), angles.sum(0)


@pytest.mark.parametrize("shape", [(3, 2, 7), (3, 1, 3)])
def test_a_written_view_and_its_base_need_one_trace(shape, monkeypatch):
    monkeypatch.setattr(tracing, "functionalized", None)
    assert check(interleaved, (torch.randn(shape),)).report.engines
