"""Finds the ops that overflow or round too much, and the cheapest way to raise them. No builds."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from poros_py.graph.symbols import corner
from poros_py.graph.types import tensor_types
from poros_py.graph.variant import Variant
from poros_py.lowering.precision import HALF_PRECISIONS, resolved
from poros_py.options import Options
from poros_py.overrides import Overrides
from poros_py.progress import log, say
from poros_py.verification.emulation import Casts, Emulator
from poros_py.verification.raising import (
    Costs,
    Cure,
    Level,
    cures,
    overflows,
    roundings,
    sums_in_fp16,
    taken,
    terms_of,
)
from poros_py.verification.sensitivity import chooses, peaks, variances
from poros_py.verification.trial import Trial

MAX_GUESSES = 7
WORTHWHILE = 1.05
"""A choice that saves less time than this ratio is not pursued."""
BF16_COST = 1.2
"""Over fp16's time: TensorRT fuses less attention in it."""
NOTICEABLE = 1.2
"""Errors that differ by less than this ratio may differ by chance."""
_TERMS_A_ROUNDING = 32
"""A tensor core rounds its fp16 sum after every 16 terms, when it has half of its variance."""
_SLACK = 1.2
"""Other trials may be this much above the aim, which one trial has been brought to."""

Excess = Callable[[Trial, Any], float]
"""A result's error, as a multiple of what the tolerance allows."""


