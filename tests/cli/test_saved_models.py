"""`poros check`, `inspect` and `bench` take what `save` wrote."""

from pathlib import Path

import numpy
import pytest
import torch

import poros_py

ROWS = poros_py.Input(min=(1, 4), opt=(2, 4), max=(3, 4))
WRONG = """
import poros_py

@poros_py.converter(torch.ops.aten.relu.default)
def keeps_negatives(net, x):
    return x * 1
"""


@pytest.fixture(scope="module")
def saved_bytes(tmp_path_factory):
    model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Tanh())
    path = tmp_path_factory.mktemp("saved") / "model.poros"
    poros_py.compile(model, (ROWS,), precision="tf32", torch_ops=["aten.tanh"]).save(path)
    return path.read_bytes()


@pytest.fixture
def saved(saved_bytes):
    Path("my net.bin").write_bytes(saved_bytes)
    return "my net.bin"


def test_it_is_compared_at_its_own_shapes_with_its_own_options(poros, saved):
    report = poros("check", saved, "--json")["report"]
    assert [each["inputs"] for each in report["agreement"]] == [
        f"float32[{n}, 4]" for n in (1, 2, 3)
    ]
    assert report["precision"] == "tf32"
    assert [each["op"] for each in report["fallbacks"]] == ["aten.tanh.default"]


def test_values_and_another_precision(poros, saved):
    numpy.save("x.npy", numpy.full((2, 4), 1e6, "float32"))
    result = poros("check", saved, "-i", "x.npy", "--precision", "fp16", "--json", exits=1)
    assert "float16" in result["mismatches"][0] or "fp16" in result["mismatches"][0]
    error = poros("check", saved, "-i", "9x4", "--json", exits=2)["error"]
    assert "float32[1..3, 4]" in error


@pytest.mark.parametrize(
    ("body", "message"), [("x * 1", "The converter wrong_0.keeps"), ("1 / 0", "crashed")]
)
def test_it_is_lowered_by_todays_converters(poros, write, saved, scratch_registry, body, message):
    name = f"wrong_{int(message == 'crashed')}.py"
    write(name, WRONG.replace("x * 1", body))
    assert message in poros("check", saved, "--import", name, exits=1).stdout


def test_inspect(poros, saved):
    result = poros("inspect", saved, "--json")
    assert result["precision"] == "tf32"
    assert "MATRIX_MULTIPLY" in str(result["levels"]["layers"])


def test_it_is_not_compiled_again(poros, saved):
    assert "compiled already" in poros("compile", saved, "-o", "again.poros", exits=2).stderr


def test_a_damaged_file(poros, saved_bytes):
    Path("cut.poros").write_bytes(saved_bytes[:-9])
    Path("text.poros").write_text("hello")
    assert "is damaged" in poros("check", "cut.poros", "--json", exits=2)["error"]
    assert "not a .poros file" in poros("check", "text.poros", "--json", exits=2)["error"]


@pytest.mark.poros_gpu
def test_bench(poros, saved):
    result = poros("bench", saved, "--json")
    assert result["inputs"] == "float32[2, 4]"
    assert result["milliseconds"] > 0 and result["eager_milliseconds"] > 0 and result["layers"]
