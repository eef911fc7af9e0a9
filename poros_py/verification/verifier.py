"""Compares an executable with its source. On a mismatch, finds the op at fault and fixes it."""

import contextlib
import dataclasses
import logging
import math
import operator
import re
from collections.abc import Generator, Sequence
from typing import Any

import torch
from torch.fx import Node

from poros_py.builder.failures import Outcome, Search, around_failures
from poros_py.capture.captured_model import CapturedModel
from poros_py.errors import PorosError
from poros_py.graph.evaluation import run_graph
from poros_py.graph.metadata import key_of
from poros_py.graph.origin import origin_of
from poros_py.graph.torch_private import pytree
from poros_py.graph.types import tensor_types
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
from poros_py.verification.comparison import Tolerance, errors, mismatches
from poros_py.verification.samples import describe
from poros_py.verification.trial import Trial

MAX_REPAIRS = 8
SINGLE_REPAIRS = 2

TOLERANCES = {
    "exact": Tolerance(),
    "fp32": Tolerance(atol=1e-6, max_error=1e-3, relative_l2=2e-4, strays=1e-4),
    "tf32": Tolerance(atol=1e-4, max_error=5e-2, relative_l2=2e-2, strays=2e-2),
    "fp16": Tolerance(atol=1e-4, max_error=1e-1, relative_l2=2e-2, strays=2e-2),
    "bf16": Tolerance(atol=1e-3, max_error=3e-1, relative_l2=1e-1, strays=1e-1),
}
ANY_VALUES = Tolerance(atol=math.inf, strays=1.0)
_QUANTIZES = re.compile(r"pd_op\.(\w+_)?quantize_")

log = logging.getLogger("poros_py")


def coarsest_precision(captured: CapturedModel, index: int = 0) -> str:
    """The precision to judge a variant by: the option, unless its own dtypes are coarser."""
    if _quantizes_activations(captured.nodes[index]):
        return "bf16"  # It has 8 bits too: a value that rounds the other way changes all after it.
    dtypes = {each.dtype for node in captured.nodes[index] for each in tensor_types(node)}
    asked = captured.options.precision
    for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        if dtype in dtypes or asked == name:
            return name
    return asked or "fp32" if any(dtype.is_floating_point for dtype in dtypes) else "exact"


def _quantizes_activations(nodes: Sequence[Node]) -> bool:
    """Whether a Paddle op rounds values that depend on the inputs. Rounded weights are exact."""
    computed: set[Node] = set()
    for node in nodes:
        if node.op == "placeholder" or not computed.isdisjoint(node.all_input_nodes):
            computed.add(node)
    return any(_QUANTIZES.match(origin_of(node).op) for node in computed)


