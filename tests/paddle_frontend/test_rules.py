"""Every rule against Paddle: run by PyTorch, and compiled."""

import re
from pathlib import Path

import pytest

import poros_py as poros
from graphs.paddle import control_flow, legacy, movement, pointwise, reported, sweeps, windows
from poros_py.frontends.paddle import load_paddle
from poros_py.frontends.paddle.reader import read_program
from poros_py.frontends.paddle.registry import RULES, rule_name
from poros_py.graph.torch_private import true_float32
from poros_py.testing.paddle import assert_matches_paddle, check_paddle, record

CATALOGUES = (pointwise, movement, windows, legacy, control_flow, reported)
CASES = [case for catalogue in CATALOGUES for case in catalogue.CASES]
STATICALLY_SIZED = [case for case in CASES if case is not movement.sized_by_data]
TOLERANCE = {"rtol": 1e-5, "atol": 1e-5}

MANUAL = Path(__file__).parents[2] / "docs" / "paddle.md"
PADDLE_TRT_OPS = Path(__file__).with_name("paddle_trt_ops.txt").read_text(encoding="utf-8").split()


def named(cases, *marks):
    return [pytest.param(case, id=case.name, marks=marks) for case in cases]


@pytest.mark.parametrize("case", named([*CASES, *sweeps.CASES]))
def test_rules_match_paddle(case, poros_device):
    recording = record(case)
    module = load_paddle(recording.model).traceable.to(poros_device)
    with true_float32():
        assert_matches_paddle(module, recording, poros_device, **TOLERANCE)


@pytest.mark.parametrize("case", named(STATICALLY_SIZED) + named(sweeps.CASES, pytest.mark.slow))
def test_engines_match_paddle(case):
    check_paddle(case, **TOLERANCE)


def test_only_sizes_that_depend_on_data_fall_back():
    recording = record(movement.sized_by_data)
    compiled = poros.compile(recording.model, movement.sized_by_data.inputs)
    assert_matches_paddle(compiled, recording, **TOLERANCE)
    ops = {fallback.op.split(".")[1] for fallback in compiled.report.fallbacks}
    assert {"nonzero", "masked_select", "arange", "slice"} <= ops
    assert all("values" in fallback.reason for fallback in compiled.report.fallbacks)


def test_every_rule_is_in_a_case():
    ops = {op.name for case in CASES for op in read_program(record(case).model).body.walk()}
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
