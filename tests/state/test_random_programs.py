"""Random small programs with state, under random sequences of events, beside eager PyTorch."""

import collections
import copy
import io
import pickle
import random

import pytest
import torch
from torch import nn

import poros_py as poros
from poros_py.testing import assert_matches

SHAPE = (2, 4)
PLACES = ("buffer", "attribute", "list", "dict", "tuple", "child", "unset")


class Program(nn.Module):
    """Runs its steps on a stack of tensors of one shape, which starts as its inputs."""

    def __init__(self, steps):
        super().__init__()
        self.steps, self.linear, self.child = steps, nn.Linear(4, 4), nn.Module()
        self.register_buffer("buffer", torch.randn(SHAPE))
        self.child.register_buffer("kept", torch.randn(SHAPE))
        self.attribute, self.unset, self.table = torch.randn(SHAPE), None, None
        self.list, self.dict = [torch.randn(SHAPE), 0], {"kept": torch.randn(SHAPE)}
        self.tuple, self.is_first, self.calls = (torch.randn(SHAPE), None), True, 0
        self.window = collections.deque(torch.randn(2, *SHAPE).clone().unbind(), 2)

    def get(self, place, default):
        if place == "unset":
            return default if self.unset is None else self.unset
        kept = {"list": self.list[0], "dict": self.dict["kept"], "tuple": self.tuple[0]}
        return self.child.kept if place == "child" else kept.get(place, getattr(self, place))

    def put(self, place, value):
        match place:
            case "list":
                self.list[0] = value
            case "dict":
                self.dict["kept"] = value
            case "tuple":
                self.tuple = (value, None)
            case "child":
                self.child.kept = value
            case _:
                setattr(self, place, value)

    def forward(self, rows, mask, **parts):
        stack = [parts["p"], parts["q"], rows.mean(0)]
        for name, place, first, second in self.steps:
            a, b = stack[-1 - first % len(stack)], stack[-1 - second % len(stack)]
            result = self.step(name, place, a, b, rows, mask, parts)
            stack += [] if result is None else [result]
        return {"top": stack[-1], "rest": [sum(stack[:-1]), rows * stack[-2]]}

    def step(self, name, place, a, b, rows, mask, parts):
        match name:
            case "read":
                return self.get(place, a)
            case "keep":
                return self.put(place, a)
            case "keep a copy":
                return self.put(place, a.clone())
            case "accumulate":
                self.put(place, self.get(place, b) * 0.5 + a)
                return self.get(place, b)
            case "update in place":
                return self.get(place, b * 1).mul_(0.5).add_(a.tanh()) * 1
            case "set a row":
                self.get(place, b * 1)[0] = a[1] * 1
            case "slide":
                oldest = self.window[0]
                self.window.append(a * 1)
                return oldest
            case "first call":
                is_first, self.is_first = self.is_first, False
                return -a if is_first else a
            case "count":
                self.calls += 1
            case "table":
                if self.table is None:
                    self.table = torch.arange(4.0).cos()
                return a * self.table
            case "write":
                a[:, 1:3].mul_(-0.5)
            case "write where":
                a.masked_fill_(mask, 0.25)
            case "view":
                return a.t().t()[:]
            case "linear":
                return self.linear(a).tanh()
            case "where":
                return torch.where(mask, a, b)
            case "in order":
                return next(iter(parts.values())) - a
            case "by size":
                return a + b if rows.shape[0] > 1 else self.put(place, a * 2)
        return None


STEPS = (
    *("read", "read", "keep", "keep a copy", "accumulate", "accumulate", "update in place"),
    *("set a row", "slide", "first call", "count", "table", "write", "write where", "view"),
    *("linear", "where", "in order", "by size"),
)
EVENTS = ("call", "call", "call", "call", "save", "copy", "pickle", "weights", "reset")
REFUSALS = ("shares memory", "another view")


def run(seed):
    """Compiles and uses one program. Gives "ran", or why it was rightly refused."""
    torch.manual_seed(seed)
    draw = random.Random(seed)
    places = draw.sample(PLACES, 2)
    steps = [
        (draw.choice(STEPS), draw.choice(places), draw.randrange(3), draw.randrange(3))
        for _ in range(draw.randint(2, 6))
    ]
    source, most = Program(steps), draw.choice((1, 1, 3))
    first, eager = copy.deepcopy(source), copy.deepcopy(source)
    rows = poros.Input(min=(1, *SHAPE), max=(most, *SHAPE))
    mask, parts = torch.rand(SHAPE) > 0.5, {name: torch.randn(SHAPE) for name in "pq"}
    try:
        # Without verification, which would repair or refuse what this is meant to find.
        compiled = poros.compile(source, (rows, mask), kwargs=parts, verify=seed % 4 == 0)
    except poros.PorosError as error:
        assert any(reason in str(error) for reason in REFUSALS), (steps, error)
        return "refused"
    assert_matches(_kept(source), _kept(first), atol=0)
    for event in ("call", *draw.choices(EVENTS, k=8), "call"):
        match event:
            case "call":
                _call(compiled, eager, draw.randint(1, most), draw.sample("pq", 2), steps)
            case "save":
                compiled.save(file := io.BytesIO())
                compiled = poros.load(io.BytesIO(file.getvalue()))
            case "copy":
                old, compiled = compiled, copy.deepcopy(compiled)
                old(torch.randn(1, *SHAPE), mask, **copy.deepcopy(parts))
            case "pickle":
                compiled = pickle.loads(pickle.dumps(compiled))
            case "weights":
                compiled.load_weights(weights := {"linear.weight": torch.randn(4, 4)})
                for model in (first, eager):
                    model.load_state_dict(weights, strict=False)
            case "reset":
                compiled.reset_state()
                eager = copy.deepcopy(first)
    return "ran"


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 60))]
)
def test_a_random_program(seed):
    run(seed)


def _call(compiled, eager, count, order, steps):
    inputs = (torch.randn(count, *SHAPE), torch.rand(SHAPE) > 0.5)
    ours = inputs, {name: torch.randn(SHAPE) for name in order}
    theirs = copy.deepcopy(ours)
    try:
        result = compiled(*ours[0], **ours[1])
    except poros.PorosError as error:
        assert order == ["q", "p"] and "in order" in (step[0] for step in steps), error
        return
    with torch.no_grad():
        expected = eager(*theirs[0], **theirs[1])
    assert_matches((result, ours), (expected, theirs), atol=1e-4, rtol=1e-4)
    for tensor in (result["top"], *result["rest"], *ours[1].values()):
        tensor.fill_(torch.nan)  # They are the caller's.


def _kept(model):
    return [model.state_dict(), [model.get(x, 0) for x in PLACES], list(model.window), model.calls]
