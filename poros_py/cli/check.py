"""`poros check`: compile a model, compare it with its source, and print the report."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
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

Modules = Annotated[
    list[str] | None,
    typer.Option(
        "--import",
        metavar="MODULE",
        help="A module or .py file to import first, for its custom ops or converters.",
        show_default=False,
    ),
]


def check(
    model: flags.Model,
    inputs: flags.Inputs = None,
    precision: flags.PrecisionOption = None,
    executor: flags.ExecutorOption = flags.Executor.auto,
    no_fallback: flags.NoFallback = False,
    torch_ops: flags.TorchOps = None,
    as_json: flags.Json = False,
    checks: flags.Checks = False,
    modules: Modules = None,
    repro_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="Write a script there for each network that TensorRT fails on."
        ),
    ] = None,
    tolerance: flags.Tolerance = None,
    accumulate_fp32: flags.AccumulateFp32 = False,
) -> None:
    """Compile a model and compare it with its source.

    Exits with 1 if the results differ, even where moving an op to float32 or to PyTorch fixes that,
    and if a converter of yours crashes. With --precision auto, an op in float32 is no mismatch.
    """
    with working(as_json):
        import_torch()
        from poros_py.cli.models import compilation_of, import_first

        import_first(modules)
        others: dict[str, Any] = {"takes_saved": True, "checks": checks, "repro_dir": repro_dir}
        others |= {"tolerance": tolerance, "accumulate_fp32": accumulate_fp32}
        verdict = _verify(
            compilation_of(model, inputs, precision, executor, no_fallback, torch_ops, **others)
        )
    show(verdict, as_json, is_fine=not verdict.mismatches and not verdict.crashes)


@dataclass(frozen=True)
class Verdict:
    report: Report | None
    """None after a mismatch that verification could not fix."""
    mismatches: list[str]

    @property
    def crashes(self) -> list[str]:
        refusals = self.report.refusals if self.report else []
        return list(dict.fromkeys(each.reason for each in refusals if each.crashed))

    def to_dict(self) -> dict[str, Any]:
        report = self.report and self.report.to_dict()
        return {"matches": not self.mismatches, "mismatches": self.mismatches, "report": report}

    def __rich_console__(self, *_: Any) -> Iterator[RenderableType]:
        if self.report is not None:
            yield from self.report.__rich_console__()
        yield Text(self._summary(), "bold red" if self.mismatches or self.crashes else "bold green")
        yield from (Text(textwrap.indent(each, "  ")) for each in self.mismatches)

    def _summary(self) -> str:
        if self.report is None:
            return "Mismatch: the compiled model differs from its source."
        if self.mismatches:
            return (
                "Mismatch: the model as first compiled differs from its source. "
                "It matches only with these ops moved, as poros.compile moves them:"
            )
        if self.crashes:
            return "The results match, but only without a converter that crashed."
        if not self.report.agreement:
            return (
                "Shapes and dtypes match. The model draws random numbers, so values go unchecked."
            )
        if not self.report.engines:
            return "The results match, but no engine was built: nothing runs in TensorRT."
        return "The results match."


def _verify(compilation: "Compilation") -> Verdict:
    from poros_py.compiled import CompiledModel
    from poros_py.network.registry import users_converter_for
    from poros_py.program import explained
    from poros_py.verification.blame import blame, suspects
    from poros_py.verification.tolerances import TOLERANCES

    before, first_built = compilation.captured.overrides, compilation.executables
    try:
        report = CompiledModel(compilation.finish(TOLERANCES)).report
    except MismatchError as error:
        return Verdict(None, [str(error)])
    moved, is_auto = [], compilation.options.precision == "auto"
    for nodes, first, last, built in zip(
        compilation.captured.nodes, before, compilation.captured.overrides, first_built, strict=True
    ):
        if last.accumulation != first.accumulation and not is_auto:
            moved.append(f"Matmuls accumulate in float32: {last.accumulation}")
        for key, reason in {**({} if is_auto else last.in_float32), **last.in_torch}.items():
            is_new = key not in first.in_torch and first.in_float32.get(key) != reason
            if is_new and nodes[key].op == "call_function":
                parts = suspects(built, nodes[key])
                is_users = any(users_converter_for(part.target) for part in parts)
                converters = blame(built, parts, with_layers=is_users)
                moved.append(f"{explained(nodes[key], reason)}\n{converters}".rstrip())
    return Verdict(report, list(dict.fromkeys(moved)))
