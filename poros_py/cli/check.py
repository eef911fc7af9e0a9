"""`poros check`: compile a model, compare it with its source, and print the report."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer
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
    precision: Annotated[
        flags.Precision | None,
        typer.Option(case_sensitive=False, help="Default: the model's own dtypes."),
    ] = None,
    executor: flags.ExecutorOption = flags.Executor.auto,
    no_fallback: Annotated[
        bool, typer.Option("--no-fallback", help="Fail if an op does not convert.")
    ] = False,
    torch_ops: Annotated[
        list[str] | None,
        typer.Option(metavar="OPS", help="Ops to keep in PyTorch, such as aten.relu,aten.add."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Compile a model and compare it with its source.

    Exits with 1 if the results differ, even where moving an op to float32 or to PyTorch mends that.
    """
    with working(as_json):
        import_torch()
        from poros_py.cli.models import arguments_for, find_model
        from poros_py.compiler import Compilation
        from poros_py.frontends.request import Request
        from poros_py.options import Options, executor_device, op_names

        kept = op_names(",".join(torch_ops or ()).replace(",", " ").split())
        named = find_model(model)
        request = Request.of(named.model, *arguments_for([named], inputs))
        device = executor_device(executor.value, request.device)
        options = Options(precision.value if precision else None, not no_fallback, kept, device)
        verdict = _verify(Compilation(request, options))
    show(verdict, as_json, is_fine=not verdict.mismatches)


@dataclass(frozen=True)
class Verdict:
    report: Report | None
    """None after a mismatch that verification could not mend."""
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
    from poros_py.assembly.assembler import explained
    from poros_py.verification.verifier import TOLERANCES

    before = [assembly.overrides for assembly in compilation.assemblies]
    try:
        report = compilation.finish(TOLERANCES).report
    except MismatchError as error:
        return Verdict(None, [str(error)])
    moved = [
        str(explained(assembler.nodes[key], reason))
        for assembler, first, assembly in zip(
            compilation.assemblers, before, compilation.assemblies, strict=True
        )
        for key, reason in {**assembly.overrides.in_float32, **assembly.overrides.in_torch}.items()
        if key not in first.in_torch and assembler.nodes[key].op == "call_function"
    ]
    return Verdict(report, list(dict.fromkeys(moved)))
