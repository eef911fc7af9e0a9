"""Compiles side by side, a process for each row, and then measures one row at a time."""

import collections
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
from pathlib import Path

import torch

ROUNDS, ROUND_SECONDS, KEPT_OUTPUTS = 5, 0.03, 4
_CACHES = (
    "POROS_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "TMPDIR",
)
# No contender's imports are timed, so nor are those that PyTorch puts off until its first export.
_PRELOADED = ["benchmarks.models", "torch.export._trace", "transformers.models.bert.modeling_bert"]


def wave(jobs, caches, limit):
    """Runs generators that yield once when set up and once when compiled, then return a result.

    `jobs` maps a name to a generator function and its arguments. A name has caches of its own.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    names, width, results = list(jobs), os.cpu_count(), {}
    for start in range(0, len(names), width):
        workers = {}
        for name in names[start : start + width]:
            ours, theirs = context.Pipe()
            folder = Path(caches, name.replace("/", "-").replace(" ", "-"))
            process = context.Process(target=_work, args=(theirs, folder, *jobs[name]))
            process.start()
            theirs.close()
            workers[name] = process, ours
        for _ in ("set up", "compiled"):
            _advance(workers, list(workers), results, limit)
        for name in list(workers):
            _advance(workers, [name], results, limit)
    return results


def _advance(workers, names, results, limit):
    for name in names:
        workers[name][1].send(None)
    deadline = time.monotonic() + limit
    for name in names:
        process, pipe = workers[name]
        try:
            is_in_time = pipe.poll(max(deadline - time.monotonic(), 0))
            answer = pipe.recv() if is_in_time else {"error": f"it takes over {limit} s"}
        except EOFError:
            answer = {"error": "its process died"}
        if answer is not None:
            results[name] = answer
            process.kill()
            process.join()
            del workers[name]


def _work(pipe, folder, function, args):
    for variable in _CACHES:
        (folder / variable).mkdir(parents=True, exist_ok=True)
        os.environ[variable] = str(folder / variable)
    tempfile.tempdir = None
    steps = function(*args)
    while pipe.recv() is None:
        try:
            with torch.no_grad():
                pipe.send(next(steps))
        except StopIteration as end:
            pipe.send(end.value)
        except Exception as error:
            traceback.print_exc()
            pipe.send({"error": f"{type(error).__name__}: {str(error)[:200]}"})


def milliseconds(call, inputs):
    """The whole Python call, back to back, on rotating inputs, with the last outputs kept."""
    kept = collections.deque(maxlen=KEPT_OUTPUTS)

    def one_round(calls):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for index in range(calls):
            kept.append(call(*inputs[index % len(inputs)]))
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    one_round(5)
    calls = max(round(ROUND_SECONDS / one_round(4)), 4)
    calls += -calls % len(inputs)  # Their shapes may differ.
    return statistics.median(one_round(calls) for _ in range(ROUNDS)) * 1e3


def relative_l2(call, inputs, expected):
    """Read after every call has been made, so that an overwritten output shows."""
    results = [call(*each) for each in inputs]
    return max(
        float((y.float() - e).norm() / e.norm()) for y, e in zip(results, expected, strict=False)
    )
