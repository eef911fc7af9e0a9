"""The package, installed as a user installs it, works far from the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[1]
PIP = (sys.executable, "-m", "pip")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check")
MODEL = """
import poros_py, torch
print(poros_py.__file__)
torch._dynamo.lookup_backend("poros").__globals__["compile"] = lambda *args: (
    print("backend:", len((fast := poros_py.compile(*args)).report.engines), "engine") or fast
)
assert torch.compile(lambda x: x.relu() + 1, backend="poros")(torch.ones(2)).tolist() == [2, 2]

def make():
    return torch.nn.Conv2d(2, 2, 3), (torch.randn(1, 2, 5, 5),)
"""
AFTER_THE_README = """
print(poros.__file__)
report = fast.poros.report
assert report.engine_calls >= 20 and not report.misses, report
assert torch.equal(*(m.generate(**prompt, max_new_tokens=8) for m in (fast, gpt2)))
loaded = poros.load("resnet.poros")
assert loaded.report.engines and not loaded.report.fallbacks
poros.testing.assert_matches(loaded(images), resnet(images), relative_l2=1e-2)
"""


def run(*command, **settings):
    done = subprocess.run(command, capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def wheel(source):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", source.parent, source)
    return next(source.parent.glob("poros_py-*.whl"))


def git_url(source):
    settings = ("user.name=Test", "user.email=test@example.invalid", "commit.gpgsign=false")
    git = ("git", *(word for setting in settings for word in ("-c", setting)))
    for words in (["init"], ["add", "."], ["commit", "-m", "Copy the project"]):
        run(*git, *words, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.fixture(params=[wheel, git_url])
def installed(request, tmp_path):
    """The folder that it is installed in, and the settings to run a command far from both."""
    package = request.param
    source, site, elsewhere = tmp_path / "source", tmp_path / "my site", tmp_path / "elsewhere"
    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(CHECKOUT / "poros_py", source / "poros_py", ignore=caches)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, source)
    files = {each.relative_to(source) for each in source.glob("poros_py/**/*") if each.is_file()}

    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, package(source))
    assert [file for file in files if not (site / file).is_file()] == []

    elsewhere.mkdir()
    # The dependencies may be on PYTHONPATH, so the install goes before them.
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    return site, {"cwd": elsewhere, "env": {**os.environ, "PYTHONPATH": path}}


def test_the_installed_command_works(installed):
    site, settings = installed
    (settings["cwd"] / "model.py").write_text(MODEL)
    done = run(site / "bin" / "poros", "check", "model:make", "--json", **settings)
    result = json.loads(done.stdout)
    assert result["matches"] and len(result["report"]["engines"]) == 1
    assert str(site / "poros_py" / "__init__.py") in done.stderr
    assert "backend: 1 engine" in done.stderr


@pytest.mark.downloads
def test_the_readmes_examples_run_and_are_right(installed):
    site, settings = installed
    readme = (CHECKOUT / "README.md").read_text(encoding="utf-8")
    examples = re.findall(r"^```python\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)
    (settings["cwd"] / "example.py").write_text("\n".join([*examples, AFTER_THE_README]))
    done = run(sys.executable, "example.py", **settings)
    assert str(site / "poros_py" / "__init__.py") in done.stdout


def test_the_example_package_adds_its_converter(tmp_path, poros_device):
    source, site = tmp_path / "softcap", tmp_path / "site"
    shutil.copytree(CHECKOUT / "examples" / "softcap", source)
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, source)
    path = os.pathsep.join(filter(None, [str(site), str(CHECKOUT), os.environ.get("PYTHONPATH")]))
    settings = {"cwd": source / "tests", "env": {**os.environ, "PYTHONPATH": path}}

    listed = json.loads(
        run(sys.executable, "-m", "poros_py", "ops", "softcap", "--json", **settings).stdout
    )
    assert listed["ops"] == [
        {"op": "softcap.softcap.default", "kind": "converter", "package": "softcap"}
    ]
    executor = f"--poros-executor={'gpu' if poros_device == 'cuda' else 'simulator'}"
    tests = run(
        sys.executable, "-m", "pytest", "-p", "poros_py.testing.plugin", executor, **settings
    )
    assert "4 passed" in tests.stdout
