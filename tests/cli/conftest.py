import json
import sys
import textwrap

import pytest
from typer.testing import CliRunner

from poros_py.cli import app


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_space(tmp_path, monkeypatch):
    folder = tmp_path / "my models"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def poros():
    """Runs the command, and checks its exit status. With --json, it gives the parsed output."""

    def run(*words, exits=0):
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == exits, result.output
        if "--json" in words:
            return json.loads(result.stdout, parse_constant=lambda name: pytest.fail(name))
        return result

    return run


@pytest.fixture
def write(tmp_path):
    """Writes a Python file that has imported torch."""

    def write_file(name, code):
        file = tmp_path / "my models" / name
        file.parent.mkdir(exist_ok=True)
        file.write_text("import torch\n" + textwrap.dedent(code))

    return write_file
