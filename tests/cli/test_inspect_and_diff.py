from pathlib import Path

import pytest
import torch

import poros_py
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


def test_diff_leads_with_the_first_divergence(poros):
    text = poros("diff", "a/model.py:net", "b/model.py:net", "-i", "4x4", exits=1).stdout
    assert text.startswith("First divergence")
    assert "negative_slope is 0.25 in A and 0.5 in B" in text.partition("Values:")[0]


def test_a_fault_that_the_results_hide_still_fails_and_needs_no_engine(poros, write, built):
    norm = "def {}(x):\n    return torch.nn.functional.layer_norm(x, [8], eps={})\n"
    write("norms.py", norm.format("a", 1e-5) + norm.format("b", 1e-6))
    words = ("norms.py:a", "norms.py:b", "-i", "4x8", "--no-layers", "--html", "a.html", "--json")
    result = poros("diff", *words, exits=1)
    assert result["matches"] and "eps is 1e-05" in result["first_divergence"]["cause"]
    assert "values inside differ" in Path("a.html").read_text(encoding="utf-8")
    assert not list(built) and "rows" not in result


def test_diff_copies_paddles_weights_into_a_torchscript_file_in_memory(poros):
    case = PaddleCase(
        "cli-linear", lambda paddle, x: paddle.nn.Linear(5, 5)(x), (torch.ones(2, 5),)
    )
    torch.jit.script(torch.nn.Linear(5, 5)).save("port.pt")
    before, words = Path("port.pt").read_bytes(), ("port.pt", record(case).model, "--no-layers")
    assert "differs from linear_0.w_0" in poros("diff", *reversed(words[:2]), exits=1).stdout
    result = poros("diff", *words, "--copy-weights", "--json")
    assert result["first_divergence"] is None and result["matches"]
    assert result["copied_weights"]["transposed"] == ["weight"]
    assert Path("port.pt").read_bytes() == before


def test_diff_of_one_model_compares_precisions(poros, write):
    write("big.py", "def net(x):\n    return (x * 300) @ (x * 300)")
    words = ("big.py:net", "-i", "8x8", "--no-layers")
    assert "overflow" in poros("diff", *words, "--precision", "fp16", exits=1).stdout
    assert "second model" in poros("diff", *words, exits=2).stderr


def test_a_compiled_file_is_inspected_in_its_own_precision_and_compared(poros):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LeakyReLU(0.25))
    poros_py.compile(model, (torch.randn(3, 4),), precision="fp16").save("model.poros")
    result = poros("inspect", "model.poros", "--json")
    assert result["precision"] == "fp16" and "matches its source" in result["agreement"]
    assert "MATRIX_MULTIPLY" in [op["name"] for op in result["levels"]["layers"]]
    assert poros_py.diff(model, "model.poros").first_divergence is None
    model[1].negative_slope = 0.5
    found = poros_py.diff("model.poros", model, (torch.randn(3, 4),)).first_divergence
    assert found.cause == "negative_slope is 0.25 in A and 0.5 in B"
    before = Path("model.poros").read_bytes()
    for words in (("inspect", "model.poros"), ("diff", "a/model.py:net", "model.poros")):
        assert "would replace" in poros(*words, "--html", "model.poros", exits=2).stderr
    assert Path("model.poros").read_bytes() == before
