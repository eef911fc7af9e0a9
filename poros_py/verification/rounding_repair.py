"""Repairs a mismatch that the engines' precision explains, with about one build."""

import dataclasses
from collections.abc import Generator

from poros_py.builder.failures import Outcome, Search, around_failures
from poros_py.capture.captured_model import CapturedModel
from poros_py.errors import PorosError
from poros_py.lowering.precision import resolved
from poros_py.overrides import Overrides
from poros_py.progress import log
from poros_py.runtime.executable import Executable
from poros_py.verification.blame import ResultsDiffer
from poros_py.verification.judge import Finding, Judge
from poros_py.verification.rounding import NOTICEABLE, RoundingSearch
from poros_py.verification.tolerances import coarsest_precision
from poros_py.verification.trial import Trials

MAX_RAISES = 4
"""The last one raises every op."""
AIM = 0.7
"""The share of the tolerance that a repair aims for, since engines round in their own order."""
ROUNDING_AT_MOST = 4
"""An error of more than this many times the emulated one has another cause."""
TIE_SHARES = (0.2, 0.0)
"""Of the rounding error, in each attempt to settle near ties."""

Repair = Generator[Overrides, Outcome, Executable | None]
"""A search that settles on None if the mismatch has another cause."""


class RoundingRepair:
    """Turns on float32 accumulation and raises ops, for one variant."""

    def __init__(self, captured: CapturedModel, index: int, trials: Trials, judge: Judge) -> None:
        self._nodes, self._options = captured.nodes[index], captured.options
        self._variant, self._trials, self._judge = captured.variants[index], trials, judge
        self._is_auto = self._options.precision == "auto"
        self._may_raise = self._options.fallback or self._is_auto
        self._may_round = coarsest_precision(captured, index) not in ("exact", "fp32")
        self._has_tried_accumulation = self._options.accumulate_fp32
        self._has_tried_ties = False
        self._rounding: RoundingSearch | None = None
        self._raises = 0

    def forget(self) -> None:
        """Drops the emulation, which holds for one tolerance and one set of ops in PyTorch."""
        self._rounding = None

    def of(self, finding: Finding) -> Repair:
        overrides, trial = finding.overrides, finding.trial
        if not self._may_round or overrides.precision == "fp32" or self._raises == MAX_RAISES:
            return None
        try:
            rounding = self._rounding = self._rounding or RoundingSearch(
                self._variant, self._options, overrides, self._judge.excess
            )
            emulated = rounding.excess(overrides, trial)
            is_unexplained = finding.excess > emulated * NOTICEABLE
            accumulates = is_unexplained and self._may_accumulate(rounding, finding)
            if emulated > 1 or not accumulates:
                overrides = self._raised(rounding, finding, emulated, accumulates)
            if accumulates and overrides.precision not in ("tf32", "fp32"):
                self._has_tried_accumulation = True
                overrides = dataclasses.replace(overrides, accumulation=f"in fp16, {finding.text}")
            guesses = self._for_ties(rounding, finding) if overrides == finding.overrides else None
        except ResultsDiffer:
            raise
        except (PorosError, RuntimeError, IndexError) as error:
            log.debug("The graph cannot be emulated: %s", error)
            self._may_round = False
            return None
        if guesses is not None:
            return (yield from self._first_that_passes(guesses, finding))
        executable = yield from self._built(overrides, finding)
        is_only_accumulation = dataclasses.replace(overrides, accumulation="") == finding.overrides
        if not is_only_accumulation or self._improves(executable, finding):
            return executable
        return (yield from self.of(finding))

    def _built(self, overrides: Overrides, finding: Finding) -> Search:
        precision = resolved(self._options, finding.overrides).precision or "its own precision"
        reason = overrides.precision_reason or f"in {precision}, {finding.text}"
        overrides = dataclasses.replace(overrides, precision_reason=reason)
        return around_failures(self._nodes, overrides, self._options)

    def _improves(self, executable: Executable, finding: Finding) -> bool:
        again = self._judge.finding(executable, finding.trial)
        return not again.text or again.excess * NOTICEABLE < finding.excess

    def _may_accumulate(self, rounding: RoundingSearch, finding: Finding) -> bool:
        if self._has_tried_accumulation or finding.overrides.accumulation or not self._may_raise:
            return False
        return rounding.accumulation_matters(finding.overrides, finding.trial)

    def _raised(
        self, rounding: RoundingSearch, finding: Finding, emulated: float, accumulates: bool
    ) -> Overrides:
        """The overrides with the ops raised whose rounding explains the finding, if it does."""
        overrides, trial, judge = finding.overrides, finding.trial, self._judge
        is_near = finding.excess <= emulated * ROUNDING_AT_MOST
        if not (is_near or emulated > 1):
            return overrides
        if judge.excess(trial, unrounded := rounding.unrounded(trial)) > 1:
            if not self._is_auto:
                judge.refuse_if_too_tight(finding, unrounded)
            elif not judge.is_strict and judge.is_usual(trial, unrounded):
                return overrides.with_precision("fp32")
            return overrides
        if not self._may_raise:
            if is_near and emulated > 1:
                self._refuse(rounding, finding)
            return overrides
        self._raises += 1
        aim = AIM if self._raises < MAX_RAISES else 0.0
        if is_near and not accumulates and emulated < finding.excess:
            aim *= emulated / finding.excess
        trials = [trial, *(each for each in self._trials if each is not trial)]
        raised = rounding.repaired(overrides, trials, aim)
        is_a_choice = self._is_auto and raised != overrides
        return rounding.fastest(raised, trials, aim) if is_a_choice else raised

    def _for_ties(self, rounding: RoundingSearch, finding: Finding) -> list[Overrides]:
        """Finer overrides to try, since an engine need not break a tie as the emulation does."""
        overrides = finding.overrides
        if self._has_tried_ties or not self._may_raise or finding.actual is None:
            return []
        if not rounding.may_tie(overrides):
            return []
        return [
            overrides.with_precision("fp32")
            if self._is_auto and not share
            else rounding.finer(overrides, finding.trial, share)
            for share in TIE_SHARES
        ]

    def _first_that_passes(self, guesses: list[Overrides], finding: Finding) -> Repair:
        for position, guess in enumerate(guesses):
            if guess not in (finding.overrides, *guesses[:position]):
                executable = yield from self._built(guess, finding)
                if not self._judge.finding(executable, finding.trial).text:
                    return executable
                self._has_tried_ties = position == len(guesses) - 1
        return None

    def _refuse(self, rounding: RoundingSearch, finding: Finding) -> None:
        advice = 'pass precision="auto", which raises the ops that need it'
        if overflows := rounding.overflows(finding.overrides, finding.trial):
            key: int | None = min(key for key, why in overflows.items() if "nearly" not in why)
            role = "first op that overflows float16"
        else:
            key = rounding.worst(finding.overrides, finding.trial)
            role = "op whose rounding matters most"
        if key is not None:
            raise self._judge.blamed(finding, self._nodes[key], role, advice)
