"""Compares an executable with its source. On a mismatch, finds the ops at fault and fixes them."""

import dataclasses
import functools
import itertools
import logging
import math
import operator
from collections.abc import Generator, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from poros_py.builder.failures import Outcome, Search, around_failures
from poros_py.capture.captured_model import CapturedModel
from poros_py.errors import PorosError
from poros_py.graph.metadata import key_of
from poros_py.lowering.precision import resolved
from poros_py.network.crashes import is_under_test
from poros_py.network.registry import users_converter_for
from poros_py.observations import observe
from poros_py.overrides import Overrides
from poros_py.program import explained
from poros_py.progress import say
from poros_py.report import Agreement
from poros_py.runtime.executable import Executable
from poros_py.runtime.stderr import without_tensorrts_noise
from poros_py.verification.blame import ResultsDiffer, blame, suspects, worst_error
from poros_py.verification.comparison import Tolerance, errors, excess, mismatches
from poros_py.verification.rounding import NOTICEABLE, RoundingSearch
from poros_py.verification.samples import describe
from poros_py.verification.tolerances import (
    ANY_VALUES,
    TOLERANCES,
    coarsest_precision,
    loosest_of,
    tolerance_of,
)
from poros_py.verification.trial import Trial, Trials

__all__ = ["TOLERANCES", "Verifier", "coarsest_precision"]

MAX_REPAIRS = 8
"""By bisection."""
SINGLE_REPAIRS = 2
MAX_RAISES = 4
"""By emulation. The last one raises every op."""
AIM = 0.7
"""The share of the tolerance that a repair aims for, since engines round in their own order."""
ROUNDING_AT_MOST = 4
"""An error of more than this many times the emulated one has another cause."""

log = logging.getLogger("poros_py")


class Finding(NamedTuple):
    """How an executable did on a trial."""

    executable: Executable
    overrides: Overrides
    """What a repair starts from."""
    trial: Trial
    actual: Any
    text: str
    """The mismatch, if there is one."""
    excess: float = 0.0

    def __str__(self) -> str:
        return f"at inputs ({describe(self.trial.inputs)}), {self.text}"


