"""Runs each pair in both frameworks, lowers both, and writes down what comes of it."""

import itertools
import re
import warnings
from pathlib import Path

import torch
import torchvision

import poros_py as poros
from graphs.paddle.legacy import raw_op
from graphs.pairs.cases import PAIRS
from poros_py.frontends.paddle import load_paddle
from poros_py.inspection.describing import tensor_text
from poros_py.testing.paddle import PaddleCase, assert_matches_paddle, record

PAGE = Path(__file__).parents[2] / "docs" / "paddle-against-pytorch.md"
MAX_LISTED = 6

INTRODUCTION = """\
# Paddle against PyTorch

These calls look alike in Paddle and in PyTorch, and give different results. A compiled Paddle
model follows Paddle 3.3.1. Mind them when you port a model, and use [`poros diff`](cli.md#diff)
to find which one you have met.

`make docs` writes this page from `graphs/pairs/`, and a test fails if it is stale. Each result
comes from running the call in its own framework. Layers are those for `tf32`; one that both sides
have shows only the parameters that differ. In the calls, `F` is the framework's `nn.functional`.
`ops` is `paddle._C_ops` and `raw_op` appends a legacy op: both reach settings that a saved model
can hold and Paddle's Python functions do not offer.
"""


def render():
    parts = [INTRODUCTION]
    for family, pairs in PAIRS.items():
        parts += [f"## {family}\n", *map(_section, pairs)]
    return "\n".join(parts)


def _record(pair):
    def build(paddle, *inputs):
        names = {"paddle": paddle, "F": paddle.nn.functional, "ops": paddle._C_ops}
        names["raw_op"] = raw_op
        return eval(pair.paddle, names | dict(zip(pair.inputs, inputs, strict=True)))

    name = re.sub(r"\W+", "-", pair.title.lower())
    return record(PaddleCase(f"pair-{name}", build, tuple(pair.inputs.values()), pair.is_legacy))


def _section(pair):
    recording, inputs = _record(pair), tuple(pair.inputs.values())
    source = load_paddle(recording.model)
    assert_matches_paddle(source.reference, recording)
    (in_paddle,) = recording.runs[0].outputs.values()
    names = {"torch": torch, "F": torch.nn.functional, "torchvision": torchvision}
    function = eval(f"lambda {', '.join(pair.inputs)}: {pair.torch}", names)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            in_torch = _tensor(function(*inputs))
        except RuntimeError:
            in_torch, function = "An error", None
        lowering = _lowering(source, function, inputs)
    assert _tensor(in_paddle) != in_torch, f"{pair.title}: the frameworks agree"
    rows = [
        ("", "Paddle", "PyTorch"),
        ("---", "---", "---"),
        ("Call", f"`{pair.paddle}`", f"`{pair.torch}`"),
        ("Result", _tensor(in_paddle), in_torch),
        *lowering,
    ]
    given = "; ".join(f"`{name}` is {_tensor(value)}" for name, value in pair.inputs.items())
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return f"### {pair.title}\n\n{pair.rule}\n\nInput: {given}.\n\n{table}"


def _lowering(model, function, inputs):
    """A row of the table for each level. Where PyTorch refuses the call, its side is blank."""
    # The page must not depend on the machine, so it is always simulated.
    diff = poros.diff(model, function or model, inputs, executor="simulator")
    assert all("matches its source" in side.agreement for side in (diff.a, diff.b))
    for level, title in (("aten", "ATen ops"), ("layers", "Layers")):
        sides = [[], []]
        for row, *ops in diff.pairs(level):
            are_paired = function and all(ops) and ops[0].name == ops[1].name
            for side, op in zip(sides, ops, strict=True):
                if op is not None and op.place != "boundary":
                    shown = row.differing if are_paired else dict(op.shown())
                    side.append(_op(op, shown if level == "layers" else ()))
        yield title, _listed(sides[0]), _listed(sides[1]) if function else ""


def _op(op, parameters):
    name = op.name.removeprefix("aten.").removesuffix(".default")
    values = {key: op.parameters[key] for key in parameters if key in op.parameters}
    shown = [f"{key}={value.partition(' of norm')[0]}" for key, value in values.items()]
    # The last digits of a computed constant depend on the processor.
    listed = re.sub(r"\d\.\d{3,}", lambda number: f"{float(number[0]):.3g}", ", ".join(shown))
    text = f"`{name}({listed})`" if shown else f"`{name}`"
    return f"{text} in PyTorch" if op.place == "pytorch" else text


def _listed(ops):
    runs = [(op, len(list(run))) for op, run in itertools.groupby(ops)]
    texts = [op if times == 1 else f"{op} {times} times" for op, times in runs]
    if len(texts) > MAX_LISTED:
        texts[MAX_LISTED - 1 :] = [f"and {sum(n for _, n in runs[MAX_LISTED - 1 :])} more"]
    return "<br>".join(texts) or "None"


def _tensor(tensor):
    values = " ".join(f"{value + 0:.4g}" for value in tensor.flatten().tolist())
    return f"`{values or '(empty)'}` as {tensor_text(tensor.dtype, tensor.shape)}"
