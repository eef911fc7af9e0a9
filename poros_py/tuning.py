"""Times a model without each rewrite, and with PyTorch's kernels, and keeps the fastest."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.fx import Node

from poros_py.builder.failures import Search
from poros_py.capture.state import preserved
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.graph.symbols import corner
from poros_py.graph.variant import Variant
from poros_py.lowering.precision import op_name
from poros_py.options import Options
from poros_py.overrides import Overrides, Profiles
from poros_py.pinning import built
from poros_py.progress import say
from poros_py.runtime.executable import Executable
from poros_py.verification.samples import sample_inputs, sizes_to_try

MIN_GAIN = 0.01
"""A smaller difference is noise."""
FASTER_IN_TORCH = "tuning found PyTorch's kernel faster"
_KERNELS = {
    "attention": ("scaled_dot_product_attention",),
    "matmuls": ("linear", "addmm", "mm"),
    "3-D convolutions": ("conv3d", "conv_transpose3d"),
    "transposed convolutions": ("conv_transpose1d", "conv_transpose2d"),
    "group norms": ("group_norm", "instance_norm"),
    "sorts": ("sort", "topk", "cumsum"),
}
_ROUNDS = 7
_ROUND_SECONDS = 0.02

Timer = Callable[[Executable], float]


def tuned(nodes: Sequence[Node], best: Executable, options: Options, seconds: Timer) -> Search:
    """Tries one change at a time, and keeps each that makes the model faster."""
    first, wanted = best, best.program.overrides.profiles
    only_opt = Profiles(wanted.pinned[:1])
    for name, change in _changes(nodes, best, options):
        say(f"Timing {name}")
        overrides = dataclasses.replace(change(best.program.overrides), profiles=only_opt)
        rival = yield from built(nodes, overrides, options)
        # In turn, so that a drift of the clock rate favours neither.
        ours, theirs = map(
            min, zip(*[(seconds(best), seconds(rival)) for _ in range(2)], strict=True)
        )
        say(f"{theirs * 1e3:.4f} ms {name}, against {ours * 1e3:.4f} ms")
        if theirs < ours * (1 - MIN_GAIN):
            best = rival
    if best is first or wanted == only_opt:
        return best
    overrides = dataclasses.replace(best.program.overrides, profiles=wanted)
    return (yield from built(nodes, overrides, options))


def _changes(
    nodes: Sequence[Node], executable: Executable, options: Options
) -> Iterator[tuple[str, Callable[[Overrides], Overrides]]]:
    for rewrite in executable.program.rewrites:
        yield f"without {rewrite}", functools.partial(_without, rewrite)
    in_engines = {key for spec in executable.program.engines for key in spec.keys}
    for kind, names in _KERNELS.items() if options.fallback else ():
        if keys := [key for key in sorted(in_engines) if op_name(nodes[key]) in names]:
            change = functools.partial(Overrides.with_torch, keys=keys, reason=FASTER_IN_TORCH)
            yield f"with PyTorch's {kind}", change


def _without(rewrite: str, overrides: Overrides) -> Overrides:
    return dataclasses.replace(overrides, skipped_rewrites=overrides.skipped_rewrites | {rewrite})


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
