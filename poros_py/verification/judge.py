"""Compares an executable with the source on one trial, and words the error for a mismatch."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from poros_py.capture.captured_model import CapturedModel
from poros_py.errors import PorosError
from poros_py.network.crashes import is_under_test
from poros_py.network.registry import users_converter_for
from poros_py.observations import observe
from poros_py.overrides import Overrides
from poros_py.program import explained
from poros_py.progress import say
from poros_py.runtime.executable import Executable
from poros_py.runtime.stderr import without_tensorrts_noise
from poros_py.verification.blame import ResultsDiffer, blame, suspects, worst_error
from poros_py.verification.comparison import Tolerance, excess, mismatches
from poros_py.verification.samples import describe
from poros_py.verification.tolerances import (
    ANY_VALUES,
    first_tolerance,
    least_bound,
    loosest_of,
    tolerance_of,
)
from poros_py.verification.trial import Trial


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

    def naming(self, culprit: Node, role: str) -> str:
        at_fault = explained(culprit, "")
        return f"{self}. The {role} is {at_fault.op} at {at_fault.source}"


class Judge:
    """Holds one variant to its tolerances. `states` are the compiled model's own."""

    def __init__(
        self,
        captured: CapturedModel,
        index: int,
        tolerances: Mapping[str, Tolerance],
        states: dict[int, torch.Tensor],
    ) -> None:
        self._options, self._states = captured.options, states
        self._final = tolerance_of(captured, index, tolerances)
        self._tolerance = first_tolerance(captured, index, self._final)
        self._loosest = loosest_of(captured, index)

    @property
    def is_strict(self) -> bool:
        """Whether results near 0 are held to a relative error too."""
        return self._tolerance != self._final

    def relax(self) -> None:
        self._tolerance = self._final

    def finding(self, executable: Executable, trial: Trial) -> Finding:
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
        return finding(actual, "; ".join(found[0][:3]), self.excess(trial, actual))

    def excess(self, trial: Trial, actual: Any, expected: Any = None) -> float:
        """The error against the source's result or another, as a multiple of what is allowed."""
        expected = trial.expected if expected is None else expected
        return min(excess(actual, expected, each) for each in self._tolerances(trial))

    def is_usual(self, trial: Trial, actual: Any) -> bool:
        """Whether the result would pass if the user had set no tolerance."""
        return not any(mismatches(actual, trial.expected, self._loosest))

    def _tolerances(self, trial: Trial) -> list[Tolerance]:
        """A result must be within one. A tight tolerance was chosen for the user's own values."""
        if trial.is_random:
            return [ANY_VALUES]
        return [self._tolerance, self._loosest] if trial.is_extra else [self._tolerance]

    def refuse_if_too_tight(self, finding: Finding, best: Any) -> None:
        """Raises if the best result misses the user's tolerance by float rounding alone."""
        if (bound := self._options.tolerance) is not None and self.is_usual(finding.trial, best):
            enough = least_bound(best, finding.trial.expected, bound)
            raise self.error(
                f"a tolerance of {bound:g} is finer than the model's own dtypes compute: "
                f"{finding}; give one of {enough:g} or more",
                finding,
            )

    def blamed(self, finding: Finding, culprit: Node, role: str, advice: str) -> ResultsDiffer:
        nodes, message = suspects(finding.executable, culprit), finding.naming(culprit, role)
        if not any(users_converter_for(node.target) for node in nodes) and not is_under_test():
            message += f"; {advice}"
        return self.error(f"{message}\n{blame(finding.executable, nodes)}", finding)

    def error(self, message: str, finding: Finding) -> ResultsDiffer:
        error, trial = ResultsDiffer(message.rstrip()), finding.trial
        error.tensors = {"inputs": trial.inputs, "expected": trial.expected}
        if finding.actual is not None:
            error.tensors["actual"] = finding.actual
            observe(self._options.device, worst_error(finding.actual, trial.expected))
        return error
