from pathlib import Path

import pytest
import torch

from poros_py.testing.paddle import PaddleCase, record


@pytest.fixture(autouse=True)
def _models(write):
    write("a/model.py", "def net(x):\n    return torch.nn.functional.leaky_relu(x, 0.25)")
    write("b/model.py", "def net(x):\n    return torch.nn.functional.leaky_relu(x, 0.5)")


def test_inspect_prints_the_three_levels(poros):
    text = poros("inspect", "a/model.py:net", "-i", "2x3").stdout
    for expected in ("model.py:3", "negative_slope=0.25", "ACTIVATION LEAKY_RELU", "for tf32"):
        assert expected in text


def test_inspect_writes_a_page_and_json_at_once(poros):
    words = ("a/model.py:net", "-i", "2", "--precision", "fp16", "--html", "a page.html", "--json")
    assert poros("inspect", *words)["precision"] == "fp16"
    assert "<svg" in Path("a page.html").read_text(encoding="utf-8")


def test_a_page_that_cannot_be_written_is_refused_before_the_work(poros):
    result = poros("inspect", "a/model.py:net", "-i", "2", "--html", "absent/page.html", exits=2)
    assert "cannot be written" in result.stderr and "Capturing" not in result.stderr


def test_diff_tells_files_of_one_name_apart_and_exits_with_1(poros):
    text = poros("diff", "a/model.py:net", "b/model.py:net", "-i", "4x4", exits=1).stdout
    assert "alpha=0.25" in text and "alpha=0.5" in text
    assert text.rstrip().endswith("The results differ on the same inputs.")


def test_diff_with_a_page_prints_only_its_verdict(poros):
    words = ("a/model.py:net", "b/model.py:net", "-i", "4x4", "--html", "diff.html")
    assert poros("diff", *words, exits=1).stdout == "The results differ on the same inputs.\n"
    assert "<mark>alpha=0.5</mark>" in Path("diff.html").read_text(encoding="utf-8")


def test_diff_takes_the_inputs_that_a_paddle_model_declares(poros):
    def build(paddle, x):
        return paddle.nn.functional.leaky_relu(x, 0.25)

    model = record(PaddleCase("cli-leaky", build, (torch.ones(2, 5),))).model
    result = poros("diff", "a/model.py:net", model, "--json")
    assert result["matches"] and result["a"]["inputs"] == "float32[2, 5]"
    assert {row["status"] for row in result["rows"]["layers"]} == {"same"}


def test_an_infinite_error_is_still_json(poros, write):
    write("zero.py", "def net(x):\n    return x * 0")
    result = poros("diff", "zero.py:net", "a/model.py:net", "-i", "3", "--json", exits=1)
    assert result["outputs"][0]["max_error"] is None
