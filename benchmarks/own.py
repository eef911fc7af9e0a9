"""What poros_py's own options cost, the host's time for a call, and PP-OCR."""

import statistics
import time

import torch

import poros_py as poros
from benchmarks.models import make_inputs, make_model
from benchmarks.timing import milliseconds, relative_l2

OCR_SHAPES = {"det": (1, 3, 640, 640), "rec": (6, 3, 48, 320), "cls": (6, 3, 48, 192)}


def _in_float32(name, batch):
    inputs = [make_inputs(name, batch) for _ in range(4)]
    inputs = [tuple(x.float() if x.is_floating_point() else x for x in each) for each in inputs]
    return make_model(name).float(), inputs


def precision_cost(name, batch, precision):
    model, inputs = _in_float32(name, batch)
    return (yield from _timed(model, inputs[0], inputs, model, precision=precision))


def accumulation_cost(name, batch, accumulates):
    model, inputs = _in_float32(name, batch)
    options = {"precision": "fp16", "accumulate_fp32": accumulates}
    return (yield from _timed(model, inputs[0], inputs, model, **options))


def eager_float32(name, batch):
    """With PyTorch's defaults, under which convolutions use TF32."""
    model, inputs = _in_float32(name, batch)
    model(*inputs[0])
    yield
    return {"ms": milliseconds(model, inputs)}


def ocr(name, precision):
    from graphs.paddle.ocr import record_model, text_images
    from poros_py.frontends.load import load_source

    path, images = record_model(name).model, text_images(name, OCR_SHAPES[name]).cuda()
    inputs = [(images.roll(shift, 3),) for shift in range(4)]
    eager = load_source(path).reference.cuda()
    return (yield from _timed(path, inputs[0], inputs, eager, precision=precision))


def _timed(model, examples, inputs, eager, **options):
    # Unverified, so that the error is that of the precision asked for.
    compiled = poros.compile(model, examples, verify=False, fallback=False, **options)
    with torch.backends.cudnn.flags(enabled=False):
        expected = [eager(*each).float() for each in inputs[:2]]
    yield
    return {"ms": milliseconds(compiled, inputs), "error": relative_l2(compiled, inputs, expected)}


def host_time():
    """The time until a call returns, while the GPU has room for more."""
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


def measure(only):
    jobs = {"host time": (host_time, ())}
    for name, batch in (("BERT-base", 32), ("Six Llama layers at 1,024 tokens", 1)):
        for label, accumulates in (("fp16", False), ("fp16 with float32 accumulation", True)):
            jobs[f"{name}, {batch}, {label}"] = accumulation_cost, (name, batch, accumulates)
    for name in ("ResNet-50", "BERT-base"):
        jobs |= {
            f"{name}, 32, {each}": (precision_cost, (name, 32, each)) for each in ("fp32", "tf32")
        }
        jobs[f"{name}, 32, eager in float32"] = eager_float32, (name, 32)
    jobs |= {f"PP-OCR {name}, fp16": (ocr, (name, "fp16")) for name in OCR_SHAPES}
    return (yield {name: job for name, job in jobs.items() if only in name})
