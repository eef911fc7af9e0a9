"""No command writes over a file that it reads."""

import os
from pathlib import Path

import pytest
import torch

import poros_py

FILES = (
    *("net.pt", "x.npy", "net.py", "package/__init__.py", "package/net.py"),
    *("detector/inference.json", "detector/inference.pdiparams"),
)


@pytest.mark.parametrize(
    "words",
    [
        "compile net.pt -o soft",
        "compile soft -o hard",
        "compile net.pt -i x=x.npy -o x.npy",
        "compile net.py:make -o net.py",
        "compile package.net:make -o package/net.py",
        "compile detector --plan detector/inference",
        "compile detector/inference.json -o detector/inference.pdiparams",
        "compile net.pt -o new.json --plan new",
        "inspect net.pt --html net.pt",
        "inspect net.pt -i x.npy --html x.npy",
        "diff net.py:make net.pt --html hard",
    ],
)
def test_an_output_may_not_replace_an_input(poros, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file in map(Path, FILES):
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    os.symlink("net.pt", "soft")
    os.link("net.pt", "hard")
    assert "must differ" in poros(*words.split(), exits=2).stderr
    assert {Path(file).read_text() for file in FILES} == {"mine"}


def test_a_file_that_is_compiled_with_checks_raises(poros, write):
    write("pick.py", "def pick(x, index):\n    return x[index]")
    words = ("compile", "pick.py:pick", "-i", "3", "-i", "1:int64", "--checks")
    assert "a raw plan cannot raise" in poros(*words, "--plan", "a.plan", exits=2).stderr
    poros(*words, "-o", "a.poros")
    with pytest.raises(IndexError, match=r"index 3 is out of range.*pick.py:3"):
        poros_py.load("a.poros")(torch.ones(3), torch.tensor([3]))
