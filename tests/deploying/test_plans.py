import json

import pytest
import torch

import poros_py as poros
from poros_py.network.binding import LOGGER, trt
from poros_py.testing import assert_matches

ROWS = poros.Input(min=(1, 4), opt=(2, 4), max=(6, 4), names={0: "batch"})


def model(unused, x, y):
    return {"gap": y - x, "total": x.sum(1)}


@pytest.fixture
def exported(tmp_path):
    path = tmp_path / "model.plan"
    return path, poros.compile(model, (ROWS, ROWS, ROWS)).export_plan(path)


def test_the_description_ties_the_plans_tensors_to_the_models(exported):
    path, description = exported
    assert json.loads(path.with_suffix(".plan.json").read_text()) == description
    assert [(x["tensor"], x["name"]) for x in description["inputs"]] == [
        ("input0", "y"),
        ("input1", "x"),
    ]
    assert description["outputs"][1] == {
        "tensor": "output1",
        "name": "output['total']",
        "dtype": "float32",
        "shape": ["size(batch)"],
        "min": [1],
        "opt": [2],
        "max": [6],
    }


@pytest.mark.poros_gpu
def test_tensorrt_alone_runs_the_plan(exported):
    path, description = exported
    runtime = trt.Runtime(LOGGER)
    engine = runtime.deserialize_cuda_engine(path.read_bytes())
    context = engine.create_execution_context()
    tensors = {name: torch.randn(5, 4, device="cuda") for name in ("x", "y", "output['gap']")}
    tensors["output['total']"] = torch.zeros(5, device="cuda")
    for each in description["inputs"]:
        context.set_input_shape(each["tensor"], (5, 4))
    for each in description["inputs"] + description["outputs"]:
        context.set_tensor_address(each["tensor"], tensors[each["name"]].data_ptr())
    assert context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
    expected = model(None, tensors["x"], tensors["y"])
    assert_matches({name: tensors[f"output['{name}']"] for name in expected}, expected)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.double() * 2, "PyTorch runs"),
        (lambda x: x + 1 if x.shape[0] > 3 else x - 1, "2 graph variants"),
        (lambda x: (x * 2, x), "returns an input"),
        (lambda x: x.mul_(2) + 1, "among 2 steps"),
    ],
)
def test_what_is_not_one_plan_is_refused(function, reason, tmp_path):
    with pytest.raises(poros.PorosError, match=reason):
        poros.compile(function, (ROWS,)).export_plan(tmp_path / "model.plan")
    assert not list(tmp_path.iterdir())
