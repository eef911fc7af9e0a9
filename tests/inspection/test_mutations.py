"""Random graphs in two spellings. Each op that is changed must be found, and no other."""

import random

import pytest
from torch import nn
from torch.nn import functional as F

import poros_py as poros
from graphs.paddle.samples import normal

X, W = normal(2, 6, 6), normal(40, 6, 6, seed=1) / 2

# Each op as A has it, in another spelling, and with a mistake. `w` is the op's own weight.
OPS = [
    (lambda x, y, w: x @ w, lambda x, y, w: F.linear(x, w.T), lambda x, y, w: F.linear(x, w)),
    (lambda x, y, w: x + y, lambda x, y, w: y + x, lambda x, y, w: x + 0.99 * y),
    (lambda x, y, w: x - y.cos(), lambda x, y, w: -y.cos() + x, lambda x, y, w: y.cos() - x),
    (lambda x, y, w: F.silu(x), lambda x, y, w: x * x.sigmoid(), lambda x, y, w: F.gelu(x)),
    (lambda x, y, w: (x + w).relu(), lambda x, y, w: (w + x).clamp(min=0), lambda x, y, w: x + w),
    (lambda x, y, w: x.mT * w, lambda x, y, w: (x * w.T).mT, lambda x, y, w: x * w),
    (
        lambda x, y, w: F.layer_norm(x, [6], w[0]),
        lambda x, y, w: (x - x.mean(2, True)) / (x.var(2, False, True) + 1e-5).sqrt() * w[0],
        lambda x, y, w: F.layer_norm(x, [6], w[0], eps=1e-6),
    ),
    (
        lambda x, y, w: (x @ y.mT * 0.3).softmax(2) @ w,
        lambda x, y, w: F.scaled_dot_product_attention(x, y, w.expand(2, 6, 6), scale=0.3),
        lambda x, y, w: (x @ y.mT * 0.3).softmax(1) @ w,
    ),
    (
        lambda x, y, w: F.conv1d(x, w[..., None], w[1]),
        lambda x, y, w: F.linear(x.mT, w).mT + w[1, :, None],
        lambda x, y, w: F.conv1d(x, w[..., None], w[2]),
    ),
]


class Op(nn.Module):
    def __init__(self, function, weight):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(weight.clone())

    def forward(self, x, y):
        # Bent, so that no later op can undo a mistake exactly.
        return (self.function(x, y, self.weight) + 0.3).atan()


class Graph(nn.ModuleList):
    def __init__(self, functions, skips):
        super().__init__(map(Op, functions, W))
        self.skips = skips

    def forward(self, x):
        values = [x]
        for op, skip in zip(self, self.skips, strict=True):
            values.append(op(values[-1], values[skip]))
        return values[-1]


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.slow if seed else ()) for seed in range(40)]
)
def test_random_graph(seed):
    draw = random.Random(seed)
    ops = [draw.choice(OPS) for _ in range(14)]
    skips = [draw.randrange(max(n - 4, 0), n + 1) for n in range(len(ops))]
    spelled = [draw.choice(op[:2]) for op in ops]
    original = Graph([op[0] for op in ops], skips)
    assert poros.diff(original, Graph(spelled, skips), (X,)).first_divergence is None
    changed = sorted(draw.sample(range(len(ops)), draw.randint(1, 3)))
    for position in changed:
        spelled[position] = ops[position][2]
    found = poros.diff(original, Graph(spelled, skips), (X,)).divergences
    # What one side lacks is shown, on that side, by the op before it.
    layers = [{each.a.layer, each.b.layer} for each in found]
    assert all(any(f"in {n}" in each for each in layers) for n in changed), found
    assert all(any(f"in {n}" in each for n in changed) for each in layers), found
