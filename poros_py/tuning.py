"""Times a model with and without each of its rewrites, and keeps the fastest."""

import dataclasses
import time
from collections.abc import Callable, Sequence

import torch
from torch.fx import Node

from poros_py.builder.failures import Search, around_failures
from poros_py.capture.state import preserved
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.graph.symbols import corner
from poros_py.graph.variant import Variant
from poros_py.options import Options
from poros_py.progress import say
from poros_py.runtime.executable import Executable
from poros_py.verification.samples import sample_inputs, sizes_to_try

MIN_GAIN = 0.01
"""A smaller difference is noise."""
_ROUNDS = 7
_ROUND_SECONDS = 0.02

Timer = Callable[[Executable], float]


def tuned(nodes: Sequence[Node], best: Executable, options: Options, seconds: Timer) -> Search:
    for rewrite in best.program.rewrites:
        say(f"Timing without {rewrite}")
        overrides = best.program.overrides
        skipped = overrides.skipped_rewrites | {rewrite}
        without = dataclasses.replace(overrides, skipped_rewrites=skipped)
        rival = yield from around_failures(nodes, without, options)
        # In turn, so that a drift of the clock rate favours neither.
        ours, theirs = map(
            min, zip(*[(seconds(best), seconds(rival)) for _ in range(2)], strict=True)
        )
        say(f"{ours * 1e3:.4f} ms with it, {theirs * 1e3:.4f} ms without")
        if theirs < ours * (1 - MIN_GAIN):
            best = rival
    return best


def timer(given: CompileInputs, variant: Variant, states: dict[int, torch.Tensor]) -> Timer:
    """Times an executable at the opt shapes, or else at the largest that the variant serves."""
    opt, served = corner(variant.ranges, "opt"), sizes_to_try(variant)
    sizes = opt if opt in served else served[-1]
    samples = sample_inputs(given.signature, given.given, sizes)

    def seconds(executable: Executable) -> float:
        device = executable.device
        inputs = [sample.to(device, copy=True) for sample in samples]
        with preserved(torch.nn.Module(), states.values()):
            return seconds_per_call(lambda: executable(inputs, sizes, device), device)

    return seconds


def seconds_per_call(call: Callable[[], object], device: torch.device) -> float:
    """The median over rounds of back-to-back calls, each round until the GPU is done."""

    def one_round(calls: int) -> float:
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / calls

    one_round(5)
    calls = max(round(_ROUND_SECONDS / one_round(3)), 3)
    return sorted(one_round(calls) for _ in range(_ROUNDS))[_ROUNDS // 2]
