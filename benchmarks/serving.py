"""Many threads, memory over time, and how soon a saved model answers. Needs a GPU to itself."""

import concurrent.futures
import gc
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import torch
from torch import nn

import poros_py as poros
from benchmarks.models import make_inputs, make_model

THREADS, CALLS, CYCLES = 16, 10_000, 50
IMAGES = poros.Input(min=(1, 8, 8, 8), opt=(2, 8, 16, 16), max=(8, 8, 40, 40), dtype=torch.half)
FIRST_RESULT = """
import sys, time, torch
from poros_py import load
x = torch.randn(1, 3, 224, 224).half().cuda()
start = time.perf_counter()
load(sys.argv[1], cache=False)(x).cpu()
print(f"a saved ResNet-50 answers {time.perf_counter() - start:.2f} s after load is called")
"""


def memory():
    """MiB in use on the GPU and on the host."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return f"GPU {(total - free) >> 20} MiB, host {psutil.Process().memory_info().rss >> 20} MiB"


def network():
    layers = [nn.Conv2d(8, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 8, 1), nn.Softmax(1)]
    return nn.Sequential(*layers).half().cuda().requires_grad_(False)


def threads():
    model = network()
    compiled = poros.compile(model, (IMAGES,))
    shapes = [(n % 8 + 1, 8, 8 + n, 40 - n) for n in range(23)] + [IMAGES.opt] * 8
    inputs = [torch.randn(shape, device="cuda").half() for shape in shapes]
    expected, streams = list(map(model, inputs)), [torch.cuda.Stream() for _ in range(THREADS)]

    def serve(thread, calls):
        with torch.cuda.stream(streams[thread]):
            picks = [(thread + call * (thread + 1)) % len(inputs) for call in range(calls)]
            gaps = [(compiled(inputs[pick]) - expected[pick]).abs().max() for pick in picks]
            return int((~(torch.stack(gaps) < 2e-3)).sum())

    print("before:", memory())
    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        for done in range(CALLS // 5, CALLS + 1, CALLS // 5):
            wrong = sum(pool.map(serve, range(THREADS), [CALLS // 5 // THREADS] * THREADS))
            print(f"{done} calls: {wrong} wrong, {memory()}", flush=True)


def cycles():
    for cycle in range(1, CYCLES + 1):
        poros.compile(network(), (IMAGES,))
        if cycle % 10 == 0 or cycle == 2:
            print(f"{cycle} compiles: {memory()}", flush=True)


def loading():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "resnet50.poros")
        poros.compile(make_model("ResNet-50"), make_inputs("ResNet-50", 1)).save(path)
        print(f"the file has {path.stat().st_size / 1e6:.0f} MB", flush=True)
        subprocess.run([sys.executable, "-c", FIRST_RESULT, path], check=True)


if __name__ == "__main__":
    threads()
    cycles()
    loading()
