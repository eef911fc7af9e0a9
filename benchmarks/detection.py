"""Times an exported Paddle detector on the GPU: compiled, op by op in PyTorch, and its NMS alone.

Run `python -m benchmarks.detection NAME`, with the model given as `graphs/paddle/exported.py` says.
"""

import sys
import tempfile
from pathlib import Path

import torch
from torch.utils.benchmark import Timer

import poros_py as poros
from graphs.paddle import exported
from poros_py.frontends.paddle import load_paddle
from poros_py.frontends.paddle.custom_ops.intercepting import INTERCEPTOR


def milliseconds(call):
    for _ in range(5):
        call()
    return Timer("call()", globals={"call": call}).blocked_autorange(min_run_time=2).median * 1e3


def nms_of(call):
    """A function that repeats the NMS of one call, on the same operands."""
    calls = []

    def note(function, arguments):
        calls.append((function, [x.clone() if torch.is_tensor(x) else x for x in arguments]))
        return function(*arguments)

    token = INTERCEPTOR.set(note)
    call()
    INTERCEPTOR.reset(token)
    return lambda: [function(*arguments) for function, arguments in calls]


@torch.no_grad()
def main(name, device="cuda"):
    with tempfile.TemporaryDirectory() as folder:
        recording = exported.record_model(name, Path(folder))
        inputs = tuple(x.to(device) for x in recording.runs[0].inputs)
        models = {"PyTorch, op by op": load_paddle(recording.model).traceable.to(device)}
        for precision in ("fp32", "tf32", "fp16"):
            models[precision] = poros.compile(recording.model, inputs, precision=precision)
    print("| Run by | Time, ms | NMS, ms | NMS's share | Boxes |\n|---|---|---|---|---|")
    for label, model in models.items():

        def call(model=model):
            return model(*inputs)

        total, nms = milliseconds(call), milliseconds(nms_of(call))
        print(f"| {label} | {total:.2f} | {nms:.2f} | {nms / total:.0%} | {len(call()[0])} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
