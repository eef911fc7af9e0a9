"""Runs OpInfo entries and counts their verdicts."""

import multiprocessing
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from poros_py.errors import PorosError
from poros_py.graph.types import dtype_name
from poros_py.testing.opinfo.cases import entry_names
from poros_py.testing.opinfo.running import Outcome, Verdict, run_entry, suite_options

DTYPES = ("float32", "float16", "int64", "bool")
SECONDS_PER_ENTRY = 600


def main(
    entries: Annotated[list[str] | None, typer.Argument(help="Default: all 423.")] = None,
    dtype: Annotated[list[str] | None, typer.Option(help="Default: float32.")] = None,
    dynamic: Annotated[bool, typer.Option("--dynamic", help="Give shapes ranges.")] = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Four dtypes, with fixed and with dynamic shapes.")
    ] = False,
    samples: Annotated[int | None, typer.Option(help="An entry. Default: all.")] = None,
    jobs: Annotated[int, typer.Option(help="Processes.")] = 1,
    results: Annotated[Path | None, typer.Option(help="Append each outcome as JSON.")] = None,
) -> None:
    """Compile OpInfo samples and compare them with PyTorch. Fails if any is wrong or raises."""
    dtypes = [getattr(torch, name) for name in dtype or (DTYPES if everything else DTYPES[:1])]
    tasks = [
        (entry, each, is_dynamic, samples)
        for is_dynamic in ((False, True) if everything else (dynamic,))
        for each in dtypes
        for entry in entries or entry_names()
    ]
    counts: dict[str, Counter[Verdict]] = {}
    for outcome in _outcomes(tasks, jobs):
        run = f"{outcome.dtype}{', dynamic' * outcome.dynamic}"
        counts.setdefault(run, Counter())[outcome.verdict] += 1
        if outcome.verdict > Verdict.CONVERTS:
            reasons = "".join(f"\n    {reason[:600]}" for reason in outcome.reasons[:3])
            print(f"{outcome.entry} ({run}): {outcome.verdict}{reasons}", flush=True)
        if results is not None:
            with results.open("a", encoding="utf-8") as file:
                print(outcome.to_json(), file=file)
    for run, verdicts in counts.items():
        print(f"{run}: " + ", ".join(f"{verdicts[each]} {each}" for each in sorted(verdicts)))
    raise typer.Exit(any(max(verdicts) >= Verdict.RAISES for verdicts in counts.values()))


def _outcomes(tasks: Sequence[Any], jobs: int) -> Iterator[Outcome]:
    if jobs == 1:
        yield from (run_entry(*task) for task in tasks)
        return
    with multiprocessing.get_context("spawn").Pool(jobs, torch.set_num_threads, (1,)) as pool:
        pending = [pool.apply_async(run_entry, task) for task in tasks]
        for (entry, dtype, dynamic, _), result in zip(tasks, pending, strict=True):
            try:
                yield result.get(SECONDS_PER_ENTRY)
            except (multiprocessing.TimeoutError, RuntimeError) as error:
                reason = f"its process failed or hung: {error!r}"
                executor = suite_options().executor
                yield Outcome(
                    entry, dtype_name(dtype), dynamic, executor, 0, Verdict.RAISES, [reason]
                )


if __name__ == "__main__":
    try:
        typer.run(main)
    except PorosError as error:
        raise SystemExit(str(error)) from None
