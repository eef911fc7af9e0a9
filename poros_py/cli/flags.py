"""The arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

Precision = StrEnum("Precision", ["fp32", "tf32", "fp16", "bf16"])
CompilePrecision = StrEnum("CompilePrecision", ["auto", "fp32", "tf32", "fp16", "bf16"])
Executor = StrEnum("Executor", ["auto", "gpu", "simulator"])

MODEL_HELP = "A TorchScript, torch.export, IR or .poros file, a Paddle model, or module:name."

Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="INPUT",
        show_default=False,
        help="One for each input: 1x3x224x224, with ranges 1..32x3x160..224..320x224, with a "
        "name and a dtype ids=1x128:int64, or a .npy file. Default: what the model declares.",
    ),
]
ExecutorOption = Annotated[
    Executor, typer.Option(case_sensitive=False, help="Where engines run; auto prefers the GPU.")
]
LayersPrecision = Annotated[
    Precision,
    typer.Option(
        case_sensitive=False,
        help="What the layers are shown for. tf32 is fp32 less the layers that split operands.",
    ),
]
Html = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Write one page, with the graphs drawn, to this file."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]
PrecisionOption = Annotated[
    CompilePrecision | None,
    typer.Option(
        case_sensitive=False,
        help="auto is the fastest that verifies. Default: the model's own dtypes.",
    ),
]
Tolerance = Annotated[
    float | None,
    typer.Option(
        metavar="ERROR",
        show_default=False,
        help="The relative L2 error to allow. Default: 1e-2 for auto, else the precision's own.",
    ),
]
AccumulateFp32 = Annotated[
    bool, typer.Option("--accumulate-fp32", help="Have fp16 matmuls add in float32.")
]
NoFallback = Annotated[bool, typer.Option("--no-fallback", help="Fail if an op does not convert.")]
TorchOps = Annotated[
    list[str] | None,
    typer.Option(metavar="OPS", help="Ops to keep in PyTorch, such as aten.relu,aten.add."),
]
Tune = Annotated[
    bool, typer.Option("--tune", help="Time other ways to run the model, and keep the fastest.")
]
Checks = Annotated[
    bool,
    typer.Option("--checks", help="Make calls raise on a value that PyTorch refuses: a bad index."),
]
