"""The manual's lists are whole, and what it quotes is still in the code."""

import ast
import re
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[1]
NUMBER = re.compile(r"\d[\d.,]*\d(?:e-\d+)?|\de-\d+")


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def strings():
    """Each string literal of the code, and each fixed part of an f-string."""
    files = [*ROOT.glob("poros_py/**/*.py"), *ROOT.glob("graphs/paddle/*.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(page(file))))
    return {x.value for x in nodes if isinstance(x, ast.Constant) and isinstance(x.value, str)}


def test_troubleshooting_quotes_real_messages(strings):
    cells = re.findall(r"^\| (`.*?) \|", page("docs/troubleshooting.md"), re.MULTILINE)
    quoted = [text for cell in cells for text in re.findall("`(.*?)`", cell)]
    assert len(quoted) > 30
    assert [text for text in quoted if not any(text in each for each in strings)] == []


def test_every_environment_variable_is_listed(strings):
    listed = set(re.findall(r"`(POROS_\w+)`", page("docs/environment.md")))
    assert listed == {each for each in strings if re.fullmatch(r"POROS_[A-Z_]+", each)}


@pytest.mark.parametrize("package", ["", ".testing", ".simulator"])
def test_the_reference_has_every_public_name(package):
    module = import_module(f"poros_py{package}")
    for name in module.__all__:
        assert re.search(rf"^::: {module.__name__}\.{name}\b", page("docs/api.md"), re.MULTILINE)


def test_the_readme_lists_every_page():
    pages = {f"docs/{each.name}" for each in ROOT.glob("docs/*.md")}
    assert pages <= set(re.findall(r"\((docs/[\w-]+\.md)\)", page("README.md")))


def test_the_readmes_figures_are_those_of_the_pages_that_it_links_to():
    figures = page("README.md").split("## Figures")[1].split("\n## ")[0].split("\n- ")[1:]
    assert len(figures) > 3
    for figure in figures:
        text = "".join(map(page, re.findall(r"\((docs/[\w-]+\.md)", figure)))
        assert set(NUMBER.findall(figure)) <= set(NUMBER.findall(text)), figure


def test_commands_name_targets_modules_and_flags_that_exist():
    pages = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")]
    text = "".join(map(page, pages))
    targets = set(re.findall(r"(?:^|`)make ([\w-]+)(?=`| +#| +ARGS)", text, re.MULTILINE))
    assert {"test"} < targets <= set(re.findall(r"^([\w-]+):", page("Makefile"), re.MULTILINE))
    for module, rest in re.findall(r"python -m ([\w.]+)([^`#\n]*)", text):
        path = ROOT / module.replace(".", "/")
        files = [*path.glob("*.py")] if path.is_dir() else [path.with_suffix(".py")]
        code = "".join(map(page, files))
        for flag in re.findall(r" --([\w-]+)", rest):
            assert re.search(rf'"--{flag}"|\b{flag}: Annotated', code), (module, flag)


def test_the_paths_in_the_contributors_guide_exist():
    paths = re.findall(r"`([\w.]+/[\w./]*)`", page("CONTRIBUTING.md"))
    assert len(paths) > 10 and [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("dynamic shapes", "compiling"),
        ("quantization", "quantization"),
        ("KV cache", "optimize"),
        ("troubleshooting", "troubleshooting"),
        ("environment variables", "environment"),
    ],
)
def test_a_heading_has_the_words_that_people_search_for(words, name):
    assert re.search(f"^#+ .*{words}", page(f"docs/{name}.md"), re.MULTILINE | re.IGNORECASE)


SUITE = """
import pytest, torch
from poros_py.testing import check

@pytest.mark.parametrize("op", ["relu", "tanh", "exp", "rand_like"])
def test_op(op):
    check(getattr(torch, op), (torch.randn(4),))
"""


@pytest.mark.slow
def test_shards_cover_a_suite_once_and_merge(tmp_path, monkeypatch):
    (folder := tmp_path / "tests" / "converters").mkdir(parents=True)
    (folder / "test_ops.py").write_text(SUITE)
    monkeypatch.setenv("PYTHONPATH", ":".join([str(ROOT), *sys.path]))
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p poros_py.testing.plugin")
    monkeypatch.setenv("PYTEST_XDIST_AUTO_NUM_WORKERS", "1")
    lines = re.findall(r"^(?:pytest|junitparser) .*", page("docs/scaling.md"), re.MULTILINE)
    commands = [[sys.executable, "-m", *shlex.split(line, comments=True)] for line in lines]
    assert [subprocess.run(each, cwd=tmp_path).returncode for each in commands] == [0, 1, 0, 1]
    merged = ElementTree.parse(tmp_path / "all.xml")
    passed = [(x.get("name")[8:-1], x.find("failure") is None) for x in merged.iter("testcase")]
    assert sorted(passed) == [("exp", True), ("rand_like", False), ("relu", True), ("tanh", True)]
    assert len(merged.findall("testsuite/properties/property[@name='poros_worst_error']")) == 2
