import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from poros_py.network import registry, trt
from poros_py.testing import plugin

ROOT = Path(__file__).parents[2]
CONVERTERS = """
import torch
import poros_py as poros

@poros.converter(torch.ops.aten.cos.default)
def right(net, x):
    return x.cos()

@poros.converter(torch.ops.aten.neg.default)
def wrong(net, x):
    return x.abs()

@poros.converter(torch.ops.aten.tan.default)
def idle(net, x):
    return x.tan()
"""
SUITE = """
import pytest, torch
import acme_converters
import poros_py as poros
from poros_py.testing import check

X = torch.tensor([1.0, -2.0])

def test_right():
    check(torch.cos, (X,))

@pytest.mark.parametrize("label", ["../a b"])
def test_wrong(label):
    check(torch.neg, (X,))

def test_compile():
    poros.compile(torch.relu, (X,), verify=False)

def test_expected_to_fail():
    with pytest.raises(AssertionError):
        check(torch.neg, (X,))

def test_other():
    pass
"""


@pytest.fixture
def project(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    return pytester


def properties(element):
    return {each.get("name"): each.get("value") for each in element.findall("properties/property")}


def assert_the_run_is_recorded(project, result, device):
    result.assert_outcomes(passed=4, failed=1)
    suite = ElementTree.parse(project.path / "junit.xml").find("testsuite")
    tests = {each.get("name"): properties(each) for each in suite.findall("testcase")}
    where = {
        "poros_executor": "gpu" if device == "cuda" else "simulator",
        "poros_gpu": torch.cuda.get_device_name() if device == "cuda" else "none",
        "poros_tensorrt": f"{trt.__name__} {trt.__version__}",
    }
    assert float(tests["test_right"].pop("poros_worst_error")) < 1e-5
    assert tests["test_right"] == tests["test_compile"] == where
    assert tests["test_other"] == {}
    assert tests["test_wrong[../a b]"] == {**where, "poros_worst_error": "1.00e+00"}
    assert properties(suite) == tests["test_wrong[../a b]"]
    result.stdout.fnmatch_lines(
        [
            "What reproduces this is in *poros-failures*",
            "Built-in: * used",
            "  used  * activations: *relu*",
            "  never used  activations: *gelu*",
            "  used  * acme_converters.right (*acme_converters.py:4)",
            "  used  * acme_converters.wrong (*",
            "  never used  acme_converters.idle (*",
        ]
    )
    (folder,) = (each for each in (project.path / "poros-failures").iterdir() if each.is_dir())
    assert "acme_converters.wrong" in (folder / "README.txt").read_text()
    tensors = torch.load(folder / "tensors.pt")
    assert [x.tolist() for x in (*tensors["inputs"], *tensors["expected"], *tensors["actual"])] == [
        [1, -2],
        [-1, 2],
        [1, 2],
    ]
    return folder


OPTIONS = ("-p", plugin.__name__, "--junitxml=junit.xml", "--poros-coverage")


def test_properties_coverage_and_the_folder(project, poros_device, scratch_registry, monkeypatch):
    monkeypatch.setattr(registry, "_used", set())
    monkeypatch.setattr(registry, "_claims", dict(registry._claims))
    project.makepyfile(acme_converters=CONVERTERS, test_suite=SUITE)
    from poros_py.testing import check  # An inner run would unload what it imports first.

    check(torch.sin, (torch.ones(2),))
    assert_the_run_is_recorded(project, project.runpytest(*OPTIONS), poros_device)


@pytest.mark.slow
def test_under_xdist_and_the_folder_reproduces_the_failure(project, poros_device):
    project.makepyfile(acme_converters=CONVERTERS, test_suite=SUITE)
    result = project.runpytest_subprocess(*OPTIONS, "-p", "xdist.plugin", "-n", "2")
    folder = assert_the_run_is_recorded(project, result, poros_device)

    def run(script):
        return subprocess.run([sys.executable, script], capture_output=True, text=True)

    assert "Built a plan" in run(next(folder.glob("tensorrt_repro_*.py"))).stdout
    failed = run(folder / "reproduce.py")
    assert failed.returncode == 1 and "acme_converters.wrong" in failed.stderr
    project.makepyfile(acme_converters=CONVERTERS.replace("x.abs()", "-x"))
    assert run(folder / "reproduce.py").returncode == 0


def test_a_suite_that_does_not_use_poros_is_left_alone(project, monkeypatch):
    monkeypatch.setenv("POROS_EXECUTOR", "gpu")
    monkeypatch.setenv("PYTEST_XDIST_WORKER", "gw1")
    project.makeconftest(
        "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules, 'at exit'))"
    )
    project.makepyfile("def test_fails(request):\n    assert not request.fixturenames")

    def run(*options):
        result = project.runpytest_subprocess("--junitxml=junit.xml", *options)
        assert "<propert" not in (project.path / "junit.xml").read_text()
        lines = [line for line in result.outlines if " failed in " not in line]
        return [line for line in lines if not line.startswith("plugins:")]

    assert run("-p", plugin.__name__) == (without := run())
    assert without[-1] == "False at exit"
    assert not (project.path / "poros-failures").exists()
