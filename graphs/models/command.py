"""Compiles other people's models, judges them against eager, and writes the page of them.

A run goes on from the results that its folder holds. Shards merge by sharing that folder, or by
copying their files into one. It exits with 1 if a model is wrong, raises or crashes.
"""

import argparse
import fnmatch
import functools
import gc
import importlib.metadata
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import platformdirs
import torch

import poros_py as poros
from graphs.models import catalogue, page, processes, results
from graphs.models.case import SIZES
from graphs.models.judging import progress_of
from graphs.models.results import FAULTS, Verdict
from poros_py.builder.workers import end_idle_workers
from poros_py.network.binding import trt


def _shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise argparse.ArgumentTypeError(f"{text!r} is no shard; give one from 1/N to N/N")
    return int(index), int(count)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m graphs.models", description=__doc__)
    add, folder = parser.add_argument, platformdirs.user_state_path("poros_py") / "sweep"
    add("models", nargs="*", default=["*"], help="patterns, such as 'timm/*' (default: all)")
    add("--results", type=Path, default=folder, help="their folder (default: %(default)s)")
    add("--shard", type=_shard, default=(1, 1), metavar="I/N", help="run this part of the models")
    add("--executor", choices=("gpu", "simulator"), help="default: the GPU if there is one")
    add("--gpus", type=lambda text: text.split(","), metavar="0,1", help="default: all visible")
    add("--jobs", type=_positive, default=1, help="processes at once, on each GPU (default: 1)")
    add("--seconds", type=_positive, default=120, help="CPU time for each stage (default: 120)")
    add("--no-ladder", action="store_true", help="compile with ladder=False, in half the time")
    add("--again", action="append", default=[], choices=["all", *map(str, Verdict)],
        help="run the models with this verdict again; may be repeated")  # fmt: skip
    add("--page", type=Path, metavar="FILE", help="write the page of all results there")
    add("--merge", action="store_true", help="run nothing; only sum up the results")
    return parser


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    given = parser.parse_args(arguments)
    if given.executor == "gpu" and not given.merge and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; use --executor simulator")
    if given.page and not given.page.parent.is_dir():
        parser.error(f"{given.page.parent} is no folder, so the page cannot be written there")
    try:
        names = catalogue.all_names()
        given.results.mkdir(parents=True, exist_ok=True)
        results.read(given.results)
    except ModuleNotFoundError as error:
        parser.error(f"the sweep needs {error.name}; install it, or run `make sweep`")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for missing in sorted({*catalogue.LIBRARIES} - {*catalogue.installed()}):
        print(f"{missing} is not installed, so its models are left out", file=sys.stderr)
    for pattern in given.models:
        if not fnmatch.filter(names, pattern):
            parser.error(f"no model matches {pattern!r}; names are like 'transformers/bert'")
    matching = {name for pattern in given.models for name in fnmatch.filter(names, pattern)}
    chosen = catalogue.shard([name for name in names if name in matching], *given.shard)
    if not given.merge:
        _run(chosen, given)
    known = results.read(given.results).values()
    if not known:
        parser.error(f"{given.results} holds no results; run the sweep first")
    if given.page:
        given.page.write_text(page.render(names, known), encoding="utf-8")
    ours = [x for x in known if x.model in chosen and given.executor in (None, x.executor)]
    for (executor, verdict), count in Counter((x.executor, x.verdict) for x in ours).most_common():
        print(f"{count} of {len(chosen)} on the {executor}: {verdict}")
    return int(any(each.verdict in FAULTS for each in ours))


def _run(chosen: list[str], given: argparse.Namespace) -> None:
    executor = given.executor or ("gpu" if torch.cuda.is_available() else "simulator")
    done = {
        model
        for (model, where), outcome in results.read(given.results).items()
        if where == executor and not {"all", outcome.verdict} & set(given.again)
    }
    if not (left := [name for name in chosen if name not in done]):
        return
    slots = (given.gpus or _visible_gpus() if executor == "gpu" else [None]) * given.jobs
    file = given.results / "{}-{}-of-{}.jsonl".format(executor, *given.shard)
    judge = functools.partial(progress_of, executor=executor, ladder=not given.no_ladder)
    sizes = SIZES + ", with `ladder=False`" * given.no_ladder
    versions, revision = _versions(), _revision()
    _warm_up()
    for count, outcome in enumerate(processes.outcomes(left, judge, slots, given.seconds), 1):
        outcome.executor, outcome.finished = executor, time.time()
        outcome.versions, outcome.revision, outcome.sizes = versions, revision, sizes
        results.append(file, outcome)
        reason = outcome.refusal or next(iter(outcome.reasons), "")
        took = f" ({outcome.seconds} s)" if outcome.seconds else ""
        line = f"{count}/{len(left)} {outcome.model}{took}: {outcome.verdict}"
        print(line, reason[:200], flush=True)


def _warm_up() -> None:
    """Loads what the first compile of each process would. CUDA does not survive a fork."""
    torch.set_num_threads(1)
    if not torch.cuda.is_available():
        rows = poros.Input(min=(1, 4), max=(4, 4))
        poros.compile(torch.nn.Linear(4, 4), (rows,), cache=False)
        end_idle_workers()
    gc.freeze()


def _visible_gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",") if listed else [str(n) for n in range(torch.cuda.device_count())]


def _versions() -> str:
    packages = (f"{x} {importlib.metadata.version(x)}" for x in ("torch", *catalogue.installed()))
    return ", ".join([*packages, f"{trt.__name__} {trt.__version__}"])


def _revision() -> str:
    """Empty outside a git checkout."""
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""
