"""What poros_py's own options cost, the host's time for a call, and PP-OCR."""

import json
import statistics
import tempfile
import time

import torch

import poros_py as poros
from benchmarks.models import TOKENS, make_inputs, make_model
from benchmarks.waves import milliseconds, relative_l2, wave

OCR_SHAPES = {"det": (1, 3, 640, 640), "rec": (6, 3, 48, 320), "cls": (6, 3, 48, 192)}


def precision_cost(name, batch, precision):
    model, inputs = make_model(name).float(), [make_inputs(name, batch) for _ in range(4)]
    inputs = [tuple(x.float() if x.is_floating_point() else x for x in each) for each in inputs]
    return (yield from _timed(model, inputs[0], inputs, model, precision=precision))


def range_cost(name, batch, is_dynamic):
    model, inputs = make_model(name), [make_inputs(name, batch) for _ in range(4)]
    low, high = (
        ((1, 1), (32, 2 * TOKENS)) if "BERT" in name else ((1, 3, 160, 160), (32, 3, 320, 320))
    )
    names = {0: "batch", 1: "length"} if "BERT" in name else {}
    ranges = tuple(poros.Input(min=low, max=high, example=x, names=names) for x in inputs[0])
    return (yield from _timed(model, ranges if is_dynamic else inputs[0], inputs, model))


def ocr(name, precision):
    from graphs.paddle.ocr import record_model, text_images
    from poros_py.frontends.load import load_source

    path, images = record_model(name).model, text_images(name, OCR_SHAPES[name]).cuda()
    inputs = [(images.roll(shift, 3),) for shift in range(4)]
    eager = load_source(path).reference.cuda()
    return (yield from _timed(path, inputs[0], inputs, eager, precision=precision))


def _timed(model, examples, inputs, eager, **options):
    yield
    # Unverified, so that the error is that of the precision asked for.
    compiled = poros.compile(model, examples, verify=False, fallback=False, **options)
    with torch.backends.cudnn.flags(enabled=False):
        expected = [eager(*each).float() for each in inputs[:2]]
    yield
    return {"ms": milliseconds(compiled, inputs), "error": relative_l2(compiled, inputs, expected)}


def host_time():
    """The time until a call returns, while the GPU has room for more."""
    yield
    inputs = make_inputs("ResNet-50", 1)
    compiled, times = poros.compile(make_model("ResNet-50"), inputs), []
    yield
    for _ in range(50):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(10):
            compiled(*inputs)
        times.append((time.perf_counter() - start) / 10)
    return {"ms": statistics.median(times) * 1e3}


def measure(only, limit):
    jobs = {"host time": (host_time, ())}
    for name in ("ResNet-50", "BERT-base"):
        jobs |= {
            f"{name}, 32, {each}": (precision_cost, (name, 32, each)) for each in ("fp32", "tf32")
        }
        for batch in (1, 32):
            kinds = {"static": False, "dynamic": True}
            jobs |= {f"{name}, {batch}, {k}": (range_cost, (name, batch, kinds[k])) for k in kinds}
    jobs |= {f"PP-OCR {name}, fp16": (ocr, (name, "fp16")) for name in OCR_SHAPES}
    with tempfile.TemporaryDirectory() as caches:
        results = wave({name: job for name, job in jobs.items() if only in name}, caches, limit)
    print(json.dumps(results), flush=True)
    return results
