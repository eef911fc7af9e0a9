"""Every Python example and `poros` command in the docs runs, and so does each test among them."""

import json
import logging
import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import poros_py
from benchmarks import page
from graphs.paddle.detection import multiclass_nms
from graphs.paddle.samples import dynamic_input
from poros_py.backend import backend
from poros_py.cli import app
from poros_py.testing.paddle import PaddleCase, record

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
USERS_FILES = {
    "model.py": "import torch\ndef make():\n    return torch.nn.Conv2d(3, 8, 16, 16)",
    "port.py": "import torch\nmake = torch.nn.ReLU",
}


def blocks(language, path):
    pattern = rf"^```{language}\n(.*?)^```"
    return re.findall(pattern, path.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def is_a_suite(example):
    return "def test_" in example or "paddle_rule" in example


SCRIPTS = {path.stem: [x for x in blocks("python", path) if not is_a_suite(x)] for path in PAGES}
del SCRIPTS["scaling"]  # It needs a server, which test_serve.py starts.
COMMANDS = [x for path in PAGES for block in blocks("sh", path) for x in block.splitlines()]


@pytest.fixture
def _in_a_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    images = dynamic_input((1, 1, 2), 3, (4, 6, 8), (4, 6, 8))
    saved = record(PaddleCase("docs", lambda paddle, x: paddle.nn.functional.relu(x), (images,)))
    Path("detector").mkdir()
    shutil.copy(saved.model, "detector/inference.json")
    for name, code in USERS_FILES.items():
        Path(name).write_text(code)
    if "poros" not in torch.compiler.list_backends():  # The package is not installed.
        torch._dynamo.register_backend(backend, "poros")
    level = (log := logging.getLogger("poros_py")).level
    yield
    log.setLevel(level)


def with_marks(name):
    downloads = any("pretrained" in example for example in SCRIPTS[name])
    return pytest.param(name, marks=[pytest.mark.slow, pytest.mark.downloads] * downloads)


@pytest.mark.usefixtures("_in_a_users_folder")
@pytest.mark.parametrize("name", [with_marks(name) for name in SCRIPTS if SCRIPTS[name]])
def test_scripts(name):
    """A page's later examples may go on from its earlier ones."""
    names = {}
    for example in SCRIPTS[name]:
        Path("example.py").write_text(example, encoding="utf-8")
        names = runpy.run_path("example.py", names)
    assert names.keys() & {"poros", "simulation", "logging"}


@pytest.mark.usefixtures("_in_a_users_folder")
@pytest.mark.parametrize("line", [line for line in COMMANDS if line.startswith("poros ")])
def test_commands(line):
    words = shlex.split(line, comments=True)[1:]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    if words[0] == "bench" and not torch.cuda.is_available():
        # A flag that does not exist exits with 2 as well.
        assert result.exit_code == 2 and "timing needs a GPU" in result.stderr, result.output
    else:
        assert result.exit_code == 0, result.output


@pytest.mark.slow
def test_the_example_of_a_detector(tmp_path, monkeypatch):
    def detector(paddle, image, scale_factor):
        corners = image[:, :2].reshape([1, 2, -1]).transpose([0, 2, 1]).cumsum(1) / scale_factor
        boxes = paddle.concat([corners, corners + 0.25], 2)
        rows, _, counts = multiclass_nms(paddle, boxes, image[:, 2:].reshape([1, 1, -1]))
        return {"rows": rows, "counts": counts}

    image, scale_factor = torch.linspace(0.5, 1, 12).reshape(1, 3, 2, 2), torch.ones(1, 2)
    saved = record(PaddleCase("docs-detector", detector, (image, scale_factor)))
    monkeypatch.chdir(tmp_path)
    Path("ppyoloe").mkdir()
    shutil.copy(saved.model, "ppyoloe/model.json")
    (example,) = blocks("py", ROOT / "docs" / "paddle.md")
    exec(example, names := {"poros": poros_py, "image": image, "scale_factor": scale_factor})
    assert names["rows"].shape == (4, 6) and names["counts"].tolist() == [4]


def test_the_pages_have_examples_in_the_form_that_these_tests_find():
    assert SCRIPTS["README"] and SCRIPTS["compiling"]
    assert {"check", "compile", "bench", "inspect", "diff"} <= {
        line.split()[1] for line in COMMANDS if line.startswith("poros ")
    }


def test_suites(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)  # It may not be installed.
    suites = {path.stem: "\n".join(filter(is_a_suite, blocks("python", path))) for path in PAGES}
    pytester.makepyfile(**{f"test_{name}": code for name, code in suites.items() if code})
    count = "".join(suites.values()).count("def test_") + 1  # One has two cases.
    pytester.runpytest_subprocess().assert_outcomes(passed=count)


def test_the_speed_page_shows_the_benchmarks_results():
    text = page.PAGE.read_text(encoding="utf-8")
    assert page.filled(text, json.loads(page.RESULTS.read_text(encoding="utf-8"))) == text


def test_links_lead_somewhere():
    for path in PAGES:
        for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", path.read_text("utf-8")):
            linked = path.parent / (target or path.name)
            text = "" if linked.is_dir() else linked.read_text("utf-8", "replace")
            titles = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles)]
