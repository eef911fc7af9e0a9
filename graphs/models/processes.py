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
MEMORY_SHARE = 0.7
"""Of the machine's memory, what the processes may hold together. Each gets an equal part."""

Judge = Callable[[str], Iterable[Stage | Outcome]]


def outcomes(
    models: Iterable[str], judge: Judge, slots: Sequence[str | None], seconds: int
) -> Iterator[Outcome]:
    """Each model's outcome, as they end. A slot runs one process at a time, on the GPU it names."""
    waiting, free, running = list(models), list(slots), list[_Process]()
    memory = MEMORY_SHARE * os.sysconf("SC_PHYS_PAGES") * resource.getpagesize() / len(slots)
    try:
        while waiting or running:
            while waiting and free:
                running.append(_Process(judge, waiting.pop(0), free.pop(0), seconds, memory))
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

    def __init__(
        self, judge: Judge, model: str, gpu: str | None, seconds: int, memory: float
    ) -> None:
        context = multiprocessing.get_context("fork")
        self.gpu, self._seconds, self._memory = gpu, seconds, memory
        self._stage, self._latest = Stage.CONSTRUCT, Outcome(model, Verdict.CRASHES)
        self._used, self._began = 0.0, (time.monotonic(), 0.0)
        self.pipe, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=_child, args=(judge, model, gpu, theirs))
        self._process.start()
        theirs.close()

    def outcome(self) -> Outcome | None:
        """None while the process runs."""
        seconds, resident = _usage(self._process.pid)
        self._used = max(self._used, seconds)
        if outcome := self._told() or self._past_a_limit(resident):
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

    def _past_a_limit(self, resident: int) -> Outcome | None:
        verdict = Verdict.TIMES_OUT
        if resident > self._memory:
            verdict, reason = Verdict.OUT_OF_MEMORY, f"over {self._memory / 2**30:.1f} GiB"
        elif self._used - self._began[1] > self._seconds:
            reason = f"over {self._seconds} s of CPU time"
        elif time.monotonic() - self._began[0] > (allowed := WALL_PER_CPU_SECOND * self._seconds):
            reason = f"no end in {allowed} s"
        else:
            return None
        os.kill(self._process.pid, signal.SIGABRT)  # It prints where it was.
        self._process.join(timeout=5)
        return self._cut_short(verdict, reason)

    def _cut_short(self, verdict: Verdict, reason: str) -> Outcome:
        if self._stage is Stage.CONSTRUCT:
            verdict = Verdict.NOT_CONSTRUCTED
        reasons = [f"in {self._stage}, {reason}"]
        return dataclasses.replace(self._latest, verdict=verdict, reasons=reasons)


def _usage(pid: int) -> tuple[float, int]:
    """The CPU seconds and resident bytes of a process and all under it, such as the builder's."""
    try:
        stat = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        listed = [each.read_text() for each in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:
        return 0.0, 0
    seconds = sum(map(int, stat[11:15])) / os.sysconf("SC_CLK_TCK")  # With children that ended.
    children = [_usage(int(child)) for child in " ".join(listed).split()]
    times, sizes = zip((seconds, int(stat[21]) * resource.getpagesize()), *children, strict=True)
    return sum(times), sum(sizes)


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
