"""`poros check`: compile a model, compare it with its source, and print the report."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType
from rich.text import Text

from poros_py.cli import flags
from poros_py.cli.terminal import import_torch, show, working
from poros_py.errors import MismatchError
from poros_py.report import Report

if TYPE_CHECKING:
    from poros_py.compiler import Compilation


def check(
    model: flags.Model,
    inputs: flags.Inputs = None,
    precision: flags.PrecisionOption = None,
    executor: flags.ExecutorOption = flags.Executor.auto,
    no_fallback: flags.NoFallback = False,
    torch_ops: flags.TorchOps = None,
    as_json: flags.Json = False,
) -> None:
    """Compile a model and compare it with its source.

    Exits with 1 if the results differ, even where moving an op to float32 or to PyTorch fixes that.
    """
    with working(as_json):
        import_torch()
        from poros_py.cli.models import compilation_of

        verdict = _verify(
            compilation_of(model, inputs, precision, executor, no_fallback, torch_ops)
        )
    show(verdict, as_json, is_fine=not verdict.mismatches)


@dataclass(frozen=True)
class Verdict:
    report: Report | None
    """None after a mismatch that verification could not fix."""
    mismatches: list[str]

    def to_dict(self) -> dict[str, Any]:
        report = self.report and self.report.to_dict()
        return {"matches": not self.mismatches, "mismatches": self.mismatches, "report": report}

    def __rich_console__(self, *_: Any) -> Iterator[RenderableType]:
        if self.report is not None:
            yield from self.report.__rich_console__()
        yield Text(self._summary(), "bold red" if self.mismatches else "bold green")
        yield from (Text(f"  {each}") for each in self.mismatches)

    def _summary(self) -> str:
        if self.report is None:
            return "Mismatch: the compiled model differs from its source."
        if self.mismatches:
            return (
                "Mismatch: the model as first compiled differs from its source. "
                "It matches only with these ops moved, as poros.compile moves them:"
            )
        if not self.report.agreement:
            return (
                "Shapes and dtypes match. The model draws random numbers, so values go unchecked."
            )
        if not self.report.engines:
            return "The results match, but no engine was built: nothing runs in TensorRT."
        return "The results match."


def _verify(compilation: "Compilation") -> Verdict:
    from poros_py.compiled import CompiledModel
    from poros_py.program import explained
    from poros_py.verification.verifier import TOLERANCES

    before = compilation.captured.overrides
    try:
        report = CompiledModel(compilation.finish(TOLERANCES)).report
    except MismatchError as error:
        return Verdict(None, [str(error)])
    moved = [
        str(explained(nodes[key], reason))
        for nodes, first, last in zip(
            compilation.captured.nodes, before, compilation.captured.overrides, strict=True
        )
        for key, reason in {**last.in_float32, **last.in_torch}.items()
        if key not in first.in_torch and nodes[key].op == "call_function"
    ]
    return Verdict(report, list(dict.fromkeys(moved)))
