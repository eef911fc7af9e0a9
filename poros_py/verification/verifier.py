"""Compares an assembly with its source. On a mismatch, finds the op at fault and fixes it."""

import bisect
import dataclasses
import logging
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from poros_py.assembly.assembler import Assembler, Assembly, Overrides, explained
from poros_py.errors import MismatchError, PorosError
from poros_py.graph.evaluation import run_graph
from poros_py.graph.metadata import Place, key_of, place_of
from poros_py.graph.torch_private import pytree
from poros_py.graph.types import all_nodes, tensor_types
from poros_py.report import Agreement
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

log = logging.getLogger("poros_py")


def coarsest_precision(assembler: Assembler) -> str:
    """The option, unless the model's own dtypes are coarser."""
    dtypes = {each.dtype for node in assembler.nodes for each in tensor_types(node)}
    asked = assembler.options.precision
    for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        if dtype in dtypes or asked == name:
            return name
    return asked or "fp32" if any(dtype.is_floating_point for dtype in dtypes) else "exact"


class Verifier:
    def __init__(self, assembler: Assembler, trials: Sequence[Trial], tolerance: Tolerance) -> None:
        self._assembler = assembler
        self._trials = trials
        self._tolerance = tolerance
        self.agreement: list[Agreement] = []

    def verified(self, assembly: Assembly) -> Assembly:
        """The assembly, or one that agrees because some ops stay in float32 or in PyTorch."""
        for repairs in range(MAX_REPAIRS + 1):
            self.agreement = []
            failures = ((trial, self._mismatch(assembly, trial)) for trial in self._trials)
            trial, mismatch = next(((t, m) for t, m in failures if m), (None, None))
            if trial is None:
                break
            log.debug("The results differ; looking for the op at fault")
            culprit = self._first_to_diverge(assembly, trial)
            finding = f"at inputs ({describe(trial.inputs)}), {mismatch}"
            if culprit is None:
                raise MismatchError(
                    f"{finding}, even with every op in PyTorch; the model does something that a "
                    "trace cannot see, such as keeping state in Python or using NumPy"
                )
            overflows = self._overflows(trial)
            verb = "overflows float16" if key_of(culprit) in overflows else "diverges"
            if not self._assembler.options.fallback or repairs == MAX_REPAIRS:
                at_fault = explained(culprit, "")
                raise MismatchError(
                    f"{finding}. The first op that {verb} is {at_fault.op} at {at_fault.source}; "
                    "keep it in PyTorch with torch_ops, or use a higher precision"
                )
            repaired = self._repair(assembly.overrides, culprit, overflows, str(mismatch))
            if repairs >= SINGLE_REPAIRS and not overflows:
                repaired = self._widened_from(repaired, culprit)
            assembly = self._assembler.assemble(repaired)
        return assembly

    def _mismatch(self, assembly: Assembly, trial: Trial) -> str | None:
        log.debug("Comparing with the source at %s", describe(trial.inputs))
        try:
            actual = trial.actual(assembly.route, self._assembler.states.values())
        except torch.OutOfMemoryError:
            raise
        except (PorosError, RuntimeError, IndexError) as error:
            return f"the compiled model fails: {error}"
        tolerance = ANY_VALUES if trial.is_random else self._tolerance
        found = list(mismatches(actual, trial.expected, tolerance))
        if not found and not trial.is_random:
            self.agreement.append(
                Agreement(describe(trial.inputs), *errors(actual, trial.expected))
            )
        return "; ".join(found[:3]) or None

    def _first_to_diverge(self, assembly: Assembly, trial: Trial) -> Node | None:
        """Bisects on how many ops run in engines. Only the final result is ever compared, so
        TensorRT fuses as it otherwise would, and no op needs a tolerance of its own."""
        converted = (node for node in all_nodes(assembly.graph) if place_of(node) is Place.ENGINE)
        keys = sorted({key_of(node) for node in converted})
        keys = [key for key in keys if self._assembler.nodes[key].target is not operator.getitem]

        def differs(count: int) -> bool:
            overrides = assembly.overrides.with_torch(keys[count:], "on trial")
            return self._mismatch(self._assembler.assemble(overrides), trial) is not None

        count = bisect.bisect_left(range(len(keys)), True, key=differs)
        return self._assembler.nodes[keys[count - 1]] if count else None

    def _overflows(self, trial: Trial) -> dict[int, str]:
        """The ops that make or take a value too large for float16."""
        found: dict[int, str] = {}
        if self._assembler.options.precision != "fp16":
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
            run_graph(self._assembler.variant.graph, inputs, trial.sizes, visit)
        return found

    def _repair(
        self, overrides: Overrides, culprit: Node, overflows: dict[int, str], mismatch: str
    ) -> Overrides:
        key, precision = key_of(culprit), self._assembler.options.precision
        if precision in ("fp16", "bf16") and key not in overrides.in_float32:
            return overrides.with_float32({key: f"in {precision}, {mismatch}", **overflows})
        without = {other: why for other, why in overrides.in_float32.items() if other != key}
        overrides = dataclasses.replace(overrides, in_float32=without)
        return overrides.with_torch([key], f"in an engine it is the first to diverge: {mismatch}")

    def _widened_from(self, overrides: Overrides, culprit: Node) -> Overrides:
        """Where rounding errors add up over many ops, no few of them are to blame."""
        key, precision = key_of(culprit), self._assembler.options.precision
        if key not in overrides.in_float32:
            return overrides
        later = range(key, len(self._assembler.nodes))
        reason = f"in {precision}, rounding errors have added up by here"
        return overrides.with_float32(dict.fromkeys(later, reason))
