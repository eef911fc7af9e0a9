import json
from pathlib import Path

import pytest
import torch

import poros_py
from poros_py.graph.origin import Origin
from poros_py.inspection.profile import traced_back
from poros_py.testing import assert_matches


@pytest.fixture
def net(write):
    write("net.py", "def net(x):\n    return torch.relu(x @ x.T)")
    return "net.py:net"


def test_compile_writes_a_model_and_a_plan(poros, net):
    report = poros(
        "compile", net, "-i", "1..4x3", "-o", "my net.poros", "--plan", "net.plan", "--json"
    )
    x = torch.randn(2, 3)
    assert len(report["engines"]) == 1 and report["agreement"]
    assert_matches(poros_py.load("my net.poros")(x), torch.relu(x @ x.T))
    (raw,) = poros("compile", net, "-i", "1..4x3", "--plan", "alone.plan", "--json")["engines"]
    assert report["engines"][0]["pinned"] and not raw["pinned"]
    assert Path("net.plan").stat().st_size == Path("alone.plan").stat().st_size == raw["plan_bytes"]
    assert json.loads(Path("net.plan.json").read_text())["inputs"][0]["max"] == [4, 3]
    assert "The results match" in poros("check", "my net.poros").stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["net.ir"], "nowhere to write"),
        (["net.ir", "-o", "absent/net.poros"], "cannot be written"),
        (["net.ir", "-o", "./net.ir"], "must differ"),
    ],
)
def test_compile_refuses_a_bad_destination_before_the_work(poros, words, message):
    assert message in poros("compile", *words, exits=2).stderr


def test_bench_never_times_the_simulator(poros, net, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "needs a GPU" in poros("bench", net, "-i", "2x3", exits=2).stderr


@pytest.mark.poros_gpu
def test_bench_traces_layers_back_to_their_lines(poros, net):
    result = poros("bench", net, "-i", "64x32", "--precision", "fp16", "--json")
    assert result["milliseconds"] > 0 and result["eager_milliseconds"] > 0
    assert "aten.matmul.default" in [op for layer in result["layers"] for op in layer["ops"]]
    assert "net.py:3" in poros("bench", net, "-i", "64x32", "--precision", "fp16").stdout


def test_a_fused_layer_lists_each_of_its_source_ops():
    origins = {"conv2d": Origin("aten::conv2d", "a.py:1"), "relu_": Origin("aten::relu", "a.py:2")}
    layers = [{"Name": "fused", "Metadata": "conv2d\x1frelu_"}, {"Name": "copy"}]
    fused, copy = traced_back({"fused": [1.0] * 19 + [99.0], "copy": [0.5] * 40}, layers, origins)
    assert (fused.milliseconds, fused.ops) == (1, ["aten::conv2d", "aten::relu"])
    assert (fused.sources, copy.milliseconds, copy.ops) == (["a.py:1", "a.py:2"], 1, [])


def test_auto_precision_and_its_tolerance_are_saved(poros, net):
    words = ["-i", "8x32", "--precision", "auto", "--json"]
    assert poros("check", net, *words)["report"]["precision"] == "fp16"
    report = poros("compile", net, *words, "--tolerance", "2e-5", "-o", "net.poros")
    assert report["precision"] == "fp32" and report["agreement"][0]["relative_l2"] < 2e-5
    assert "2e-05" in poros("check", "net.poros", "--json")["report"]["precision_reason"]
    assert "between 0 and 1" in poros("check", net, *words[:2], "--tolerance", "0", exits=2).stderr