class RoundingSearch:
    """Judges overrides by emulation. They must leave the same ops to PyTorch as `overrides`."""

    def __init__(
        self, variant: Variant, options: Options, overrides: Overrides, excess: Excess
    ) -> None:
        self._options, self._excess = options, excess
        self._emulator = Emulator(variant, options, overrides)
        self._costs = Costs(self._emulator.ops, corner(variant.ranges, "opt"))
        self._peaks = functools.cache(functools.partial(peaks, self._emulator))
        self._variances = functools.cache(functools.partial(variances, self._emulator))
        self._known: list[tuple[Overrides, Trial, float]] = []

    def excess(self, overrides: Overrides, trial: Trial) -> float:
        """What rounding alone makes of the trial."""
        for known_overrides, known_trial, excess in self._known:
            if known_trial is trial and known_overrides == overrides:
                return excess
        excess = self._excess(trial, self._emulator.result(overrides, trial))
        log.debug("Emulated, the error is %.2g times what is allowed", excess)
        self._known.append((overrides, trial, excess))
        return excess

    def unrounded(self, trial: Trial) -> Any:
        """The trial's result with no op narrowed, which is as near as raising can get."""
        return self._peaks(trial)[0]

    def overflows(self, overrides: Overrides, trial: Trial) -> dict[int, str]:
        if resolved(self._options, overrides).precision != "fp16":
            return {}
        found = list(roundings(self._emulator.ops, self._emulator.casts(overrides)))
        return overflows(found, self._peaks(trial)[1])

    def accumulation_matters(self, overrides: Overrides, trial: Trial) -> bool:
        """Whether sums in fp16, which emulation leaves out, would add noticeably to the error."""
        precision = resolved(self._options, overrides).precision
        if precision in ("fp32", "tf32"):
            return False
        matmuls = [op for op in self._emulator.ops if sums_in_fp16(op)]
        if any(x.dtype == torch.float16 for op in matmuls for x in tensor_types(op)):
            return True  # The model is in fp16 itself, and PyTorch accumulates in float32.
        narrowed = self._emulator.casts(overrides).narrowed.intersection(matmuls)
        if precision != "fp16" or not narrowed:
            return False
        found = self._variances(trial, torch.float16)
        added = sum(
            sum(found[op]) * terms_of(op, trial.sizes) / _TERMS_A_ROUNDING for op in narrowed
        )
        others = sum(cure.variance for cure in self._cures(overrides, trial))
        return added + others > others * NOTICEABLE**2

    def worst(self, overrides: Overrides, trial: Trial) -> int | None:
        """The key of the op whose rounding shows most in the result."""
        found = self._cures(overrides, trial)
        return min(max(found, key=lambda cure: cure.variance).steps)[0] if found else None

    def repaired(self, overrides: Overrides, trials: Sequence[Trial], aim: float) -> Overrides:
        """Raises ops until each trial's excess is about `aim` or less."""
        for position, trial in enumerate(trials):
            allowed = aim * _SLACK if position else aim
            if self.excess(overrides, trial) > allowed:
                reasons = self.overflows(overrides, trial)
                steps = [(key, Level.FLOAT32) for key in reasons]
                overrides = taken(overrides, steps, reasons.__getitem__, self._costs)
            if self.excess(overrides, trial) > allowed:
                overrides = self._cheapest(overrides, trial, aim)
        return overrides

    def may_tie(self, overrides: Overrides) -> bool:
        """Whether a choice, such as an argmax or a threshold, depends on a rounded value."""
        casts = self._emulator.casts(overrides)
        rounded = casts.narrowed | casts.in_tf32
        for node in self._emulator.nodes:
            if not rounded.isdisjoint(node.all_input_nodes):
                if chooses(node):
                    return True
                rounded.add(node)
        return False

    def finer(self, overrides: Overrides, trial: Trial, share: float) -> Overrides:
        """Raises ops until the variances predict this share of the error. With 0, every op."""
        listed = self._cures(overrides, trial)
        left = _left(listed)
        count = next(n for n, x in enumerate(left) if x <= left[0] * share**2) if share else None
        steps = {step for cure in listed[:count] for step in cure.steps}
        precision = resolved(self._options, overrides).precision
        reason = f"in {precision}, its rounding can turn a near tie"
        return taken(overrides, steps, lambda _: reason, self._costs)

    def fastest(self, raised: Overrides, trials: Sequence[Trial], aim: float) -> Overrides:
        """The raised ops, or one precision throughout if that is as fast and as right."""
        costs, casts = self._costs, self._emulator.casts(raised)
        time = costs.total(casts)
        rivals = [("tf32", costs.throughout(Level.FLOAT32) / WORTHWHILE)]
        if raised.precision == "fp16" and _has_bf16(self._options.device):
            rivals.insert(0, ("bf16", costs.throughout(Level.HALF) * BF16_COST))
        for precision, its_time in rivals:
            rival = raised.with_precision(precision)
            if its_time <= time and all(self.excess(rival, x) <= aim * _SLACK for x in trials):
                return rival
        if costs.throughout(Level.EXACT) <= time * WORTHWHILE:
            return raised.with_precision("fp32")
        if costs.total(Casts(set(), set(), casts.narrowed | casts.in_tf32)) > time * WORTHWHILE:
            return raised
        exact = costs.products - raised.in_tf32
        reasons = {key: why for key, why in raised.in_float32.items() if key in exact}
        return raised.with_precision("tf32").with_float32(reasons)

    def _cures(self, overrides: Overrides, trial: Trial) -> list[Cure]:
        found = list(roundings(self._emulator.ops, self._emulator.casts(overrides)))
        half = HALF_PRECISIONS.get(resolved(self._options, overrides).precision, torch.float32)
        return cures(found, self._variances(trial, half), self._costs) if found else []

    def _cheapest(self, overrides: Overrides, trial: Trial, aim: float) -> Overrides:
        """Takes the fewest cures, in their order, that bring the trial to the aim.

        The variances say how many to try, and emulation says whether that was enough.
        """
        excess, listed = self.excess(overrides, trial), self._cures(overrides, trial)
        precision = resolved(self._options, overrides).precision
        reason = f"rounding errors have added up in {precision}, and its own matter most"
        left = _left(listed)
        base = self._costs.total(self._emulator.casts(overrides))

        def steps(count: int) -> set[tuple[int, Level]]:
            return {step for cure in listed[:count] for step in cure.steps}

        def time(count: int) -> float:
            return base + self._costs.of(steps(count))

        low, high, count = 0, len(listed), 0
        for guesses in range(MAX_GUESSES if aim else 0):
            if high - low <= 1 or (guesses and time(high) <= time(low) * WORTHWHILE):
                break
            wanted = left[count] * (0.9 * aim / excess) ** 2 if excess else left[0]
            count = next(n for n, variance in enumerate(left) if variance <= wanted)
            if guesses > 2 or not wanted or not low < count < high:
                count = (low + high) // 2
            say(f"Emulating {precision} with {len(dict(steps(count)))} more ops raised")
            excess = self.excess(
                taken(overrides, steps(count), lambda _: reason, self._costs), trial
            )
            low, high = (low, count) if excess <= aim else (count, high)
            if 0.8 * aim <= excess <= aim:
                break
        return taken(overrides, steps(high), lambda _: reason, self._costs)


def _left(listed: Sequence[Cure]) -> list[float]:
    """The variance that remains after none of the cures, after the first, and so on."""
    return [*itertools.accumulate((x.variance for x in reversed(listed)), initial=0.0)][::-1]


def _has_bf16(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)
