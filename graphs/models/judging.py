"""Compiles one model and judges the result against eager."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

import poros_py as poros
from graphs.models.case import JUDGED, Case, call
from graphs.models.catalogue import NotConstructed, construct
from graphs.models.comparing import difference
from graphs.models.results import Outcome, Stage, Verdict
from poros_py.graph.torch_private import true_float32


def cpu_seconds() -> float:
    """Of this process and of its children that have ended."""
    return sum(os.times()[:4])


def progress_of(name: str, executor: str) -> Iterator[Stage | Outcome]:
    """Each stage as it begins, and the outcome so far as it changes."""
    yield Stage.CONSTRUCT
    try:
        case = construct(name)
    except NotConstructed as error:
        yield Outcome(name, Verdict.NOT_CONSTRUCTED, [str(error)])
        return
    with true_float32():
        yield from judge(name, case, executor)


def judge(name: str, case: Case, executor: str) -> Iterator[Stage | Outcome]:
    """Tries `compile`, and `optimize` where that refuses the model or a call in its range."""
    if executor == "gpu":
        case = dataclasses.replace(case, model=case.model.cuda(), device="cuda")
    # Eager goes first, so that a model which the compiler has changed is no oracle.
    calls = [(arguments, call(case.model, arguments)) for arguments in map(case.at, JUDGED)]
    outcome, began = Outcome(name, Verdict.REFUSED, note=case.note), cpu_seconds()
    for stage, attempt in ((Stage.COMPILE, _compiled), (Stage.OPTIMIZE, _optimized)):
        yield stage
        try:
            fast, grade = attempt(case, executor)
            differences = [difference(call(fast, given), expected) for given, expected in calls]
        except poros.PorosError as error:
            if stage is Stage.COMPILE:
                outcome.refusal, outcome.refusal_seconds = _line(error), cpu_seconds() - began
            else:
                outcome.reasons = [_line(error)]
            yield outcome
            continue
        outcome.verdict, outcome.reasons = grade()
        if wrong := next(filter(None, differences), ""):
            outcome.verdict, outcome.reasons = Verdict.WRONG, [f"in {stage}, {wrong}"]
        yield outcome
        return


Grade = Callable[[], tuple[Verdict, list[str]]]
"""The verdict on a model whose results were right, with its reasons."""


def _compiled(case: Case, executor: str) -> tuple[Any, Grade]:
    inputs = case.inputs()
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, None)
    fast = poros.compile(case.model, args, kwargs=kwargs, executor=executor, cache=False)

    def grade() -> tuple[Verdict, list[str]]:
        reasons = list(dict.fromkeys(f"{x.op}: {x.reason}" for x in fast.report.fallbacks))
        if not fast.report.engines:
            return Verdict.NO_ENGINE, reasons
        return Verdict.FALLS_BACK if reasons else Verdict.COMPILES, reasons

    return fast, grade


def _optimized(case: Case, executor: str) -> tuple[Any, Grade]:
    raise poros.PorosError("poros.optimize was not tried")


def _line(error: Exception) -> str:
    return " ".join(str(error).split())
