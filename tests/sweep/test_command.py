"""The sweep's processes, results and page, with stand-ins for the models."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from graphs.models import catalogue, command, page, processes, results
from graphs.models.results import Outcome, Stage, Verdict

NAMES = [f"ours/model{number}" for number in range(8)]


def stand_in(name, executor=None, ladder=True):
    yield Stage.CONSTRUCT
    if name == "unmade":
        os._exit(3)
    yield Stage.COMPILE
    if name == "raises":
        raise KeyError("lost")
    if name == "crashes":
        yield Outcome(name, Verdict.REFUSED, refusal="it loops")
        yield Stage.OPTIMIZE
        os.kill(os.getpid(), signal.SIGKILL)
    if name == "spins":  # As a builder's worker does, for which its parent only waits.
        spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
        subprocess.run([sys.executable, "-S", "-c", spin])
    if name == "sleeps":
        time.sleep(60)
    verdict = Verdict.WRONG if name.endswith("7") else Verdict.COMPILES
    yield Outcome(name, verdict, [str(os.getpid()), os.environ.get("CUDA_VISIBLE_DEVICES", "")])


@pytest.mark.parametrize(
    ("name", "verdict", "reason"),
    [
        ("raises", Verdict.RAISES, "in compile, KeyError: 'lost'"),
        ("crashes", Verdict.CRASHES, "in optimize, its process ended with SIGKILL"),
        ("spins", Verdict.TIMES_OUT, "in compile, over 1 s of CPU time"),
        (
            "unmade",
            Verdict.NOT_CONSTRUCTED,
            "in construction, its process ended with exit status 3",
        ),
    ],
)
def test_a_process_that_fails_costs_only_its_own_model(name, verdict, reason):
    failed, after = processes.outcomes([name, "sound"], stand_in, [None], seconds=1)
    assert (failed.model, failed.verdict, failed.reasons) == (name, verdict, [reason])
    assert failed.refusal == ("it loops" if name == "crashes" else "")
    assert after.verdict is Verdict.COMPILES


def test_a_process_that_hangs_without_computing_is_ended(monkeypatch):
    monkeypatch.setattr(processes, "WALL_PER_CPU_SECOND", 2)
    (outcome,) = processes.outcomes(["sleeps"], stand_in, [None], seconds=1)
    assert outcome.reasons[0].endswith("no end in 2 s")


def test_a_process_that_outgrows_its_memory_is_ended(monkeypatch):
    monkeypatch.setattr(processes, "MEMORY_SHARE", 0)
    (outcome,) = processes.outcomes(["sleeps"], stand_in, [None], seconds=1)
    assert outcome.reasons[0].endswith("over 0.0 GiB")


@pytest.fixture
def sweep(monkeypatch, tmp_path):
    """Runs the command, and gives its exit status and all results."""
    monkeypatch.setattr(catalogue, "all_names", lambda: NAMES)
    monkeypatch.setattr(catalogue, "LIBRARIES", ())
    monkeypatch.setattr(command, "progress_of", stand_in)
    monkeypatch.setattr(command, "_warm_up", lambda: None)

    def run(*words):
        status = command.main(["--results", str(tmp_path), *map(str, words)])
        return status, {model: x for (model, _), x in results.read(tmp_path).items()}

    return run


def test_a_run_resumes_after_a_line_that_was_cut_off(sweep, tmp_path):
    status, first = sweep("*[012]")
    assert (status, sorted(first)) == (0, NAMES[:3])
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    status, second = sweep("*[0127]")
    assert status == 1
    assert [second[name] == first[name] for name in NAMES[:3]] == [True, True, False]
    _, third = sweep("*[0127]", "--again", "wrong")
    assert [name for name in third if third[name] != second[name]] == [NAMES[7]]


def test_shards_cover_each_model_once_and_merge(sweep, tmp_path):
    for index in (1, 2):
        sweep("--shard", f"{index}/2", "--results", tmp_path / f"machine{index}")
    parts = [results.read(folder) for folder in tmp_path.iterdir()]
    assert all(parts)
    assert sorted(model for part in parts for model, _ in part) == NAMES
    sweep("--merge", "--page", tmp_path / "page.md")
    assert "| All | 8 | 8 | 7 | 1 |" in (tmp_path / "page.md").read_text("utf-8")


def test_each_process_gets_one_of_the_gpus(sweep, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    _, found = sweep("*[0-3]", "--gpus", "2,5", "--jobs", "2")
    assert sorted(each.reasons[1] for each in found.values()) == ["2", "2", "5", "5"]
    assert len({each.reasons[0] for each in found.values()}) == 4


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--shard", "3/2"], "is no shard"),
        (["--jobs", "0"], "from 1 up"),
        (["bert"], "no model matches 'bert'"),
        (["--merge"], "holds no results"),
        (["--page", "nowhere/page.md"], "nowhere is no folder"),
    ],
)
def test_bad_arguments(sweep, capsys, words, complaint):
    with pytest.raises(SystemExit):
        sweep(*words)
    assert complaint in capsys.readouterr().err


def test_the_page_says_what_was_run_and_why_a_model_falls_short():
    reason = "aten.foo: a | <b> from /home/me/site/model.py"
    text = page.render(
        NAMES,
        [
            Outcome(NAMES[0], Verdict.COMPILES, executor="simulator"),
            Outcome(NAMES[1], Verdict.FALLS_BACK, [reason], executor="simulator"),
            Outcome(NAMES[2], Verdict.FALLS_BACK, [reason], "text only", executor="simulator"),
            Outcome(NAMES[3], Verdict.TIMES_OUT, ["slow"], executor="simulator"),
            Outcome(NAMES[4], Verdict.NOT_CONSTRUCTED, ["large"], executor="simulator"),
        ],
    )
    assert "## On the simulator\n\n**5 of 8 models were run**, and 4 of them constructed" in text
    assert "3 (75.0%) are right with engines, and 1 (25.0%) compile" in " ".join(text.split())
    assert r"| aten.foo: a \| \<b> from model.py | `ours/model1`, `ours/model2†` |" in text
    assert "### Not run\n\n**ours**: `model5`, `model6`, `model7`" in text
