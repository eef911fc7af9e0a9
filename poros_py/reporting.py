"""Makes the report of a compiled model."""

from collections.abc import Mapping, Sequence

from poros_py.capture.captured_model import CapturedModel
from poros_py.observations import observe
from poros_py.program import explained
from poros_py.report import Report
from poros_py.runtime.executable import Executable

STAGES = ("capture", "lower", "build", "load", "tune", "verify")


def report_of(
    captured: CapturedModel, executables: Sequence[Executable], seconds: Mapping[str, float]
) -> Report:
    report = Report(captured.name, captured.options.executor, captured.options.precision)
    report.conditions, report.agreement = list(captured.conditions), list(captured.agreement)
    report.seconds = {stage: seconds[stage] for stage in STAGES if stage in seconds}
    for nodes, executable in zip(captured.nodes, executables, strict=True):
        program = executable.program
        report.engines += [engine.summary() for engine in executable.engines]
        report.fallbacks += program.fallbacks
        report.conversions += program.conversions
        report.refusals += program.refusals
        report.rewrites = list(dict.fromkeys([*report.rewrites, *program.rewrites]))
        for listed, reasons in [
            (report.kept_in_float32, program.overrides.in_float32),
            (report.cuts, program.overrides.cuts),
        ]:
            ops = [key for key in sorted(reasons) if nodes[key].op == "call_function"]
            listed += [explained(nodes[key], reasons[key]) for key in ops]
    worst = max((each.max_error for each in report.agreement), default=None)
    observe(captured.options.device, worst)
    return report
