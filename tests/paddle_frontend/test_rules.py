"""Every rule against Paddle: run by PyTorch, and compiled."""

import re
from pathlib import Path

import pytest

import poros_py as poros
from graphs.paddle import (
    control_flow,
    detection,
    legacy,
    lists,
    long_tail,
    movement,
    pointwise,
    quantized,
    recurrent,
    reported,
    sweeps,
    windows,
)
from graphs.paddle.functions import record_functions
from poros_py.frontends.paddle import load_paddle
from poros_py.frontends.paddle.reader import read_program
from poros_py.frontends.paddle.registry import RULES, rule_name
from poros_py.graph.torch_private import true_float32
from poros_py.testing.paddle import assert_matches_paddle, check_paddle, record

CATALOGUES = (pointwise, movement, windows, legacy, control_flow, reported, detection, long_tail)
CASES = [case for catalogue in CATALOGUES for case in catalogue.CASES]
SLOW_TO_BUILD = [*detection.CASES, *long_tail.CASES]
STATICALLY_SIZED = [
    case for case in CASES if not any(case is x for x in (movement.sized_by_data, *SLOW_TO_BUILD))
]
RECURRENT = [*recurrent.CASES, *recurrent.LEGACY]
PARTLY_IN_PYTORCH = [*detection.SIZED_BY_DATA, *lists.CASES, *recurrent.STEPPED]
ALL = [*CASES, *RECURRENT, *PARTLY_IN_PYTORCH, *quantized.CASES]
TOLERANCE = {"rtol": 1e-5, "atol": 1e-5}

MANUAL = Path(__file__).parents[2] / "docs" / "paddle.md"
PADDLE_TRT_OPS = Path(__file__).with_name("paddle_trt_ops.txt").read_text(encoding="utf-8").split()


def named(cases, *marks):
    return [pytest.param(case, id=case.name, marks=marks) for case in cases]


def slow_except(cases, *quick):
    rest = [case for case in cases if case.name not in quick]
    return named(case for case in cases if case.name in quick) + named(rest, pytest.mark.slow)


@pytest.mark.parametrize("case", named([*ALL, *sweeps.CASES]))
def test_rules_match_paddle(case, poros_device):
    recording = record(case)
    module = load_paddle(recording.model).traceable.to(poros_device)
    with true_float32():
        assert_matches_paddle(module, recording, poros_device, **TOLERANCE)


@pytest.mark.parametrize(
    "case",
    named(STATICALLY_SIZED)
    + named([*sweeps.CASES, *SLOW_TO_BUILD], pytest.mark.slow)
    + slow_except(RECURRENT, "rnn-LSTM-lengths"),
)
def test_engines_match_paddle(case):
    check_paddle(case, **TOLERANCE)


@pytest.mark.parametrize("case", slow_except(PARTLY_IN_PYTORCH, "lists-unrolled"))
def test_programs_sized_by_data_match_paddle(case):
    recording = record(case)
    compiled = poros.compile(recording.model, case.inputs, precision="fp32")
    assert_matches_paddle(compiled, recording, **TOLERANCE)
    assert not [each for each in compiled.report.fallbacks if "diverge" in each.reason]
    if case.name in ("lists-unrolled", "cell-static"):
        assert (len(compiled.report.engines), compiled.report.fallbacks) == (1, [])


@pytest.mark.parametrize("case", named(quantized.CASES))
def test_quantisation_rounds_exactly_as_paddle_does(case):
    recording = record(case)
    assert_matches_paddle(load_paddle(recording.model).traceable, recording, atol=0)
    compiled = poros.compile(recording.model, case.inputs, precision="fp32")
    # An engine may divide by multiplying, which moves the last bit. A step is far larger.
    assert_matches_paddle(compiled, recording, rtol=3e-7)
    assert not compiled.report.fallbacks


def test_only_sizes_that_depend_on_data_fall_back():
    recording = record(movement.sized_by_data)
    compiled = poros.compile(recording.model, movement.sized_by_data.inputs)
    assert_matches_paddle(compiled, recording, **TOLERANCE)
    ops = {fallback.op.split(".")[1] for fallback in compiled.report.fallbacks}
    assert {"nonzero", "masked_select", "arange", "slice"} <= ops
    assert all("values" in fallback.reason for fallback in compiled.report.fallbacks)


@pytest.mark.slow
def test_every_rule_is_in_a_case():
    models = [*(record(case).model for case in ALL), *record_functions()[0].glob("*/model.json")]
    ops = {op.name for model in models for op in read_program(model).body.walk()}
    assert set(RULES) - set(map(rule_name, ops)) == set()
    assert {"pd_op.if", "pd_op.while"} <= ops


def test_writes_to_outer_values_survive_saving():
    """Paddle prunes some writes in place, which would leave that case with nothing to show."""
    ops = read_program(record(control_flow.blocks_that_write_outside).model).body.ops
    assert [op.name for op in ops if op.overwrites] == ["pd_op.if", "pd_op.while"]


def test_the_manual_lists_exactly_the_ops_of_paddle_trt_that_have_no_rule():
    missing = {op for op in PADDLE_TRT_OPS if rule_name(f"pd_op.{op}") not in RULES}
    section = MANUAL.read_text(encoding="utf-8").split("## Ops left out")[1].split("\n## ")[0]
    assert missing == set(re.findall(r"^\| `(\w+)`", section, re.MULTILINE))
    assert len(PADDLE_TRT_OPS) == 174
    assert len(PADDLE_TRT_OPS) - len(missing) >= 150
