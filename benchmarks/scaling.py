"""Compile time and memory against the number of nodes. Each size runs in a process of its own."""

import argparse
import multiprocessing
import resource
import time

import torch
from torch import nn

import poros_py as poros


class Block(nn.Module):
    NODES = 5

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(32, 32), nn.LayerNorm(32)

    def forward(self, x):
        return self.norm(x + self.linear(x).relu() * 0.1)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(nodes):
    batches = poros.Input(min=(1, 32), opt=(4, 32), max=(8, 32))
    poros.compile(Block(), (batches,), precision="tf32")  # Pays for the imports.
    model = nn.Sequential(*(Block() for _ in range(nodes // Block.NODES))).eval()
    memory, start = peak_megabytes(), time.perf_counter()
    report = poros.compile(model, (batches,), precision="tf32", fallback=False).report
    seconds, memory = time.perf_counter() - start, peak_megabytes() - memory
    return (
        f"{nodes} nodes, {report.executor}: {seconds:.1f} s, {memory:.0f} MB, "
        f"{len(report.engines)} engines"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", nargs="*", type=int, default=[1000, 10_000])
    torch.manual_seed(0)
    for each in parser.parse_args().nodes:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(measure, (each,)), flush=True)
