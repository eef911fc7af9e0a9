"""What shows only in a fresh process: which modules are imported, and life without them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import poros_py

RUN_EACH = """
import json, sys
from typer.testing import CliRunner
sys.modules.update(dict.fromkeys(sys.argv[1].split()))
from poros_py.cli import app
results = [CliRunner().invoke(app, line.split(), catch_exceptions=False) for line in sys.argv[2:]]
print(json.dumps([(each.exit_code, each.stdout, each.stderr) for each in results]))
"""


def python(*words):
    path = [str(Path(poros_py.__file__).parents[1]), *sys.path]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
    command = [sys.executable, *words]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


def run_without(modules, *lines):
    return json.loads(python("-c", RUN_EACH, modules, *lines).stdout)


def test_help_imports_nothing_heavy():
    commands = ["check", "inspect", "diff", "ops", "doctor"]
    lines = ["--help", *(f"{command} --help" for command in commands)]
    overview, *pages = run_without("torch numpy sympy tensorrt_rtx tensorrt paddle", *lines)
    assert overview[0] == 0 and all(command in overview[1] for command in commands)
    assert all(status == 0 and "--json" in text for status, text, _ in pages)


def test_the_package_runs_as_a_module():
    assert python("-m", "poros_py", "-h").stdout.startswith("Usage: poros ")


@pytest.mark.parametrize(
    ("missing", "name", "fix"),
    [
        ("torch", "PyTorch", "pip install 'torch>="),
        ("tensorrt_rtx tensorrt", "TensorRT", "pip install 'tensorrt"),
    ],
)
def test_a_missing_library_is_named(missing, name, fix):
    doctor, *others = run_without(missing, "doctor --json", "check a.pt", "inspect a.pt", "ops")
    found = {each["subject"]: each for each in json.loads(doctor[1])["findings"]}
    assert doctor[0] == 1 and found[name]["status"] == "fault" and fix in found[name]["mend"]
    for status, _, errors in others:
        assert status == 2
        assert errors.splitlines()[-1].startswith(f"error: {name} cannot be imported")
