"""Follows docs/converters.md as a reader would: writes its files, and runs its commands."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COMMANDS = {
    "poros": ["-m", "poros_py"],
    "pytest": ["-m", "pytest", "-p", "poros_py.testing.plugin"],
}


def assert_shown(lines, output):
    """Each line is in the output, in order. `...` stands for any text."""
    for line in lines:
        pattern = ".*".join(r"\s+".join(map(re.escape, part.split())) for part in line.split("..."))
        found = re.search(pattern, output)
        assert found, f"{line!r} is not in:\n{output}"
        output = output[found.end() :]


@pytest.mark.slow
def test_from_a_fallback_to_a_tested_converter(tmp_path):
    page = (ROOT / "docs/converters.md").read_text(encoding="utf-8")
    blocks = re.findall(r"^```(py|console)\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert len(blocks) == 7
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONUTF8": "1"}
    environment["POROS_EXECUTOR"] = "simulator"  # A fused kernel may hide the overflow.
    for kind, text in blocks:
        if kind == "py":
            (tmp_path / text.splitlines()[0].removeprefix("# ")).write_text(text, encoding="utf-8")
        for step in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
            command, *shown = step.splitlines()
            program, *words = shlex.split(command)
            done = subprocess.run(
                [sys.executable, *COMMANDS[program], *words],
                cwd=tmp_path,
                env=environment,
                capture_output=True,
                encoding="utf-8",
            )
            assert_shown(shown, done.stdout + done.stderr)
            assert done.returncode == any(w in step for w in ("failed", "IS WRONG")), done.stdout
