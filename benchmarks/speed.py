"""Latency, compile time and memory against the peers, as JSON, the docs' tables and a chart.

python -m benchmarks.speed [--part generation|traffic|peers|own|page ...] [--only WORD]
"""

import argparse
import copy
import functools
import gc
import json
import os
import tempfile
from pathlib import Path

import torch

from benchmarks import generation, own, page, traffic
from benchmarks.contenders import CONTENDERS
from benchmarks.jobs import clock, run, together
from benchmarks.models import MODELS, make_inputs, make_model
from benchmarks.timing import milliseconds, relative_l2

ROTATION = 4


def contend(kind, name, batch, is_cold):
    contender, model = CONTENDERS[kind](), make_model(name)
    inputs = [make_inputs(name, batch) for _ in range(ROTATION)]
    torch.cuda.synchronize()
    start = clock()
    compiled = contender.compile(model, inputs[0])
    compiled(*inputs[0])
    torch.cuda.synchronize()
    result = {"seconds": clock() - start}
    if not is_cold:
        return result
    with torch.backends.cudnn.flags(enabled=False):
        exact = copy.deepcopy(model).float()
        expected = [
            exact(*(x.float() if x.is_floating_point() else x for x in xs)) for xs in inputs[:2]
        ]
    del exact
    for each in inputs:  # Some contenders record their graphs on a later call.
        compiled(*each)
    _release()
    yield
    if hasattr(compiled, "report"):
        result |= {"fallbacks": len(compiled.report.fallbacks + compiled.report.kept_in_float32)}
        result |= {"rewrites": compiled.report.rewrites}
    free = {}
    for mode in contender.modes:
        call = contender.enter(mode, compiled)
        result[mode] = {
            "ms": milliseconds(call, inputs),
            "error": relative_l2(call, inputs, expected),
        }
        free[mode] = torch.cuda.mem_get_info()[0]
    del call, compiled
    contender.leave()
    _release()
    for mode in contender.modes:
        result[mode]["mb"] = (torch.cuda.mem_get_info()[0] - free[mode]) / 2**20
    return result


def _release():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def against_peers(only):
    rows = {f"{name}, {batch}": (name, batch) for name, x in MODELS.items() for batch in x.batches}
    rows = {row: arguments for row, arguments in rows.items() if only in row + " "}
    results = {row: {kind: {} for kind in CONTENDERS} for row in rows}
    for phase, kinds in (("cold", CONTENDERS), ("warm", page.COMPILERS)):
        # A row's contenders are neighbours, so that they compile under the same load.
        pairs = [(row, kind) for row in rows for kind in kinds]
        jobs = {f"{row}: {x}": (contend, (x, *rows[row], phase == "cold")) for row, x in pairs}
        for (row, kind), result in zip(pairs, (yield jobs).values(), strict=True):
            results[row][kind][phase] = result
    return results


PARTS = {  # The longest jobs come first, so that no core waits for them at the end.
    "generation": generation.measure,
    "traffic": traffic.measure,
    "peers": against_peers,
    "own": own.measure,
}


def machine():
    from poros_py.network import trt

    return {
        "gpu": torch.cuda.get_device_name(),
        "cores": os.cpu_count(),
        "torch": torch.__version__,
        "tensorrt": trt.__version__,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    everything = [*PARTS, "page"]
    parser.add_argument("--part", nargs="+", choices=everything, default=everything)
    parser.add_argument("--only", default="", help="the rows whose name holds this")
    parser.add_argument("--limit", type=int, default=600, help="seconds that a compile may take")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="compiles side by side")
    parser.add_argument("--results", type=Path, default=page.RESULTS)
    options = parser.parse_args()
    # Each row has one core, whichever contender compiles it.
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    parts = {x: measure(options.only) for x, measure in PARTS.items() if x in options.part}
    with tempfile.TemporaryDirectory() as caches:
        limits = {"caches": caches, "limit": options.limit, "width": options.jobs}
        for part, rows in together(parts, functools.partial(run, **limits)):
            results[part] = {"rows": _rounded(rows), "machine": machine()}
            options.results.write_text(json.dumps(results, indent=1) + "\n")
    if "page" in options.part and not options.only:
        page.write(results)


def _rounded(results):
    return json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))


if __name__ == "__main__":
    main()