class Verifier:
    """Verifies one variant. `states` are the compiled model's own."""

    def __init__(
        self,
        captured: CapturedModel,
        index: int,
        trials: Trials,
        tolerances: Mapping[str, Tolerance],
        states: dict[int, torch.Tensor],
    ) -> None:
        self._variant, self._nodes = captured.variants[index], captured.nodes[index]
        self._options = captured.options
        self._states = states
        self._trials = trials
        self._tolerance = tolerance_of(captured, index, tolerances)
        self._loosest = loosest_of(captured, index)
        self._is_auto = self._options.precision == "auto"
        self._may_raise = self._options.fallback or self._is_auto
        self._may_round = coarsest_precision(captured, index) not in ("exact", "fp32")
        self._has_tried_accumulation = self._options.accumulate_fp32
        self._rounding: RoundingSearch | None = None
        self._raises = self._repairs = 0
        self.agreement: list[Agreement] = []

    def search(self, executable: Executable) -> Search:
        """Settles on the executable, or on one that agrees with some ops in float32 or PyTorch."""
        while finding := self.first_mismatch(executable):
            log.debug("The error is %.2g times what is allowed: %s", finding.excess, finding)
            say("The results differ; looking for the op at fault")
            repaired = yield from self._for_rounding(finding)
            executable = repaired or (yield from self._for_a_fault(finding))
        self._rounding = None
        return executable

    def rebuilt(self, finding: Finding, overrides: Overrides) -> Search:
        """Builds under other overrides, and repairs in that build any rounding in the finding."""
        repaired = yield from self._for_rounding(finding._replace(overrides=overrides))
        return repaired or (yield from self._built(overrides))

    def first_mismatch(self, executable: Executable, more: Iterable[Trial] = ()) -> Finding | None:
        """Runs the trials until one differs, and repairs nothing. It fills `agreement`."""
        self.agreement = []
        for trial in itertools.chain(self._trials, more):
            if (finding := self._compared(executable, trial)).text:
                return finding
            if not trial.is_random and not trial.is_extra:
                measured = errors(finding.actual, trial.expected)
                self.agreement.append(Agreement(describe(trial.inputs), *measured))
        return None

    def _compared(self, executable: Executable, trial: Trial) -> Finding:
        say(f"Comparing with the source at {describe(trial.inputs)}")
        finding = functools.partial(Finding, executable, executable.program.overrides, trial)
        try:
            with without_tensorrts_noise():
                actual = trial.actual(executable, self._states.values())
        except torch.OutOfMemoryError:
            raise
        except (PorosError, RuntimeError, IndexError) as error:
            return finding(None, f"the compiled model fails: {error}", math.inf)
        found = [list(mismatches(actual, trial.expected, x)) for x in self._tolerances(trial)]
        if not all(found):
            return finding(actual, "")
        return finding(actual, "; ".join(found[0][:3]), self._excess(trial, actual))

    def _tolerances(self, trial: Trial) -> list[Tolerance]:
        """A result must be within one. A tight tolerance was chosen for the user's own values."""
        if trial.is_random:
            return [ANY_VALUES]
        return [self._tolerance, self._loosest] if trial.is_extra else [self._tolerance]

    def _excess(self, trial: Trial, actual: Any) -> float:
        return min(excess(actual, trial.expected, each) for each in self._tolerances(trial))

    def _built(self, overrides: Overrides) -> Search:
        return around_failures(self._nodes, overrides, self._options)

    def _for_rounding(self, finding: Finding) -> Generator[Overrides, Outcome, Executable | None]:
        """A repair of rounding or overflow, or None if the mismatch has another cause."""
        overrides, trial = finding.overrides, finding.trial
        if not self._may_round or overrides.precision == "fp32" or self._raises == MAX_RAISES:
            return None
        try:
            rounding = self._rounding = self._rounding or RoundingSearch(
                self._variant, self._options, overrides, self._excess
            )
            emulated = rounding.excess(overrides, trial)
            is_unexplained = finding.excess > emulated * NOTICEABLE
            accumulates = is_unexplained and self._may_accumulate(rounding, finding)
            if emulated > 1 or not accumulates:
                overrides = self._raised(rounding, finding, emulated, accumulates)
        except ResultsDiffer:
            raise
        except (PorosError, RuntimeError, IndexError) as error:
            log.debug("The graph cannot be emulated: %s", error)
            self._may_round = False
            return None
        if accumulates and overrides.precision not in ("tf32", "fp32"):
            self._has_tried_accumulation = True
            overrides = dataclasses.replace(overrides, accumulation=f"in fp16, {finding.text}")
        if overrides == finding.overrides:
            return None
        is_only_accumulation = dataclasses.replace(overrides, accumulation="") == finding.overrides
        reason = overrides.precision_reason or f"in {self._precision(finding)}, {finding.text}"
        executable = yield from self._built(dataclasses.replace(overrides, precision_reason=reason))
        if not is_only_accumulation or self._improves(executable, finding):
            return executable
        return (yield from self._for_rounding(finding))

    def _improves(self, executable: Executable, finding: Finding) -> bool:
        again = self._compared(executable, finding.trial)
        return not again.text or again.excess * NOTICEABLE < finding.excess

    def _precision(self, finding: Finding) -> str | None:
        return resolved(self._options, finding.overrides).precision

    def _may_accumulate(self, rounding: RoundingSearch, finding: Finding) -> bool:
        if self._has_tried_accumulation or finding.overrides.accumulation or not self._may_raise:
            return False
        return rounding.accumulation_matters(finding.overrides, finding.trial)

    def _raised(
        self, rounding: RoundingSearch, finding: Finding, emulated: float, accumulates: bool
    ) -> Overrides:
        """The overrides with the ops raised whose rounding explains the finding, if it does."""
        overrides, trial = finding.overrides, finding.trial
        is_near = finding.excess <= emulated * ROUNDING_AT_MOST
        if not (is_near or emulated > 1):
            return overrides
        if self._excess(trial, unrounded := rounding.unrounded(trial)) > 1:
            if not self._is_auto or self._precision(finding) == "fp32":
                self._refuse_if_too_tight(finding, unrounded)
            elif not any(mismatches(unrounded, trial.expected, self._loosest)):
                return overrides.with_precision("fp32")
            return overrides
        if not self._may_raise:
            if is_near and emulated > 1:
                self._refuse_rounding(rounding, finding)
            return overrides
        self._raises += 1
        aim = AIM if self._raises < MAX_RAISES else 0.0
        if is_near and not accumulates and emulated < finding.excess:
            aim *= emulated / finding.excess
        trials = [trial, *(each for each in self._trials if each is not trial)]
        raised = rounding.repaired(overrides, trials, aim)
        is_a_choice = self._is_auto and raised != overrides
        return rounding.fastest(raised, trials, aim) if is_a_choice else raised

    def _refuse_rounding(self, rounding: RoundingSearch, finding: Finding) -> None:
        advice = 'pass precision="auto", which raises the ops that need it'
        if overflows := rounding.overflows(finding.overrides, finding.trial):
            first = min(key for key, why in overflows.items() if "nearly" not in why)
            raise self._blamed(
                finding, self._nodes[first], "first op that overflows float16", advice
            )
        if (worst := rounding.worst(finding.overrides, finding.trial)) is not None:
            raise self._blamed(
                finding, self._nodes[worst], "op whose rounding matters most", advice
            )

    def _refuse_if_too_tight(self, finding: Finding, best: Any) -> None:
        """Raises if the best result misses the user's tolerance by float rounding alone."""
        bound, expected = self._options.tolerance, finding.trial.expected
        if bound is not None and not any(mismatches(best, expected, self._loosest)):
            enough = bound * excess(best, expected, self._tolerance) * 2
            raise self._error(
                f"a tolerance of {bound:g} is finer than the model's own dtypes compute: "
                f"{finding}; give one of {enough:.0e} or more",
                finding,
            )

    def _for_a_fault(self, finding: Finding) -> Search:
        """Moves the first op that diverges to float32, or to PyTorch."""
        self._rounding = None
        self._refuse_if_too_tight(finding, finding.actual)
        culprit = yield from self._first_to_diverge(finding.executable, finding.trial)
        if culprit is None:
            raise self._error(
                f"{finding}, even with every op in PyTorch; the model does something that a "
                "trace cannot see, such as keeping state in Python or using NumPy",
                finding,
            )
        repaired = self._moved(finding, key_of(culprit))
        is_allowed = self._options.fallback or (
            self._is_auto and repaired.in_torch == finding.overrides.in_torch
        )
        advice = "keep it in PyTorch with torch_ops, or use a higher precision"
        if not is_allowed or self._repairs == MAX_REPAIRS:
            raise self._blamed(finding, culprit, "first op that diverges", advice)
        nodes = suspects(finding.executable, culprit)
        if any(users_converter_for(node.target) for node in nodes):
            sentence = _naming(finding, culprit, "first op that diverges")
            log.warning("poros_py: %s\n%s", sentence, blame(finding.executable, nodes, False))
        self._repairs += 1
        return (yield from self._built(repaired))

    def _first_to_diverge(
        self, executable: Executable, trial: Trial
    ) -> Generator[Overrides, Outcome, Node | None]:
        """Bisects on how many ops run in engines.

        Only the final result is ever compared, so TensorRT fuses as it otherwise would, and no op
        needs a tolerance of its own.
        """
        keys = sorted({key for spec in executable.program.engines for key in spec.keys})
        keys = [key for key in keys if self._nodes[key].target is not operator.getitem]
        low, high = 0, len(keys)
        while low < high:
            count = (low + high) // 2 if low else 0  # With none, nothing has to be built.
            overrides = executable.program.overrides.with_torch(keys[count:], "on trial")
            partial = yield from self._built(overrides)
            low, high = (low, count) if self._compared(partial, trial).text else (count + 1, high)
        return self._nodes[keys[low - 1]] if low else None

    def _moved(self, finding: Finding, key: int) -> Overrides:
        overrides, precision = finding.overrides, self._precision(finding)
        is_exact = key in overrides.in_float32 and key not in overrides.in_tf32
        if precision in ("fp16", "bf16") and not is_exact:
            overrides = overrides.with_float32({key: f"in {precision}, {finding.text}"})
            if self._repairs < SINGLE_REPAIRS:
                return overrides
            # Where errors add up over many ops, no few of them are to blame.
            reason = f"in {precision}, rounding errors have added up by here"
            return overrides.with_float32(dict.fromkeys(range(key, len(self._nodes)), reason))
        without = {other: why for other, why in overrides.in_float32.items() if other != key}
        overrides = dataclasses.replace(overrides, in_float32=without)
        reason = f"in an engine it is the first to diverge: {finding.text}"
        return overrides.with_torch([key], reason)

    def _blamed(self, finding: Finding, culprit: Node, role: str, advice: str) -> ResultsDiffer:
        nodes, message = suspects(finding.executable, culprit), _naming(finding, culprit, role)
        if not any(users_converter_for(node.target) for node in nodes) and not is_under_test():
            message += f"; {advice}"
        return self._error(f"{message}\n{blame(finding.executable, nodes)}", finding)

    def _error(self, message: str, finding: Finding) -> ResultsDiffer:
        error, trial = ResultsDiffer(message.rstrip()), finding.trial
        error.tensors = {"inputs": trial.inputs, "expected": trial.expected}
        if finding.actual is not None:
            error.tensors["actual"] = finding.actual
            observe(self._options.device, worst_error(finding.actual, trial.expected))
        return error


def _naming(finding: Finding, culprit: Node, role: str) -> str:
    at_fault = explained(culprit, "")
    return f"{finding}. The {role} is {at_fault.op} at {at_fault.source}"
