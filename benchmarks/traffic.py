"""Calls whose shapes vary: against a static engine and the peers, and what the ladder costs."""

import contextlib
import gc
import random
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import torch

import poros_py as poros
from benchmarks.contenders import CONTENDERS, Ranged
from benchmarks.jobs import clock
from benchmarks.models import make_inputs, make_model
from benchmarks.timing import milliseconds, relative_l2

NAMES = ("ResNet-50", "BERT-base")
MEAN_BATCH, MEAN_LENGTH, MAX_BATCH, MAX_LENGTH, RUNG = 8, 68, 32, 256, 4
SHAPES, MEMORY_CALLS = 48, 1000
OURS = {"poros_py": {}, "poros_py, warmed up": {}, "poros_py, no ladder": {"ladder": False}}


def inputs_at(name, batch, length=MEAN_LENGTH):
    return make_inputs(name, batch, length=length)


def traffic_of(name):
    draw = random.Random(0).randint
    return [inputs_at(name, draw(1, 16), draw(8, 128)) for _ in range(SHAPES)]


def ranged(name):
    axes = {0: ("batch", MAX_BATCH)} | ({1: ("length", MAX_LENGTH)} if "BERT" in name else {})
    return Ranged(inputs_at(name, MEAN_BATCH), axes)


def _traffic(call, model, traffic):
    with torch.backends.cudnn.flags(enabled=False):
        expected = [model(*each).float() for each in traffic[:2]]
    for _ in range(5):
        for each in traffic:
            call(*each)
    return {"ms": milliseconds(call, traffic), "error": relative_l2(call, traffic, expected)}


def static(name, batch):
    model, inputs = make_model(name), [inputs_at(name, batch) for _ in range(4)]
    compiled = poros.compile(model, inputs[0])
    yield
    return {"ms": milliseconds(compiled, inputs)}


def peer(name, kind):
    contender, model, traffic = CONTENDERS[kind](), make_model(name), traffic_of(name)
    compiled = contender.compile_ranged(model, ranged(name))
    for each in traffic:
        compiled(*each)
    yield
    plain, *others = contender.modes
    found = [_traffic(contender.enter(plain, compiled), model, traffic)]
    for mode in others:
        with contextlib.suppress(RuntimeError):  # Torch-TensorRT cannot record a graph of BERT.
            found.append(_traffic(contender.enter(mode, compiled), model, traffic))
    return min(found, key=lambda each: each["ms"])


def ours(name, kind, path):
    model, traffic = make_model(name), traffic_of(name)
    start, held = clock(), torch.cuda.memory_allocated()
    compiled = poros.compile(model, ranged(name).as_inputs(), **OURS[kind])
    if "warmed" in kind:
        compiled.warm_up(traffic)
    result = {"seconds": clock() - start}
    compiled.save(path)
    gc.collect()
    result["file_mb"] = path.stat().st_size / 2**20
    result["graph_mb"] = (torch.cuda.memory_allocated() - held) / 2**20
    for each in traffic:
        compiled(*each)
    yield
    for key, batch in (("opt_ms", MEAN_BATCH), ("rung_ms", RUNG)):
        result[key] = milliseconds(compiled, [inputs_at(name, batch) for _ in range(4)])
    return result | _traffic(compiled, model, traffic)


def from_file(name, path):
    """The first call at each batch size, and the host's memory over many more."""
    inputs = [inputs_at(name, batch) for batch in range(1, MAX_BATCH + 1)]
    compiled = poros.load(path)
    compiled(*inputs[MEAN_BATCH - 2])  # PyTorch loads the kernels that pad.
    yield
    before, times = _resident_mb(), []
    for index in range(MEMORY_CALLS):
        start = time.perf_counter()
        compiled(*inputs[index % len(inputs)])
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3)
    slowest, typical = max(times), statistics.median(times)
    return {"slowest_ms": slowest, "ms": typical, "host_growth": _resident_mb() / before - 1}


def _resident_mb():
    return psutil.Process().memory_info().rss / 2**20


def measure(only):
    with tempfile.TemporaryDirectory() as folder:
        compiling, loading = {}, {}
        for name in (each for each in NAMES if only in each):
            compiling[f"{name}: static"] = static, (name, MEAN_BATCH)
            compiling[f"{name}: static at a rung"] = static, (name, RUNG)
            for kind in list(CONTENDERS)[1:]:
                compiling[f"{name}: {kind}"] = peer, (name, kind)
            for kind in OURS:
                path = Path(folder, f"{name}, {kind}.poros")
                compiling[f"{name}: {kind}"] = ours, (name, kind, path)
                if "no ladder" not in kind:  # Which would stall at each batch size.
                    loading[f"{name}: {kind}, loaded"] = from_file, (name, path)
        return (yield compiling) | (yield loading)
