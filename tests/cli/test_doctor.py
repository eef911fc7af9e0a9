import tomllib
from pathlib import Path

import pytest
import torch

import poros_py
from poros_py import requirements
from poros_py.cli import doctor
from poros_py.errors import PorosError
from poros_py.network.binding import trt
from poros_py.runtime.device import check_gpu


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
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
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


def test_rtx_1_7_serves_other_gpus(poros, machine, monkeypatch):
    machine((8, 9))
    monkeypatch.setattr(trt, "__version__", "1.7.0.1")
    assert findings(poros("doctor", "--json"))["GPU 0"]["status"] == "ok"


@pytest.mark.parametrize(
    ("capability", "version", "message"),
    [((7, 5), "1.6.0", "no float32 matmul"), ((9, 0), "1.7.0", "refuses from 1.7 on")],
)
def test_compile_refuses_a_gpu_that_rtx_cannot_serve(
    machine, monkeypatch, capability, version, message
):
    machine(capability)
    monkeypatch.setattr(trt, "__version__", version)
    with pytest.raises(PorosError, match=message):
        poros_py.compile(torch.relu, (torch.ones(2),), executor="gpu")
    check_gpu(torch.device("cuda", 0), rtx=None)  # Classic TensorRT takes it.


@pytest.mark.parametrize(("in_use", "torchs"), [(13, "12.8"), (12, "12.8"), (12, "13.0")])
def test_the_build_of_rtx_is_told_from_its_library(
    poros, machine, monkeypatch, tmp_path, in_use, torchs
):
    (tmp_path / "library.so").write_bytes(bytes(in_use))
    for cuda in (12, 13):
        (folder := tmp_path / f"tensorrt_rtx_cu{cuda}_libs-1.6.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: tensorrt_rtx_cu{cuda}_libs")
        (folder / "RECORD").write_text(f"library.so,,{cuda}\n")
    monkeypatch.syspath_prepend(tmp_path)
    machine((8, 6), cuda=torchs)
    found = findings(poros("doctor", "--json"))["TensorRT"]
    assert f"with CUDA {in_use}" in found["detail"]
    command = f"run: pip install --force-reinstall 'tensorrt-rtx-cu{torchs[:2]}>=1.4,<1.7'"
    assert found["mend"] == ("" if torchs.startswith(str(in_use)) else command)


def test_the_docs_give_the_command_that_it_names_for_cuda_12():
    page = Path(__file__).parents[2] / "docs" / "installing.md"
    assert requirements.rtx_command("12.8") in page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("setting", "exits", "message"),
    [
        ({"driver": False}, 0, "none found, so results are simulated"),
        ({"visible": ""}, 0, "CUDA_VISIBLE_DEVICES=''"),
        ({"cuda": None}, 1, "install a CUDA build"),
        ({}, 1, "a driver for CUDA 13.0"),
        ({"capability": (6, 1)}, 1, "use a GPU of 7.5"),
        ({"capability": (7, 5)}, 1, "POROS_TENSORRT=tensorrt"),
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
