"""Runs each model in a process of its own, forked from this one, which has the imports done."""

import dataclasses
import faulthandler
import multiprocessing
import os
import resource
import signal
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch

from graphs.models.results import Outcome, Stage, Verdict
from poros_py.errors import first_line

WALL_PER_CPU_SECOND = 40
"""Ends a process that hangs without computing. A busy machine should not."""

Judge = Callable[[str], Iterable[Stage | Outcome]]


def outcomes(
    models: Iterable[str], judge: Judge, slots: Sequence[str | None], seconds: int
) -> Iterator[Outcome]:
    """Each model's outcome, as they end. A slot runs one process at a time, on the GPU it names."""
    waiting, free, running = list(models), list(slots), list[_Process]()
    try:
        while waiting or running:
            while waiting and free:
                running.append(_Process(judge, waiting.pop(0), free.pop(0), seconds))
            wait([each.pipe for each in running], timeout=0.5)
            for each in list(running):
                if outcome := each.outcome():
                    running.remove(each)
                    free.append(each.gpu)
                    yield outcome
    finally:
        for each in running:
            each.end()


class _Process:
    """One model's process, and what it has told so far. Each stage may take `seconds`."""

    def __init__(self, judge: Judge, model: str, gpu: str | None, seconds: int) -> None:
        context = multiprocessing.get_context("fork")
        self.gpu, self._seconds = gpu, seconds
        self._stage, self._latest = Stage.CONSTRUCT, Outcome(model, Verdict.CRASHES)
        self._used, self._began = 0.0, (time.monotonic(), 0.0)
        self.pipe, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=_child, args=(judge, model, gpu, theirs))
        self._process.start()
        theirs.close()

    def outcome(self) -> Outcome | None:
        """None while the process runs."""
        self._used = max(self._used, _cpu_seconds(self._process.pid))
        if outcome := self._told() or self._overdue():
            self.end()
            outcome.seconds = round(self._used, 1)
        return outcome

    def end(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()

    def _told(self) -> Outcome | None:
        try:
            while self.pipe.poll():
                match self.pipe.recv():
                    case Stage() as stage:
                        self._stage, self._began = stage, (time.monotonic(), self._used)
                    case Outcome() as outcome:
                        self._latest = outcome
                    case Exception() as error:
                        return self._cut_short(Verdict.RAISES, str(error))
                    case None:
                        return self._latest
        except EOFError:
            self._process.join()
            code = self._process.exitcode
            cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            return self._cut_short(Verdict.CRASHES, f"its process ended with {cause}")
        return None

    def _overdue(self) -> Outcome | None:
        if self._used - self._began[1] > self._seconds:
            reason = f"over {self._seconds} s of CPU time"
        elif time.monotonic() - self._began[0] > (allowed := WALL_PER_CPU_SECOND * self._seconds):
            reason = f"no end in {allowed} s"
        else:
            return None
        os.kill(self._process.pid, signal.SIGABRT)  # It prints where it was.
        self._process.join(timeout=5)
        return self._cut_short(Verdict.TIMES_OUT, reason)

    def _cut_short(self, verdict: Verdict, reason: str) -> Outcome:
        if self._stage is Stage.CONSTRUCT:
            verdict = Verdict.NOT_CONSTRUCTED
        reasons = [f"in {self._stage}, {reason}"]
        return dataclasses.replace(self._latest, verdict=verdict, reasons=reasons)


def _cpu_seconds(pid: int) -> float:
    """Of a process and all under it, such as the builder's workers, whether they run or ended."""
    try:
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
        listed = [each.read_text() for each in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:
        return 0.0
    children = map(int, " ".join(listed).split())
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") + sum(map(_cpu_seconds, children))


def _child(judge: Judge, model: str, gpu: str | None, pipe: Connection) -> None:
    """Sends what `judge` yields, and then None or the error that ended it."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(2)
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    torch.set_num_threads(1)  # Remakes PyTorch's thread pool, which threads would race to do.
    warnings.simplefilter("ignore")
    try:
        for step in judge(model):
            pipe.send(step)
        pipe.send(None)
    except Exception as error:
        traceback.print_exc()
        pipe.send(Exception(f"{type(error).__name__}: {first_line(error)}"))
