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

import torch

from graphs.models.judging import cpu_seconds
from graphs.models.results import Outcome, Stage, Verdict
from poros_py.builder.workers import end_idle_workers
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
        self.gpu, self._seconds, self._began = gpu, seconds, time.monotonic()
        self._stage, self._latest = Stage.CONSTRUCT, Outcome(model, Verdict.CRASHES)
        self.pipe, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=_child, args=(judge, model, gpu, seconds, theirs))
        self._process.start()
        theirs.close()

    def outcome(self) -> Outcome | None:
        """None while the process runs."""
        try:
            while self.pipe.poll():
                match self.pipe.recv():
                    case Stage() as stage:
                        self._stage, self._began = stage, time.monotonic()
                    case Outcome() as outcome:
                        self._latest = outcome
                    case Exception() as error:
                        self._latest = self._cut_short(Verdict.RAISES, str(error))
                    case seconds:
                        self.end()
                        return dataclasses.replace(self._latest, seconds=round(seconds, 1))
        except EOFError:
            return self._death()
        if time.monotonic() - self._began < (allowed := WALL_PER_CPU_SECOND * self._seconds):
            return None
        self.end()
        return self._cut_short(Verdict.TIMES_OUT, f"no end in {allowed} s")

    def end(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()

    def _death(self) -> Outcome:
        self._process.join()
        self.pipe.close()
        code = self._process.exitcode
        if code == -signal.SIGXCPU:
            return self._cut_short(Verdict.TIMES_OUT, f"over {self._seconds} s of CPU time")
        cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        return self._cut_short(Verdict.CRASHES, f"its process ended with {cause}")

    def _cut_short(self, verdict: Verdict, reason: str) -> Outcome:
        if self._stage is Stage.CONSTRUCT:
            verdict = Verdict.NOT_CONSTRUCTED
        reasons = [f"in {self._stage}, {reason}"]
        return dataclasses.replace(self._latest, verdict=verdict, reasons=reasons)


def _child(judge: Judge, model: str, gpu: str | None, seconds: int, pipe: Connection) -> None:
    """Sends what `judge` yields, any error, and last the CPU time that it took."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(2)
    faulthandler.register(signal.SIGXCPU, 2, chain=True)
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    torch.set_num_threads(1)  # Remakes PyTorch's thread pool, which threads would race to do.
    warnings.simplefilter("ignore")
    try:
        for step in judge(model):
            if isinstance(step, Stage):
                limit = round(time.process_time()) + seconds
                resource.setrlimit(resource.RLIMIT_CPU, (limit, resource.RLIM_INFINITY))
            pipe.send(step)
    except Exception as error:
        traceback.print_exc()
        pipe.send(Exception(f"{type(error).__name__}: {first_line(error)}"))
    end_idle_workers()
    pipe.send(cpu_seconds())
