"""Times a model with and without each of its rewrites, and keeps the fastest."""

import dataclasses
import logging
import time
from collections.abc import Callable

import torch

from poros_py.assembly.assembler import Assembler, Assembly

MIN_GAIN = 0.01
"""A smaller difference is noise."""
_ROUNDS = 7
_ROUND_SECONDS = 0.02

log = logging.getLogger("poros_py")


def tuned(assembler: Assembler, best: Assembly, seconds: Callable[[Assembly], float]) -> Assembly:
    for rewrite in best.rewrites:
        log.debug("Timing without %s", rewrite)
        skipped = best.overrides.skipped_rewrites | {rewrite}
        rival = assembler.assemble(dataclasses.replace(best.overrides, skipped_rewrites=skipped))
        # In turn, so that a drift of the clock rate favours neither.
        ours, theirs = map(
            min, zip(*[(seconds(best), seconds(rival)) for _ in range(2)], strict=True)
        )
        log.debug("%.4f ms with it, %.4f ms without", ours * 1e3, theirs * 1e3)
        if theirs < ours * (1 - MIN_GAIN):
            best = rival
    return best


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
