"""Every Python example in the docs runs, and so does each test that it defines."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# The other pages' examples need a saved Paddle model or a raw network.
PAGES = ["README.md", *(f"docs/{name}.md" for name in ("compiling", "torchscript", "cli"))]
SUITES = ["docs/converters.md", "docs/testing.md"]


def examples(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    found = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert found
    return found


@pytest.mark.parametrize("page", PAGES)
def test_scripts(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for example in examples(page):
        Path("example.py").write_text(example, encoding="utf-8")
        assert "poros" in runpy.run_path("example.py")


def test_suites(pytester):
    pytester.makepyfile(**{f"test_{Path(page).stem}": examples(page)[0] for page in SUITES})
    pytester.runpytest_subprocess().assert_outcomes(passed=5)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            text = (page.parent / (target or page.name)).read_text("utf-8", "replace")
            titles = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles)]
