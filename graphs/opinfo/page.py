"""The page of supported ops, from the results of OpInfo runs."""

import json
import re
import textwrap
from collections import Counter, defaultdict
from pathlib import Path

from graphs.opinfo.peers import LEFT_OUT, PEERS_OPS
from poros_py.testing.opinfo.cases import entry_names

RESULTS = Path(__file__).with_name("results.jsonl")
PAGE = Path(__file__).parents[2] / "docs" / "supported-ops.md"
VERDICTS = ("converts", "constant", "falls back", "refused", "raises", "wrong", "no samples")

_INTRODUCTION = """\
# Supported ops

Generated whole from `graphs/opinfo/results.jsonl`, which holds runs of
[the OpInfo suite](testing.md#opinfo). `python -m graphs.opinfo RESULTS...` adds or replaces runs
there, and writes this page. `poros ops` lists the converters themselves, and
[Dtypes and special ops](dtypes.md) covers complex numbers, small integers and float64.

An entry's verdict is its worst sample's. So one that falls back may well convert with other
arguments, as attention does without dropout.

| Verdict | Meaning |
|---|---|
| Converts | Every sample runs in engines, with no fallback, and matches PyTorch |
| Constant | Right with no engine: it is computed at compile time, or returns its input |
| Falls back | Right, with some op of some sample in PyTorch |
| Refused | A clear error: PyTorch cannot export a sample, or its range cannot be served whole |
| Raises, wrong | Any other error; a result that differs |
| No samples | PyTorch has none for this dtype and device |"""


def record(files, kept):
    """Puts the files' runs among those that are kept. Each must have every entry."""
    runs = _runs(files)
    for run, outcomes in runs.items():
        if missing := sorted(set(entry_names()) - set(outcomes)):
            raise ValueError(f"the run {run} lacks {len(missing)} entries, such as {missing[0]}")
    runs = {**_runs([kept] if kept.exists() else []), **runs}
    outcomes = (runs[run][entry] for run in sorted(runs) for entry in entry_names())
    kept.write_text("".join(json.dumps(_portable(each)) + "\n" for each in outcomes), "utf-8")


def _portable(outcome):
    """With its first reason alone, up to where that names a file."""
    return {**outcome, "reasons": [re.split(r" at \S+:\d", x)[0] for x in outcome["reasons"][:1]]}


def _runs(files):
    runs = defaultdict(dict)
    for file in files:
        for outcome in map(json.loads, Path(file).read_text("utf-8").splitlines()):
            shapes = "dynamic" if outcome["dynamic"] else "fixed"
            runs[outcome["executor"], outcome["dtype"], shapes][outcome["entry"]] = outcome
    return runs


def render(files):
    runs = _runs(files)
    sections = (_INTRODUCTION, _counts(runs), _converting(runs), _others(runs), _peers())
    return "\n\n".join(sections) + "\n"


def _table(*rows):
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
    return "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])


def _counts(runs):
    header = ("Run on", "Dtype", "Shapes", "Samples, at most", *map(str.capitalize, VERDICTS))
    rows = [
        (*run, max(each["samples"] for each in outcomes.values()), *(count[v] for v in VERDICTS))
        for run, outcomes in sorted(runs.items())
        for count in [Counter(each["verdict"] for each in outcomes.values())]
    ]
    return "## Counts\n\n" + _table(header, *rows)


def _converting(runs):
    fixed = [runs[run] for run in sorted(runs) if run[1:] == ("float32", "fixed")]
    verdicts = {entry: {run[entry]["verdict"] for run in fixed} for entry in sorted(fixed[0])}
    names = [f"`{name}`" for name in verdicts if verdicts[name] - {"no samples"} == {"converts"}]
    return "## Entries that convert in float32\n\n" + textwrap.fill(", ".join(names), 120)


def _others(runs):
    causes = defaultdict(lambda: defaultdict(set))
    for (_, dtype, shapes), outcomes in runs.items():
        for entry, outcome in outcomes.items():
            if outcome["verdict"] not in ("converts", "constant", "no samples"):
                causes[_cause(outcome)][entry].add((dtype, shapes))
    rows = [
        (cause, ", ".join(_named(entry, entries[entry]) for entry in sorted(entries)))
        for cause, entries in sorted(causes.items())
    ]
    return (
        "## What does not convert\n\n"
        "Brackets name the runs that an entry is listed for, unless float32 with fixed shapes is "
        "one.\n\n" + _table(("Verdict and first reason", "Entries"), *rows)
    )


def _named(entry, runs):
    if ("float32", "fixed") in runs:
        return f"`{entry}`"
    where = {dtype if (dtype, "fixed") in runs else "dynamic" for dtype, _ in runs}
    return f"`{entry}` ({', '.join(sorted(where))})"


def _cause(outcome):
    verdict, reason = outcome["verdict"], outcome["reasons"][0]
    if verdict == "refused":
        is_range = "cannot be served whole" in reason
        reason = (
            "its range cannot be served whole"
            if is_range
            else "PyTorch cannot export it, or fails at a size in its range"
        )
    elif verdict == "falls back":
        # Less the ops' names, sizes and TensorRT's own words, so that like reasons meet.
        reason = re.sub(r"^\S+: (it needs \S+ and )?", "", reason).split(": ")[0]
        reason = re.sub(r"(?<=holds only where).*", " the sizes meet a condition", reason)
    return f"{verdict.capitalize()}: {reason}".replace("|", "\\|")


def _peers():
    rows = [(f"`{op}`", reason) for op, reason in LEFT_OUT.items()]
    return (
        f"## The peers' ops\n\nOf the {len(PEERS_OPS)} ATen ops that Poros or Torch-TensorRT "
        "converts, all but these convert.\n\n" + _table(("Op", "Reason"), *rows)
    )
