"""The peak of host memory in a float32 compile, workers included, over the size of the weights."""

import argparse
import contextlib
import multiprocessing
import re
from pathlib import Path

import torch
from torch import nn

import poros_py as poros
from benchmarks import models


def resident_bytes(root):
    """Of a process and its workers: all resident pages, and those that no file backs."""
    total = private = 0
    for path in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError, KeyError):
            fields = dict(re.findall(r"(\w+):\s+(\d+)", path.read_text()))
            if str(root) in (fields["Pid"], fields["PPid"]):
                total += int(fields["VmRSS"]) * 1024
                private += int(fields["RssAnon"]) * 1024
    return total, private


def compile_when_told(name, pipe):
    model, inputs = models.make_model(name, "cpu").float(), models.make_inputs(name, 1, "cpu")
    inputs = [x.float() if x.is_floating_point() else x for x in inputs]
    poros.compile(nn.Conv2d(1, 1, 1), (torch.ones(1, 1, 1, 1),), cache=False)  # Pays for imports.
    pipe.send(sum(each.nbytes for each in model.state_dict().values()))
    pipe.recv()
    pipe.send(poros.compile(model, tuple(inputs), cache=False).report)
    pipe.recv()


def measure(name):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (process := context.Process(target=compile_when_told, args=(name, theirs))).start()
    theirs.close()
    weights, samples = ours.recv(), [resident_bytes(process.pid)]
    ours.send(None)
    while not ours.poll(0.01):
        samples.append(resident_bytes(process.pid))
    report = ours.recv()
    ours.send(None)
    total, private = ((max(each) - each[0]) / weights for each in zip(*samples, strict=True))
    return (
        f"{name}, {report.executor}: {weights / 1e6:.0f} MB of weights; the peak is {total:.1f} "
        f"times that, or {private:.1f} without mapped files"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["ResNet-50", "ViT-B/16", "BERT-base"])
    for each in parser.parse_args().names:
        print(measure(each), flush=True)
