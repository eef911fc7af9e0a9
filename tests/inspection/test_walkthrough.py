"""The walk through a port in docs/diff.md prints what the page says it does."""

import doctest
import re
import shlex
import shutil
import sys
from contextlib import chdir
from pathlib import Path

import pytest
from typer.testing import CliRunner

from poros_py.cli import app
from poros_py.testing.paddle import recorded

PAGE = Path(__file__).parents[2] / "docs" / "diff.md"
TEXT = PAGE.read_text(encoding="utf-8")
FILES = {name: code for code, name in re.findall(r"```py\n(# (\S+)\n.*?)```", TEXT, re.DOTALL)}


@pytest.fixture(autouse=True)
def _in_a_users_folder(tmp_path, monkeypatch):
    def write(paddle, folder):
        with chdir(tmp_path), paddle.utils.unique_name.guard():
            exec(FILES["original.py"], {})
        shutil.copytree(tmp_path / "classifier", folder, dirs_exist_ok=True)

    shutil.copytree(recorded("docs-diff", write), tmp_path / "classifier", dirs_exist_ok=True)
    (tmp_path / "port.py").write_text(FILES["port.py"], encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("port", None)


def test_the_session():
    failed, tried = doctest.testfile(str(PAGE), module_relative=False, optionflags=doctest.ELLIPSIS)
    assert tried > 10 and not failed


def test_the_command():
    (line,) = re.findall(r"^\$ poros (.*)", TEXT, re.MULTILINE)
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 1 and "Copied 8 weights" in result.stderr
    page = Path("diff.html").read_text(encoding="utf-8")
    for cause in ("eps is 0.001 in A and 1e-05 in B", "count_include_pad is False in A"):
        assert cause in result.stderr and cause in page
    assert page.count('<circle class="fault"') == 2
