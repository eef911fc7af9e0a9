"""Compiles each function of the sweep, compares it with Paddle, and writes the page of ops.

Run `python -m graphs.paddle.support` to write `docs/paddle-ops.md`.
"""

import re
import textwrap
from collections import defaultdict
from pathlib import Path

import torch

import poros_py as poros
from graphs.paddle.functions import record_functions
from poros_py.frontends.paddle.registry import RULES
from poros_py.testing import assert_matches
from poros_py.testing.paddle import assert_matches_paddle, load_recording

PAGE = Path(__file__).parents[2] / "docs" / "paddle-ops.md"
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5, "max_error": 1e-5}
MIN_SAMPLE = 4096

ENGINES = "All in engines, or constant"
PYTORCH = "Partly in PyTorch"
RANDOM = "Drawn by PyTorch"

REFUSED = {
    "class_center_sample": "It samples classes for training",
    "fractional_max_pool2d": "Paddle places its windows by a formula of its own, not ported",
    "fractional_max_pool3d": "As `fractional_max_pool2d`",
    "hsigmoid_loss": "A loss for training",
    "psroi_pool": "Not ported; `roi_align` has replaced it in PaddleDetection",
    "roi_pool": "As `psroi_pool`",
    "warpctc": "A loss for training. Decoding a CTC model needs no such op",
    "yolo_loss": "A loss for training",
}
"""The ops of the sweep that have no rule."""


def outcome(folder):
    """How the function compiles, or the ops for which it is refused. Fails if it is wrong."""
    recording = load_recording(folder)
    try:
        compiled = poros.compile(
            recording.model, tuple(recording.runs[0].inputs), precision="fp32", verify=False
        )
    except poros.PorosError as error:
        if "with no rule" not in str(error):
            raise
        return tuple(re.findall(r"pd_op\.(\w+) \(at", str(error)))
    reasons = [each.reason for each in compiled.report.fallbacks]
    is_random = any("random numbers" in reason for reason in reasons)
    if is_random or folder.name in ("paddle.empty", "paddle.empty_like"):
        _assert_alike(compiled, recording.runs[0])
    else:
        assert_matches_paddle(compiled, recording, **TOLERANCE)
    return RANDOM if is_random else PYTORCH if reasons else ENGINES


def _assert_alike(compiled, run):
    """In shape and dtype, and in mean and deviation where there are enough numbers to tell."""
    torch.manual_seed(0)
    for ours, theirs in zip(compiled(*run.inputs), run.outputs.values(), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.numel() >= MIN_SAMPLE:
            moments = [torch.std_mean(x.cpu().float()) for x in (ours, theirs)]
            assert_matches(*moments, atol=0.12 * float(moments[1][0]))


def sweep():
    """Each saved function's outcome, and the reason for each function that is not saved."""
    folder, unsaved = record_functions()
    return {each.name: outcome(each) for each in sorted(folder.glob("*/"))}, unsaved


def render(outcomes, unsaved):
    groups, skipped = defaultdict(list), defaultdict(list)
    for name, result in outcomes.items():
        groups[result if isinstance(result, str) else None].append(name)
    for name, reason in unsaved.items():
        skipped[reason].append(name)
    compiled = len(outcomes) - len(groups[None])
    refused = "\n".join(
        f"| `{short(name)}` | `{op}` | {REFUSED[op]} |"
        for name in groups[None]
        for op in outcomes[name]
    )
    left_out = "\n\n".join(f"{why}:\n{_listed(names)}" for why, names in sorted(skipped.items()))
    rules = sorted(name.removeprefix("pd_op.") for name in RULES if name.startswith("pd_op."))
    return f"""\
# Supported Paddle ops

`python -m graphs.paddle.support` writes this page. It calls each public function of `paddle`,
`paddle.nn.functional` (`F`) and `paddle.vision.ops` (`ops`) as the examples in its docstring do,
and with the further settings in `graphs/paddle/more_calls.py`. Paddle 3.3.1 saves the calls. They
are compiled at static shapes, and compared with Paddle on the examples' values and on random ones.
An axis is a constant in these calls: one that depends on an input's values is refused. Where Paddle
sorts unstably, equal elements keep their order here.

Of the {len(outcomes)} functions that Paddle can save, {compiled} compile \
({compiled / len(outcomes):.1%}), and none gives a wrong result.

| Result | Functions |
|---|---|
| {ENGINES} | {len(groups[ENGINES])} |
| {PYTORCH} | {len(groups[PYTORCH])} |
| {RANDOM} | {len(groups[RANDOM])} |
| Refused | {len(groups[None])} |

## Refused

| Function | Op with no rule | Reason |
|---|---|---|
{refused}

## {PYTORCH}

For at least one of the calls. The usual causes are a size that depends on data, and a dtype that
TensorRT lacks. The compiled model's report gives the reason.

{_listed(groups[PYTORCH])}

## {RANDOM}

These match Paddle in distribution, not number by number. An op with a fixed `seed` is refused.

{_listed(groups[RANDOM])}

## {ENGINES}

{_listed(groups[ENGINES])}

## Not in the sweep

{left_out}

## Ops with a rule

Besides `if` and `while`, these {len(rules)}, and their in-place forms:

{_listed(rules)}
"""


def short(name):
    return (
        name.replace("paddle.nn.functional", "F")
        .replace("paddle.vision.", "")
        .removeprefix("paddle.")
    )


def _listed(names):
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(map(short, names))), 100)


if __name__ == "__main__":
    PAGE.write_text(render(*sweep()), encoding="utf-8")
