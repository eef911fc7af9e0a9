"""The `poros` command. Its modules import torch only once a command runs, so help is instant."""

import typer

from poros_py.cli import bench, check, compile, diff, doctor, inspect, new_converter, ops

app = typer.Typer(
    help="Compile PyTorch and Paddle models to TensorRT, and show that the result is right.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS = (
    check.check,
    compile.compile,
    bench.bench,
    inspect.inspect,
    diff.diff,
    ops.ops,
    new_converter.new_converter,
    doctor.doctor,
)
for _command in _COMMANDS:
    app.command()(_command)


def main() -> None:
    app(prog_name="poros")
