import subprocess
import sys

import numpy
import pytest
import torch

import poros_py as poros
from poros_py import Input, PorosError

X = torch.randn(2, 3)


@pytest.fixture(scope="module")
def compiled():
    def model(x, y, power=2):
        return x.sum(0) + y["bias"] ** power

    x = Input(min=(1, 3), opt=(2, 3), max=(4, 3))
    return poros.compile(model, (x, {"bias": torch.randn(3)}), kwargs={"power": 2})


BIAS = {"bias": torch.randn(3)}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((X,), r"compiled for 3 inputs \(x, y, power\) but got 1"),
        ((X, BIAS, 2, X), "compiled for 3 inputs .* but got 4"),
        ((X[0], BIAS, 2), "x has rank 1.* rank 2"),
        ((X.double(), BIAS, 2), r"x has dtype float64 .* float32; convert it with \.to"),
        ((torch.randn(5, 3), BIAS, 2), "size 5 on axis 0 .* range 1 to 4; compile with"),
        ((torch.randn(0, 3), BIAS, 2), "size 0 on axis 0"),
        ((torch.randn(2, 4), BIAS, 2), "size 4 on axis 1 but was compiled for 3"),
        ((X.numpy(), BIAS, 2), "x is a ndarray; pass a torch.Tensor"),
        ((X, {"other": X[0]}, 2), "y is not nested as it was"),
        ((X, BIAS, 3), "power was compiled in as 2 but is now 3"),
        ((X, BIAS, 2.0), "power was compiled in as 2 but is now 2.0"),
    ],
)
def test_a_bad_call_names_its_cause(compiled, args, message):
    with pytest.raises(PorosError, match=message):
        compiled(*args)
    assert compiled(X, BIAS, 2).shape == (3,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"min": (4, 3), "max": (2, 3)}, "min is above max on axis 0"),
        ({"min": (1,), "opt": (9,), "max": (2,)}, "opt must lie between"),
        ({"min": (1,), "max": (2, 3)}, "differ in rank"),
        ({"min": (-1,), "max": (2,)}, "start its range at 0 or 1"),
        ({"min": 1, "max": (2,)}, "give a shape"),
        ({"min": (1,), "max": (2,), "dtype": "float32"}, "such as torch.float32"),
        ({"min": (1,), "opt": (1,), "max": (2,), "example": X}, "own dtype and rank"),
        ({"min": (1,), "max": (2,), "names": {3: "n"}}, "rank 1 lacks"),
    ],
)
def test_a_bad_range(arguments, message):
    with pytest.raises(PorosError, match=message):
        Input(**arguments)


@pytest.mark.parametrize(
    ("model", "inputs", "options", "message"),
    [
        ("no such file.pt", (X,), {}, "no such file.pt does not exist"),
        (__file__, (X,), {}, "of no kind that can be compiled"),
        (42, (X,), {}, "cannot compile a int"),
        (torch.nn.ReLU, (X,), {}, "cannot compile a type"),
        (lambda x: x, (X, X), {}, "takes 1 positional argument but 2"),
        (lambda x, y: x, (X,), {}, "missing 1 required"),
        (torch.nn.Conv2d(3, 3, 1), (X,), {}, r"float32\[2, 3\].*Expected 3D"),
        (torch.nn.Linear(3, 3), (X.long(),), {}, r"int64\[2, 3\]"),
        (torch.relu, (numpy.ones(3),), {}, "is a ndarray"),
        (torch.relu, {"x": X}, {}, "inputs is a dict"),
        (torch.relu, (X.to_sparse(),), {}, "sparse"),
        (lambda x: object(), (X,), {}, "output of <lambda> is a object"),
        (lambda x: x if x.sum() > 0 else -x, (X,), {}, r"test_bad_input.py:\d+.*torch.cond"),
        (torch.relu, (X,), {"precision": "int4"}, "precision is 'int4'"),
        (torch.relu, (X,), {"executor": "tpu"}, "executor is 'tpu'"),
        (torch.relu, (X,), {"torch_ops": ["aten.nonesuch"]}, "'aten.nonesuch', which is no op"),
    ],
)
def test_a_bad_compilation(model, inputs, options, message):
    with pytest.raises(PorosError, match=message) as caught:
        poros.compile(model, inputs, **options)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["model.pt", "model.pt2", "model.ir"])
@pytest.mark.parametrize("content", [b"", b"\xff\xfe not a model", b"PK\x05\x06" + bytes(18)])
def test_a_file_that_is_no_model(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PorosError, match=name):
        poros.compile(tmp_path / name, (X,))


def test_asking_for_a_gpu_that_is_not_there(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(PorosError, match=r"GPU was asked for.*poros doctor"):
        poros.compile(torch.relu, (X,), executor="gpu")


def test_an_unsupported_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GTX 1080")
    with pytest.raises(PorosError, match=r"GTX 1080 has compute capability 6\.1.*7\.5"):
        poros.compile(torch.relu, (X,), executor="gpu")


def test_a_missing_tensorrt():
    script = (
        "import sys; sys.modules['tensorrt_rtx'] = None\n"
        "import poros_py as poros\n"
        "try: poros.compile(abs, ())\n"
        "except poros.PorosError as error: print(error)"
    )
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "TensorRT cannot be imported" in said
    assert "pip install 'tensorrt-rtx" in said


def test_a_constant_mask_of_another_length_is_refused():
    mask = torch.tensor([True, False, True])
    assert poros.compile(lambda x: x[None, ..., mask], (torch.randn(2, 3),)).report.agreement
    for x in (torch.randn(2, 4), poros.Input(min=(2, 3), opt=(2, 3), max=(2, 5))):
        with pytest.raises(poros.PorosError, match="does not fit axis 1"):
            poros.compile(lambda x: x[None, ..., mask], (x,), verify=False)
