"""Makes the report of a compiled model."""

import math
from collections.abc import Mapping, Sequence

from torch.fx import Node

from poros_py.capture.captured_model import CapturedModel
from poros_py.graph.types import draws_random_numbers
from poros_py.lowering.precision import resolved
from poros_py.observations import observe
from poros_py.overrides import Overrides
from poros_py.program import explained
from poros_py.report import Fallback, Report
from poros_py.runtime.executable import Executable
from poros_py.verification.tolerances import tolerance_of

STAGES = ("capture", "lower", "build", "load", "tune", "verify")
_BY_BITS = (None, "bf16", "fp16", "tf32", "fp32")


def report_of(
    captured: CapturedModel, executables: Sequence[Executable], seconds: Mapping[str, float]
) -> Report:
    options, overrides = captured.options, [each.program.overrides for each in executables]
    chosen = [resolved(options, each).precision for each in overrides]
    report = Report(captured.name, options.executor, max(chosen, key=_BY_BITS.index))
    reasons = (_precision_reason(captured, index, each) for index, each in enumerate(overrides))
    report.precision_reason = " ".join(dict.fromkeys(filter(None, reasons)))
    report.conditions, report.agreement = list(captured.conditions), list(captured.agreement)
    report.seconds = {stage: seconds[stage] for stage in STAGES if stage in seconds}
    for nodes, executable in zip(captured.nodes, executables, strict=True):
        program = executable.program
        report.engines += [engine.summary() for engine in executable.engines]
        report.fallbacks += program.fallbacks
        report.conversions += program.conversions
        report.refusals += program.refusals
        report.rewrites = list(dict.fromkeys([*report.rewrites, *program.rewrites]))
        report.kept_in_float32 += _raised(nodes, program.overrides)
        report.cuts += _explained(nodes, program.overrides.cuts)
        notes = [*report.profile_notes, program.overrides.profiles.note, program.why_no_ladder]
        report.profile_notes = list(dict.fromkeys(filter(None, notes)))
    worst = max((each.max_error for each in report.agreement), default=None)
    observe(captured.options.device, worst)
    return report


def _explained(nodes: Sequence[Node], reasons: Mapping[int, str]) -> list[Fallback]:
    ops = [key for key in sorted(reasons) if nodes[key].op == "call_function"]
    return [explained(nodes[key], reasons[key]) for key in ops]


def _raised(nodes: Sequence[Node], overrides: Overrides) -> list[Fallback]:
    reasons = {
        key: reason + "; TF32 is enough" * (key in overrides.in_tf32)
        for key, reason in overrides.in_float32.items()
    }
    return _explained(nodes, reasons)


def _precision_reason(captured: CapturedModel, index: int, overrides: Overrides) -> str:
    """What a variant computes in and why, as sentences. Empty if that is just what was asked."""
    precision, why = resolved(captured.options, overrides).precision, overrides.precision_reason
    count = len(_raised(captured.nodes[index], overrides))
    changes = [f"{count} op{'s' * (count > 1)} in float32"] * bool(count)
    changes += ["matmuls that accumulate in float32"] * bool(overrides.accumulation)
    choice = precision or "The model's own precision"
    choice += f", with {' and '.join(changes)}," if changes else ""
    bound = tolerance_of(captured, index).relative_l2
    if math.isinf(bound):
        return ""  # The model has no floats.
    because = f": {why}." if why else "."
    if captured.options.precision != "auto":
        return f"{choice} is within the tolerance of {bound:g}{because}" if changes else ""
    if draws_random_numbers(captured.variants[index].graph):
        return f"Auto chose {precision}: the model draws random numbers, so values go unverified."
    return f"Auto chose {choice} as the fastest within the tolerance of {bound:g}{because}"
