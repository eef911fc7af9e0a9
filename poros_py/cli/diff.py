"""`poros diff`: two models side by side."""

from typing import Annotated

import typer

from poros_py.cli import flags
from poros_py.cli.terminal import (
    FOUND_A_FAULT,
    check_writable,
    import_torch,
    show,
    working,
    write_page,
)


def diff(
    first: Annotated[str, typer.Argument(metavar="A", help=flags.MODEL_HELP, show_default=False)],
    second: Annotated[str, typer.Argument(metavar="B", help="Another.", show_default=False)],
    inputs: flags.Inputs = None,
    precision: flags.LayersPrecision = flags.Precision.tf32,
    executor: flags.ExecutorOption = flags.Executor.auto,
    html: flags.Html = None,
    as_json: flags.Json = False,
) -> None:
    """Compare two models' ops, layers and results.

    Either may be Paddle or PyTorch. Exits with 1 if their results differ on the same inputs.
    """
    with working(as_json):
        check_writable(html)
        import_torch()
        from poros_py import inspection
        from poros_py.cli.models import arguments_for, find_model

        a, b = find_model(first), find_model(second)
        args, kwargs = arguments_for([a, b], inputs)
        result = inspection.diff(
            a.model,
            b.model,
            args,
            kwargs=kwargs,
            precision=precision.value,
            executor=executor.value,
        )
        if html:
            write_page(html, result.to_html())
    if as_json or not html:
        show(result, as_json)
    else:
        print(result.verdict)
    if not result.matches:
        raise typer.Exit(FOUND_A_FAULT)
