"""Latency of ResNet-50 in fp16 at batch 1, against eager PyTorch. Needs a GPU."""

import statistics
import time

import torch
import torchvision

import poros_py as poros


def milliseconds(model, inputs, rounds=5, calls=200):
    """The median, over rounds of back-to-back calls, of the whole Python call."""
    times = []
    for _ in range(rounds + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in range(calls):
            model(inputs[call % len(inputs)])
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls * 1e3)
    return statistics.median(times[1:])


def main():
    model = torchvision.models.resnet50().eval().half().cuda()
    inputs = [torch.randn(1, 3, 224, 224, dtype=torch.float16, device="cuda") for _ in range(8)]
    ranged = poros.Input(
        min=(1, 3, 160, 160), opt=(1, 3, 224, 224), max=(32, 3, 320, 320), dtype=torch.float16
    )
    with torch.inference_mode():
        eager = milliseconds(model, inputs)
    print(f"{torch.cuda.get_device_name()}, eager: {eager:.3f} ms")
    for name, example in {"static": inputs[0], "ranged": ranged}.items():
        compiled = poros.compile(model, (example,), fallback=False, executor="gpu")
        ours = milliseconds(compiled, inputs)
        error = max(each.relative_l2 for each in compiled.report.agreement)
        print(f"{name}: {ours:.3f} ms, {eager / ours:.1f}x, relative L2 error {error:.1e}")


if __name__ == "__main__":
    main()