class Verifier:
    """Verifies one variant. `states` are the compiled model's own."""

    def __init__(
        self,
        captured: CapturedModel,
        index: int,
        trials: Sequence[Trial],
        tolerance: Tolerance,
        states: dict[int, torch.Tensor],
    ) -> None:
        self._variant, self._nodes = captured.variants[index], captured.nodes[index]
        self._options = captured.options
        self._states = states
        self._loosest = TOLERANCES[coarsest_precision(captured, index)]
        self._trials = trials
        self._tolerance = tolerance
        self.agreement: list[Agreement] = []

    def search(self, executable: Executable) -> Search:
        """Settles on the executable, or on one that agrees with some ops in float32 or PyTorch."""
        for repairs in range(MAX_REPAIRS + 1):
            self.agreement = []
            failures = ((trial, self._mismatch(executable, trial)) for trial in self._trials)
            trial, mismatch = next(((t, m) for t, m in failures if m), (None, None))
            if trial is None:
                break
            say("The results differ; looking for the op at fault")
            culprit = yield from self._first_to_diverge(executable, trial)
            finding = f"at inputs ({describe(trial.inputs)}), {mismatch}"
            if culprit is None:
                raise self._error(
                    f"{finding}, even with every op in PyTorch; the model does something that a "
                    "trace cannot see, such as keeping state in Python or using NumPy",
                    executable,
                    trial,
                )
            overflows, nodes = self._overflows(trial), suspects(executable, culprit)
            is_users = any(users_converter_for(node.target) for node in nodes)
            verb = "overflows float16" if key_of(culprit) in overflows else "diverges"
            at_fault = explained(culprit, "")
            finding += f". The first op that {verb} is {at_fault.op} at {at_fault.source}"
            if not self._options.fallback or repairs == MAX_REPAIRS:
                if not is_users and not is_under_test():
                    finding += "; keep it in PyTorch with torch_ops, or use a higher precision"
                raise self._error(f"{finding}\n{blame(executable, nodes)}", executable, trial)
            if is_users and not overflows:
                log.warning("poros_py: %s\n%s", finding, blame(executable, nodes, False))
            repaired = self._repair(executable.program.overrides, culprit, overflows, str(mismatch))
            if repairs >= SINGLE_REPAIRS and not overflows:
                repaired = self._widened_from(repaired, culprit)
            executable = yield from around_failures(self._nodes, repaired, self._options)
        return executable

    def _error(self, message: str, executable: Executable, trial: Trial) -> ResultsDiffer:
        error = ResultsDiffer(message.rstrip())
        error.tensors = {"inputs": trial.inputs, "expected": trial.expected}
        with contextlib.suppress(PorosError, RuntimeError, IndexError):
            error.tensors["actual"] = actual = trial.actual(executable, self._states.values())
            observe(self._options.device, worst_error(actual, trial.expected))
        return error

    def _mismatch(self, executable: Executable, trial: Trial) -> str | None:
        say(f"Comparing with the source at {describe(trial.inputs)}")
        try:
            with without_tensorrts_noise():
                actual = trial.actual(executable, self._states.values())
        except torch.OutOfMemoryError:
            raise
        except (PorosError, RuntimeError, IndexError) as error:
            return f"the compiled model fails: {error}"
        tolerance = ANY_VALUES if trial.is_random else self._tolerance
        found = list(mismatches(actual, trial.expected, tolerance))
        if found and trial.is_extra:  # A tighter tolerance was chosen for the user's own values.
            found = list(mismatches(actual, trial.expected, self._loosest)) and found
        if not found and not trial.is_random and not trial.is_extra:
            self.agreement.append(
                Agreement(describe(trial.inputs), *errors(actual, trial.expected))
            )
        return "; ".join(found[:3]) or None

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
            count = (low + high) // 2
            overrides = executable.program.overrides.with_torch(keys[count:], "on trial")
            partial = yield from around_failures(self._nodes, overrides, self._options)
            low, high = (low, count) if self._mismatch(partial, trial) else (count + 1, high)
        return self._nodes[keys[low - 1]] if low else None

    def _overflows(self, trial: Trial) -> dict[int, str]:
        """The ops that make or take a value too large for float16."""
        found: dict[int, str] = {}
        if self._options.precision != "fp16":
            return found

        def visit(node: Node, value: Any) -> None:
            for tensor in pytree.tree_leaves(value):
                if (
                    isinstance(tensor, torch.Tensor)
                    and tensor.is_floating_point()
                    and tensor.numel()
                ):
                    largest = float(tensor.nan_to_num(0, 0, 0).abs().max())
                    if largest > torch.finfo(torch.float16).max:
                        found[key_of(node)] = f"its result, {largest:.3g}, overflows float16"
                        for user in node.users:
                            found[key_of(user)] = f"its operand, {largest:.3g}, overflows float16"

        with torch.no_grad():
            inputs = [tensor.cpu() for tensor in trial.inputs]
            run_graph(self._variant.graph, inputs, trial.sizes, visit)
        return found

    def _repair(
        self, overrides: Overrides, culprit: Node, overflows: dict[int, str], mismatch: str
    ) -> Overrides:
        key, precision = key_of(culprit), self._options.precision
        if precision in ("fp16", "bf16") and key not in overrides.in_float32:
            return overrides.with_float32({key: f"in {precision}, {mismatch}", **overflows})
        without = {other: why for other, why in overrides.in_float32.items() if other != key}
        overrides = dataclasses.replace(overrides, in_float32=without)
        return overrides.with_torch([key], f"in an engine it is the first to diverge: {mismatch}")

    def _widened_from(self, overrides: Overrides, culprit: Node) -> Overrides:
        """Keeps every op from the culprit on in float32.

        Where rounding errors add up over many ops, no few of them are to blame.
        """
        key, precision = key_of(culprit), self._options.precision
        if key not in overrides.in_float32:
            return overrides
        later = range(key, len(self._nodes))
        reason = f"in {precision}, rounding errors have added up by here"
        return overrides.with_float32(dict.fromkeys(later, reason))
