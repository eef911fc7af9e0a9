import shutil
from pathlib import Path

import pytest
import torch

import poros_py
from poros_py.testing.paddle import PaddleCase, record

IR = """
    graph(%x : Tensor):
        %y : Tensor = aten::relu(%x)
        return (%y)
"""


@pytest.fixture
def relu(write):
    write("net.py", "def relu(x):\n    return torch.relu(x) * 2")
    return "net.py:relu"


@pytest.fixture
def _wrong_relu(scratch_registry):
    poros_py.converter(torch.ops.aten.relu.default)(lambda net, x: x.abs())


def shapes_compared(result):
    return [each["inputs"] for each in result["report"]["agreement"]]


def test_the_report_goes_to_stdout_and_progress_to_stderr(poros, relu):
    result = poros("check", relu, "-i", "2x3")
    assert result.stdout.startswith("relu: 1 engine, 0 fallbacks")
    assert result.stdout.rstrip().endswith("The results match.")
    assert "Capturing relu" in result.stderr


def test_a_range_is_compared_at_its_ends_and_its_usual_size(poros, relu):
    result = poros("check", relu, "-i", "2..3..5x4", "--precision", "FP16", "--json")
    assert shapes_compared(result) == ["float32[2, 4]", "float32[3, 4]", "float32[5, 4]"]
    assert result["matches"] and result["report"]["precision"] == "fp16"


def test_a_torchscript_file(poros):
    torch.jit.trace(torch.nn.Conv1d(2, 2, 1), torch.ones(1, 2, 3)).save("conv.pt")
    assert shapes_compared(poros("check", "conv.pt", "-i", "2x2x5", "--json")) == [
        "float32[2, 2, 5]"
    ]


def test_ir_text_as_windows_saves_it(poros):
    Path("relu.ir").write_text(IR, encoding="utf-8-sig", newline="\r\n")
    assert shapes_compared(poros("check", "relu.ir", "-i", "3", "--json")) == ["float32[3]"]


def test_an_exported_program_brings_its_inputs(poros):
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.randn(2, 5),)), "relu.pt2")
    assert shapes_compared(poros("check", "relu.pt2", "--json")) == ["float32[2, 5]"]


def test_a_paddle_model_declares_its_shapes_and_dtypes(poros):
    fixed = PaddleCase("cli-fixed", lambda paddle, x: x + x, (torch.ones(2, 3, dtype=torch.int32),))
    shutil.copy(record(fixed).model, "model.json")
    assert shapes_compared(poros("check", ".", "--json")) == ["int32[2, 3]"]


def test_open_sizes_must_be_given_and_keep_the_declared_dtype(poros):
    spec = poros_py.Input(min=(1, 3), max=(4, 3), dtype=torch.int32)
    model = record(PaddleCase("cli-open", lambda paddle, x: x + x, (spec,))).model
    assert "(x0 is int32[?, 3]); give an --input" in poros("check", model, exits=2).stderr
    assert shapes_compared(poros("check", model, "-i", "x0=5x3", "--json")) == ["int32[5, 3]"]


def test_a_factory_in_a_module_may_bring_inputs_and_print(poros, write):
    write(
        "a_factory.py",
        """
        print("loading")
        def make(width=3):
            layers = torch.nn.Linear(width, 2), torch.nn.Dropout()
            return torch.nn.Sequential(*layers), (torch.randn(4, width),)
        """,
    )
    result = poros("check", "a_factory:make", "--json")
    assert shapes_compared(result) == ["float32[4, 3]"]
    assert result["report"]["fallbacks"] == []  # So the dropout is in eval mode.


def test_a_class_that_imports_its_neighbour_takes_named_inputs(poros, write):
    write("sub/a_neighbour.py", "SCALE = 3")
    write(
        "sub/net.py",
        """
        from a_neighbour import SCALE
        class Net(torch.nn.Module):
            def forward(self, x, bias=None, mask=None):
                return x * mask * SCALE
        """,
    )
    result = poros("check", "sub/net.py:Net", "-i", "mask=2:bool", "-i", "3x2", "--json")
    assert shapes_compared(result) == ["float32[3, 2], bool[2]"]


