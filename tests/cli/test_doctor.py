import tomllib
from pathlib import Path

import pytest
import torch

from poros_py.cli import doctor
from poros_py.errors import PorosError
from poros_py.network.binding import trt


def findings(result):
    return {each["subject"]: each for each in result["findings"]}


@pytest.fixture
def machine(monkeypatch):
    """Describes a machine to the doctor, which then runs no engine."""

    def describe(capability=None, driver=True, cuda="13.0", visible=None):
        engine = doctor.Finding("Engine", "ok", "not run")
        monkeypatch.setattr(doctor, "_tiny_engine", lambda *_: engine)
        monkeypatch.setattr(doctor.shutil, "which", lambda _: "nvidia-smi" if driver else None)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A GPU")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    return describe


def test_this_machine_runs_an_engine(poros):
    found = findings(poros("doctor", "--json"))
    assert found["Engine"]["status"] == "ok"
    assert ("the GPU" if torch.cuda.is_available() else "the simulator") in found["Engine"][
        "detail"
    ]
    assert torch.__version__ in found["PyTorch"]["detail"]
    assert trt.__version__ in found["TensorRT"]["detail"]


def test_the_versions_that_it_asks_for_are_the_projects():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert set(map(doctor.requirement, doctor.SUPPORTED)) <= set(project["dependencies"])
    assert f"paddlepaddle=={doctor.PADDLE}" in project["optional-dependencies"]["paddle"]


@pytest.mark.parametrize(("version", "exits"), [("1.6.1.120", 0), ("1.7.0.1", 1)])
def test_rtx_1_7_refuses_hopper(poros, machine, monkeypatch, version, exits):
    machine((9, 0))
    monkeypatch.setattr(trt, "__version__", version)
    text = poros("doctor", exits=exits).stdout
    assert ("9.0, which TensorRT-RTX refuses" in text) == bool(exits)
    assert ("pip install 'tensorrt-rtx>=1.4,<1.7'" in text) == bool(exits)


@pytest.mark.parametrize(
    ("setting", "exits", "message"),
    [
        ({"driver": False}, 0, "none found, so results are simulated"),
        ({"visible": ""}, 0, "CUDA_VISIBLE_DEVICES=''"),
        ({"cuda": None}, 1, "install a CUDA build"),
        ({}, 1, "a driver for CUDA 13.0"),
        ({"capability": (6, 1)}, 1, "use a GPU of 7.5"),
    ],
)
def test_why_there_is_no_gpu_to_use(poros, machine, setting, exits, message):
    machine(**setting)
    assert message in poros("doctor", exits=exits).stdout


@pytest.mark.parametrize(
    "error", [PorosError("no context; run `poros doctor`"), OSError("no context")]
)
def test_an_engine_that_fails_is_a_fault_with_a_mend(poros, monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("poros_py.api.compile", fail)
    engine = findings(poros("doctor", "--json", exits=1))["Engine"]
    assert engine["status"] == "fault" and "no context" in engine["detail"]
    assert engine["mend"] and "poros doctor" not in engine["mend"]
