"""`poros compile`: compile a model, verify it, and save it."""

from pathlib import Path
from typing import Annotated

import typer

from poros_py.cli import flags
from poros_py.cli.outputs import check_outputs
from poros_py.cli.terminal import import_torch, log, show, working
from poros_py.errors import PorosError


def compile(
    model: flags.Model,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="The .poros file to write."),
    ] = None,
    plan: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write the raw plan, and its tensors' names to FILE.json."
        ),
    ] = None,
    inputs: flags.Inputs = None,
    precision: flags.PrecisionOption = None,
    executor: flags.ExecutorOption = flags.Executor.auto,
    no_fallback: flags.NoFallback = False,
    torch_ops: flags.TorchOps = None,
    tune: flags.Tune = False,
    as_json: flags.Json = False,
    repro_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="Write a script there for each network that TensorRT fails on."
        ),
    ] = None,
    checks: flags.Checks = False,
    tolerance: flags.Tolerance = None,
    accumulate_fp32: flags.AccumulateFp32 = False,
    pin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SHAPES",
            help="A dynamic shape to run at static speed: 6x3x224x224, or 4x64,4x64.",
        ),
    ] = None,
    no_ladder: Annotated[
        bool, typer.Option("--no-ladder", help="Pin no batch sizes but those of opt and --pin.")
    ] = False,
) -> None:
    """Compile a model, compare it with its source, and save it."""
    with working(as_json):
        if output is None and plan is None:
            raise PorosError("there is nowhere to write to; give -o model.poros, or --plan")
        if checks and plan is not None:
            raise PorosError("a raw plan cannot raise, so --checks needs -o model.poros alone")
        if pin and output is None:
            raise PorosError("a raw plan has one profile, so --pin needs -o model.poros")
        check_outputs([output, plan, plan and Path(f"{plan}.json")], [model], inputs)
        import_torch()
        from poros_py.cli.models import compilation_of
        from poros_py.cli.shapes import parse_shapes
        from poros_py.compiled import CompiledModel
        from poros_py.verification.tolerances import TOLERANCES

        compilation = compilation_of(
            model,
            inputs,
            precision,
            executor,
            no_fallback,
            torch_ops,
            tune=tune,
            repro_dir=repro_dir,
            checks=checks,
            tolerance=tolerance,
            accumulate_fp32=accumulate_fp32,
            pins=output is not None,
            shapes=list(map(parse_shapes, pin or ())),
            ladder=not no_ladder,
        )
        compiled = CompiledModel(compilation.finish(TOLERANCES))
        if output is not None:
            compiled.save(output)
            log.warning("Wrote %s", output)
        if plan is not None:
            compiled.export_plan(plan)
            log.warning("Wrote %s and %s.json", plan, plan)
    show(compiled.report, as_json)
