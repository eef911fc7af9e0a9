"""`poros diff`: two models side by side, and where their values part."""

import logging
from typing import Annotated, Any

import typer
from rich.console import Group

from poros_py.cli import flags
from poros_py.cli.outputs import check_outputs
from poros_py.cli.terminal import FOUND_A_FAULT, import_torch, show, working, write_page
from poros_py.errors import PorosError

log = logging.getLogger("poros_py")


def diff(
    first: Annotated[str, typer.Argument(metavar="A", help=flags.MODEL_HELP, show_default=False)],
    second: Annotated[
        str | None,
        typer.Argument(
            metavar="[B]",
            help="Another. Without it, A is compared with itself in --precision fp16 or bf16.",
            show_default=False,
        ),
    ] = None,
    inputs: flags.Inputs = None,
    copy_weights: Annotated[
        bool,
        typer.Option(
            "--copy-weights",
            help="First copy the Paddle model's weights into the other, or else A's into B. "
            "No file is changed.",
        ),
    ] = False,
    layers: Annotated[
        bool, typer.Option(help="Build both models, to list their ops and layers side by side.")
    ] = True,
    precision: flags.LayersPrecision = flags.Precision.tf32,
    executor: flags.ExecutorOption = flags.Executor.auto,
    html: flags.Html = None,
    as_json: flags.Json = False,
) -> None:
    """Find where two models' values part, and compare their ops, layers and results.

    Either may be Paddle or PyTorch. Exits with 1 if they diverge on the same inputs.
    """
    words = [first] if second is None else [first, second]
    with working(as_json):
        check_outputs([html], words, inputs)
        if copy_weights and second is None:
            raise PorosError("--copy-weights needs two models; name the port too")
        import_torch()
        from poros_py import inspection
        from poros_py.cli.models import arguments_for, find_model
        from poros_py.inspection import page, tables

        named = list(map(find_model, words))
        args, kwargs = arguments_for(named, inputs)
        models = [each.model for each in named]
        copied = _copied(models, args, kwargs) if copy_weights else {}
        result = inspection.diff(
            models[0],
            models[1] if second else None,
            args,
            kwargs=kwargs,
            precision=precision.value,
            executor=executor.value,
        )
    if not html and not as_json:  # The layers may take a minute, and this is what is waited for.
        show(_Part(tables.of_values(result.values)), as_json)
    with working(as_json):
        if html:
            log.warning("%s", tables.as_text(Group(*tables.of_divergences(result.values))))
            write_page(html, page.of_two(result, layers))
        data = (result.to_dict() if layers else result.findings()) if as_json else {}
        levels = list(tables.of_levels(result)) if layers and not html and not as_json else []
    if as_json or not html:
        show(_Part([*levels, *tables.of_results(result)], data | copied), as_json)
    else:
        print(result.verdict)
    if result.divergences:
        raise typer.Exit(FOUND_A_FAULT)


class _Part(Group):
    """Some of a diff, as `show` takes it."""

    def __init__(self, renderables: Any, data: dict[str, Any] | None = None) -> None:
        super().__init__(*renderables)
        self._data = data or {}

    def to_dict(self) -> dict[str, Any]:
        return self._data


def _copied(models: list[Any], args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    from poros_py.frontends.paddle.live import is_layer
    from poros_py.inspection import copy_weights

    a, b = (is_layer(each) or getattr(each, "framework", "") == "Paddle" for each in models)
    source, port = reversed(models) if b and not a else models
    copied = copy_weights(source, port, args, kwargs=kwargs)
    if not copied.unset and not copied.unused:  # Otherwise it has said so itself.
        log.warning("%s", copied)
    return {"copied_weights": vars(copied)}
