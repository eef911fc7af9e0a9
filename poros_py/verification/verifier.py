"""Compares an executable with its source. On a mismatch, finds the ops at fault and fixes them."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Generator, Iterable, Mapping

import torch
from torch.fx import Node

from poros_py.builder.failures import Outcome, Search, around_failures
from poros_py.capture.captured_model import CapturedModel
from poros_py.errors import PorosError
from poros_py.graph.metadata import key_of
from poros_py.graph.types import HALF_DTYPES, tensor_types
from poros_py.lowering.precision import resolved
from poros_py.network.registry import users_converter_for
from poros_py.overrides import Overrides
from poros_py.progress import log, say
from poros_py.report import Agreement
from poros_py.runtime.executable import Executable
from poros_py.verification.blame import blame, suspects
from poros_py.verification.comparison import Tolerance, errors
from poros_py.verification.conditioning import Conditioning
from poros_py.verification.judge import Finding, Judge
from poros_py.verification.rounding_repair import AIM, ROUNDING_AT_MOST, Repair, RoundingRepair
from poros_py.verification.samples import describe
from poros_py.verification.ties import deciding_ties
from poros_py.verification.tolerances import TOLERANCES, coarsest_precision, least_bound
from poros_py.verification.trial import Trial, Trials

__all__ = ["TOLERANCES", "Finding", "Verifier", "coarsest_precision"]

MAX_REPAIRS = 8
"""By bisection."""
SINGLE_REPAIRS = 2
PREFIX_AIMS = (AIM, AIM / 4, 0.0)
"""The share of the tolerance to aim for, in each repair of a model that magnifies its rounding."""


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
        self._options, self._trials = captured.options, trials
        self._judge = Judge(captured, index, tolerances, states)
        self._rounding = RoundingRepair(captured, index, trials, self._judge)
        self._tests_converters = tolerances is not TOLERANCES
        self._repairs = 0
        self._prefix_aims = iter(PREFIX_AIMS)
        self.agreement: list[Agreement] = []

    def search(self, executable: Executable) -> Search:
        """Settles on the executable, or on one that agrees with some ops in float32 or PyTorch."""
        while finding := self.first_mismatch(executable):
            log.debug("The error is %.2g times what is allowed: %s", finding.excess, finding)
            say("The results differ; looking for the op at fault")
            executable = (yield from self._rounding.of(finding)) or (
                yield from self._for_another_cause(finding)
            )
        self._rounding.forget()
        return executable

    def rebuilt(self, finding: Finding, overrides: Overrides) -> Search:
        """Builds under other overrides, with the finding's rounding or ties repaired."""
        finding = finding._replace(overrides=overrides)
        repaired = yield from self._rounding.of(finding)
        if not repaired and not self._judge.is_strict:
            repaired = yield from self._for_ties(finding)
        return repaired or (yield from self._built(overrides))

    def first_mismatch(self, executable: Executable, more: Iterable[Trial] = ()) -> Finding | None:
        """Runs the trials until one differs, and repairs nothing. It fills `agreement`."""
        self.agreement = []
        for trial in itertools.chain(self._trials, more):
            if (finding := self._judge.finding(executable, trial)).text:
                return finding
            if not trial.is_random and not trial.is_extra:
                measured = errors(finding.actual, trial.expected)
                self.agreement.append(Agreement(describe(trial.inputs), *measured))
        return None

    def _built(self, overrides: Overrides) -> Search:
        return around_failures(self._nodes, overrides, self._options)

    def _for_another_cause(self, finding: Finding) -> Search:
        self._rounding.forget()
        if self._judge.is_strict:  # A result near 0 may be the noise of a sum that cancels.
            self._judge.relax()
            return finding.executable
        self._judge.refuse_if_too_tight(finding, finding.actual)
        repaired = (yield from self._for_ties(finding)) or (
            yield from self._for_conditioning(finding)
        )
        return repaired or (yield from self._for_a_fault(finding))

    def _for_ties(self, finding: Finding) -> Repair:
        """Leaves to PyTorch each top-k or sort whose order among equals decides the result."""
        if self._tests_converters:
            return None
        try:
            tied = deciding_ties(self._variant, self._options, finding, self._judge)
        except (PorosError, RuntimeError, IndexError) as error:
            log.debug("The graph cannot be emulated: %s", error)
            return None
        if not tied:
            return None
        cause = "the result depends on the order of equal values, which PyTorch leaves open"
        way_out = "use torch.sort(stable=True) to fix that order"
        if not self._options.fallback:
            sentence = finding.naming(tied[0], "op that meets equal values")
            raise self._judge.error(f"{sentence}: {cause}; {way_out}", finding)
        overrides = finding.overrides.with_torch(map(key_of, tied), f"{cause}; {way_out}")
        return (yield from self._built(overrides))

    def _for_conditioning(self, finding: Finding) -> Repair:
        """Leaves the start of a model to PyTorch, if the rest magnifies the source's rounding."""
        if self._tests_converters or math.isinf(finding.excess):
            return None
        trial = finding.trial
        try:
            model = Conditioning(self._variant, self._options, trial, self._judge)
            if not finding.excess / ROUNDING_AT_MOST <= (own := model.excess()) < math.inf:
                return None
            aim = next(self._prefix_aims, None) if self._options.fallback else None
            start = None if aim is None else model.start_for(aim * own / finding.excess)
        except (PorosError, RuntimeError, IndexError) as error:
            log.debug("The graph cannot be emulated: %s", error)
            return None
        cause = "the model magnifies the rounding of its own dtypes, in PyTorch too"
        bound = least_bound(finding.actual, trial.expected)
        way_out = f"pass tolerance={bound:g}" if bound < 1 else "pass verify=False"
        if start is None:
            raise self._judge.error(f"{finding}; {cause}. To accept that, {way_out}", finding)
        if aim == AIM:
            log.warning("poros_py: %s, so PyTorch runs its start; or else %s", cause, way_out)
        reason = f"{cause}; to compile this op, {way_out}"
        return (yield from self._built(finding.overrides.with_torch(range(start), reason)))

    def _for_a_fault(self, finding: Finding) -> Search:
        """Moves the first op that diverges to float32, or to PyTorch."""
        culprit = yield from self._first_to_diverge(finding.executable, finding.trial)
        if culprit is None:
            raise self._judge.error(
                f"{finding}, even with every op in PyTorch; the model does something that a "
                "trace cannot see, such as keeping state in Python, using NumPy or taking another "
                "path when it is exported; poros.optimize(model, run) compiles the other parts",
                finding,
            )
        repaired = self._moved(finding, culprit)
        is_allowed = self._options.fallback or (
            self._options.precision == "auto" and repaired.in_torch == finding.overrides.in_torch
        )
        advice = "keep it in PyTorch with torch_ops, or use a higher precision"
        if not is_allowed or self._repairs == MAX_REPAIRS:
            raise self._judge.blamed(finding, culprit, "first op that diverges", advice)
        nodes = suspects(finding.executable, culprit)
        if any(users_converter_for(node.target) for node in nodes):
            sentence = finding.naming(culprit, "first op that diverges")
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
            differs = self._judge.finding((yield from self._built(overrides)), trial).text
            low, high = (low, count) if differs else (count + 1, high)
        return self._nodes[keys[low - 1]] if low else None

    def _moved(self, finding: Finding, culprit: Node) -> Overrides:
        overrides, key = finding.overrides, key_of(culprit)
        precision = resolved(self._options, overrides).precision
        is_exact = key in overrides.in_float32 and key not in overrides.in_tf32
        is_half_itself = any(x.dtype in HALF_DTYPES for x in tensor_types(culprit))
        if precision in ("fp16", "bf16") and not is_exact and not is_half_itself:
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
