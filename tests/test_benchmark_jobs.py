import pytest

from benchmarks import jobs

JOBS = """
import os, time
from benchmarks.jobs import clock

def ticking(path):
    start = clock()
    for _ in range(40):
        with open(path, "a") as file:
            file.write(".")
        time.sleep(0.05)
    return {"seconds": clock() - start}
    yield

def timed(path):
    while not os.path.exists(path):
        time.sleep(0.01)
    yield
    time.sleep(0.2)
    before = os.path.getsize(path)
    time.sleep(5)
    return {"ticks": os.path.getsize(path) - before}

def dying():
    yield os._exit(1)

def raising():
    yield int("x")

def stalling():
    yield time.sleep(600)
"""


def test_parts_share_each_round():
    def part(*rounds):
        results = {}
        for names in rounds:
            results |= yield {name: name.upper() for name in names}
        return results

    def run(given):
        rounds.append("".join(given))
        return {name: job * 2 for name, job in given.items()}

    rounds = []
    ended = list(jobs.together({"long": part("ab", "c"), "short": part("d")}, run))
    assert list(filter(None, rounds)) == ["abd", "c"]
    assert ended == [("short", {"d": "DD"}), ("long", {"a": "AA", "b": "BB", "c": "CC"})]


@pytest.mark.slow
def test_others_pause_while_one_is_timed_and_a_failure_ends_one_job(tmp_path, monkeypatch):
    (tmp_path / "some_jobs.py").write_text(JOBS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(jobs, "PRELOADED", ["benchmarks.jobs"])
    import some_jobs

    jobs.run({"starts the fork server": (some_jobs.raising, ())}, tmp_path, 300, 1)
    given = {x: (getattr(some_jobs, x), (tmp_path / "ticks",)) for x in ("ticking", "timed")}
    given |= {x: (getattr(some_jobs, x), ()) for x in ("dying", "raising", "stalling")}
    results = jobs.run(given, tmp_path, 10, 5)
    assert results["timed"] == {"ticks": 0}
    assert 1.5 < results["ticking"]["seconds"] < 6
    assert results["dying"] == {"error": "its process died"}
    assert results["raising"]["error"].startswith("ValueError")
    assert results["stalling"] == {"error": "it takes over 10 s"}
