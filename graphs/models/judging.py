"""Compiles one model and judges the result against eager."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import poros_py as poros
from graphs.models.case import JUDGED, MAX, MIN, OPT, Case, call
from graphs.models.catalogue import NotConstructed, construct
from graphs.models.comparing import difference
from graphs.models.results import Outcome, Stage, Verdict


def _cpu_seconds() -> float:
    """Of this process and of its children that have ended."""
    return sum(os.times()[:4])


def progress_of(name: str, executor: str, ladder: bool = True) -> Iterator[Stage | Outcome]:
    """Each stage as it begins, and the outcome so far as it changes."""
    yield Stage.CONSTRUCT
    try:
        case = construct(name)
    except NotConstructed as error:
        yield Outcome(name, Verdict.NOT_CONSTRUCTED, [str(error)])
    else:
        yield from judge(name, case, executor, ladder)


def judge(name: str, case: Case, executor: str, ladder: bool = True) -> Iterator[Stage | Outcome]:
    """Tries `compile`, and what its error advises where it refuses the model or a call."""
    if executor == "gpu":
        case = dataclasses.replace(case, model=case.model.cuda(), device="cuda")
    # Eager goes first, so that a model which the compiler has changed is no oracle.
    calls = [(arguments, call(case.model, arguments)) for arguments in map(case.at, JUDGED)]
    outcome = Outcome(name, Verdict.REFUSED, note=case.note)
    compiled, sizes = functools.partial(_compiled, ladder=ladder), case.image_sizes()
    for stage, attempt, grade in (
        (Stage.COMPILE, compiled, _grade_compiled),
        (Stage.CONSTANTS, functools.partial(compiled, constants=sizes), _grade_compiled),
        (Stage.OPTIMIZE, _optimized, _grade_optimized),
    ):
        if stage is Stage.CONSTANTS and not sizes:
            continue
        yield stage
        began = _cpu_seconds()
        try:
            fast = attempt(case, executor)
            differences = [difference(call(fast, given), expected) for given, expected in calls]
        except poros.PorosError as error:
            if stage is Stage.OPTIMIZE:
                outcome.reasons = [_line(error)]
            else:
                outcome.refusal = _line(error)
                outcome.refusal_seconds = max(outcome.refusal_seconds, _cpu_seconds() - began)
            yield outcome
            continue
        grade(outcome, fast, case)
        outcome.has_constants = stage is Stage.CONSTANTS
        if wrong := next(filter(None, differences), ""):
            outcome.verdict, outcome.reasons = Verdict.WRONG, [f"in {stage}, {wrong}"]
        yield outcome
        return


def _compiled(case: Case, executor: str, ladder: bool, constants: Sequence[str] = ()) -> Any:
    inputs = case.inputs(constants)
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, None)
    return poros.compile(
        case.model, args, kwargs=kwargs, executor=executor, ladder=ladder, cache=False
    )


def _grade_compiled(outcome: Outcome, fast: Any, case: Case) -> None:
    fallbacks = fast.report.fallbacks
    outcome.verdict = Verdict.FALLS_BACK if fallbacks else Verdict.COMPILES
    if not fast.report.engines:
        outcome.verdict = Verdict.NO_ENGINE
    outcome.reasons = list(dict.fromkeys(f"{each.op}: {each.reason}" for each in fallbacks))
    outcome.sources = list(dict.fromkeys(each.source for each in fallbacks))


def _optimized(case: Case, executor: str) -> Any:
    shown = [case.at(size) for size in (OPT, MIN, MAX)]

    def run(model: Any) -> list[Any]:
        return [call(model, arguments) for arguments in shown]

    return poros.optimize(case.model, run, executor=executor, cache=False)


def _grade_optimized(outcome: Outcome, fast: Any, case: Case) -> None:
    """Only the parts that served the judged calls count."""
    report = fast.poros.report
    used = {part.module for part in report.parts if part.calls and part.report.engines}
    weights = {x for name in used for x in case.model.get_submodule(name).parameters()}
    outcome.verdict = Verdict.OPTIMIZES if used else Verdict.NO_ENGINE
    outcome.share = _size(weights) / max(_size(case.model.parameters()), 1)
    left = (*report.misses, *report.in_pytorch)
    outcome.reasons = list(dict.fromkeys(_line(each.reason) for each in left))


def _size(weights: Iterable[Any]) -> int:
    return sum(each.numel() for each in weights)


def _line(error: Exception | str) -> str:
    return " ".join(str(error).split())