@pytest.mark.usefixtures("_wrong_relu")
def test_a_repair_does_not_hide_a_mismatch(poros, relu):
    result = poros("check", relu, "-i", "4x4", exits=1)
    assert "Mismatch: the model as first compiled differs" in result.stdout
    assert "aten.relu.default at" in result.stdout


@pytest.mark.usefixtures("_wrong_relu")
def test_a_mismatch_with_no_repair_names_the_op(poros, relu):
    result = poros("check", relu, "-i", "4x4", "--no-fallback", "--json", exits=1)
    assert not result["matches"] and result["report"] is None
    assert "first op that diverges is aten.relu.default" in result["mismatches"][0]


def test_an_overflow_that_was_repaired_is_a_mismatch(poros, write):
    write(
        "net.py",
        "def big(x):\n    return (x @ torch.full((64, 2), 6e4)).relu() @ (torch.eye(2) / 9e3)",
    )
    result = poros("check", "net.py:big", "-i", "8x64", "--precision", "fp16", "--json", exits=1)
    assert result["report"]["kept_in_float32"]
    assert any("overflows float16" in each for each in result["mismatches"])


def test_torch_ops_stay_in_pytorch_and_no_engine_is_said(poros, relu):
    result = poros("check", relu, "-i", "2", "--torch-ops", "relu, aten::mul")
    assert "0 engines, 2 fallbacks" in result.stdout
    assert "nothing runs in TensorRT" in result.stdout


def test_random_values_are_not_said_to_match(poros, write):
    write("net.py", "def noisy(x):\n    return x.relu() + torch.rand_like(x)")
    assert "values go unchecked" in poros("check", "net.py:noisy", "-i", "2").stdout


def test_no_fallback_refuses_and_a_source_line_is_no_markup(poros, write):
    write("net.py", "def f(x):\n    return torch.ops.poros_tests.opaque(x)  # [/bold] [red]")
    assert "[/bold] [red]" in poros("check", "net.py:f", "-i", "2", "--no-fallback", exits=2).stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("absent.pt", "absent.pt does not exist"),
        ("notes.txt", "is of no kind that can be compiled"),
        ("broken.ir -i 2", "broken.ir"),
        ("unknown.ir -i 2", "aten::no_such_op"),
        ("relu.ir -i 2 -i 2", "input"),
        ("net.py", "write net.py:model"),
        ("absent.py:f", "absent.py cannot be imported"),
        ("leaves.py:f", "leaves.py cannot be imported (SystemExit"),
        ("no_such_module:f", "No module named"),
        ("net.py:absent", "net.py has no absent"),
        ("net.py:torch.pi", "gives a float"),
        ("torch.nn:Linear -i 2", "torch.nn:Linear() fails"),
        ("net.py:relu", "give an --input for each"),
        ("net.py:relu -i 2 -i 2", "takes 1 positional argument but 2"),
        ("net.py:relu -i x=2 -i x=3", "x is given twice"),
        ("net.py:relu -i 5..2", "min is above max"),
        ("net.py:relu -i 2 --torch-ops no_such_op", "which is no op"),
    ],
)
def test_bad_input_ends_in_one_line(poros, relu, words, message):
    Path("leaves.py").write_text("raise SystemExit(0)")
    Path("notes.txt").write_text("hello")
    Path("relu.ir").write_text(IR)
    Path("broken.ir").write_text(IR.replace("return", "retrun"))
    Path("unknown.ir").write_text(IR.replace("relu", "no_such_op"))
    result = poros("check", *words.split(), exits=2)
    last = result.stderr.splitlines()[-1]
    assert last.startswith("error: ") and message in last
    assert result.stdout == ""


def test_an_error_is_json_too(poros):
    assert "does not exist" in poros("check", "absent.pt", "--json", exits=2)["error"]


def test_asking_for_an_absent_gpu(poros, relu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = poros("check", relu, "-i", "2", "--executor", "gpu", exits=2)
    assert "the GPU was asked for" in result.stderr
