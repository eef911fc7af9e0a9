"""Compiles side by side, a process for each job, and pauses the others while one is timed."""

import contextlib
import json
import multiprocessing
import os
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import psutil
import torch

_CACHES = (
    "POROS_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "TMPDIR",
)
# No contender's imports are timed, so nor are those that PyTorch puts off until its first export.
PRELOADED = ["benchmarks.models", "torch.export._trace", "transformers.models.bert.modeling_bert"]
_paused = None


def clock():
    """Seconds, less those for which jobs were paused."""
    return time.monotonic() - _paused.value


def together(parts, run):
    """Each part's name and result, as it ends. The parts' jobs share the cores, round by round.

    A part is a generator that yields the jobs of a round, and is sent their results.
    """
    answers = dict.fromkeys(parts)
    while answers:
        asked = {}
        for part, answer in answers.items():
            try:
                asked[part] = parts[part].send(answer)
            except StopIteration as end:
                yield part, end.value
        results = run({name: job for jobs in asked.values() for name, job in jobs.items()})
        answers = {part: {name: results[name] for name in jobs} for part, jobs in asked.items()}


def run(jobs, caches, limit, width):
    """Runs generators that return a result, and yield if what follows needs the machine alone.

    `jobs` maps a name to a generator function and its arguments. A name has caches of its own.
    """
    global _paused
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    _paused = context.RawValue("d")
    waiting, running, results = list(jobs), {}, {}
    while waiting or running:
        while waiting and len(running) < width:
            name, (ours, theirs) = waiting.pop(0), context.Pipe()
            folder = Path(caches, name.replace("/", "-").replace(" ", "-"))
            process = context.Process(target=_work, args=(theirs, _paused, folder, *jobs[name]))
            process.start()
            theirs.close()
            running[ours] = name, process, clock() + limit
        oldest = next(iter(running))
        pipe = next(iter(wait(running, max(running[oldest][2] - clock(), 0))), oldest)
        name, process, _ = running.pop(pipe)
        if (answer := _answer(pipe, 0, limit)) is None:
            with _pausing(other for _, other, _ in running.values()):
                pipe.send(None)
                answer = _answer(pipe, limit, limit)
        process.kill()
        process.join()
        results[name] = answer
        print(name, json.dumps(answer), flush=True)
    return {name: results[name] for name in jobs}


def _answer(pipe, seconds, limit):
    try:
        return pipe.recv() if pipe.poll(seconds) else {"error": f"it takes over {limit} s"}
    except EOFError:
        return {"error": "its process died"}


@contextlib.contextmanager
def _pausing(processes):
    stopped = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in (top := psutil.Process(process.pid), *top.children(recursive=True)):
                each.suspend()
                stopped.append(each)
    start = time.monotonic()
    try:
        yield
    finally:
        _paused.value += time.monotonic() - start
        for each in stopped:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.resume()


def _work(pipe, paused, folder, function, args):
    global _paused
    _paused = paused
    for variable in _CACHES:
        (folder / variable).mkdir(parents=True, exist_ok=True)
        os.environ[variable] = str(folder / variable)
    tempfile.tempdir = None
    try:
        with torch.no_grad():
            steps = function(*args)
            while True:
                pipe.send(next(steps))
                pipe.recv()
    except StopIteration as end:
        pipe.send(end.value)
    except Exception as error:
        traceback.print_exc()
        pipe.send({"error": f"{type(error).__name__}: {str(error)[:200]}"})
