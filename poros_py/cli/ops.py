"""`poros ops`: the ops that have a converter, a decomposition or a Paddle rule."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import typer
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from poros_py.cli import flags
from poros_py.cli.terminal import import_torch, show, working


def ops(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[WORD]...",
            help="Keep the ops that match every word: part of a name, or a whole kind or package.",
            show_default=False,
        ),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """List the converters, decompositions and Paddle rules."""
    wanted = [word.lower().replace("::", ".").removeprefix("torch.ops.") for word in words or ()]
    with working(as_json):
        import_torch()
        found = [op for op in _all_ops() if all(map(op.matches, wanted))]
    show(Listing(sorted(found)), as_json)


class Entry(NamedTuple):
    op: str
    kind: str
    package: str

    def matches(self, word: str) -> bool:
        """Kinds and packages match as whole words, since "conv" is part of "converter"."""
        kind, package = self.kind.lower(), self.package.lower()
        is_whole = word.removesuffix("s") in (kind, *kind.split()) or word == package
        return is_whole or word in self.op.lower()


@dataclass(frozen=True)
class Listing:
    entries: list[Entry]

    def to_dict(self) -> dict[str, Any]:
        return {"ops": [entry._asdict() for entry in self.entries]}

    def __rich_console__(self, *_: Any) -> Iterator[RenderableType]:
        if self.entries:
            table = Table("Op", "Kind", "Package", box=None, pad_edge=False)
            for entry in self.entries:
                table.add_row(*map(Text, entry))
            yield table
        yield Text(
            f"{len(self.entries)} listed. Many more convert through PyTorch's own decompositions; "
            "`poros check` tells for a given model."
        )


def _all_ops() -> Iterator[Entry]:
    import poros_py.converters  # noqa: F401
    from poros_py.frontends.paddle.registry import RULES
    from poros_py.network.registry import (
        converter_for,
        library_ops,
        load_entry_points,
        registered,
        users_converters,
    )

    load_entry_points()
    for op, function in registered().items():
        kind = "converter" if converter_for(op) else "decomposition"
        yield Entry(str(op), kind, _package(function))
    for name, (kind, function) in library_ops().items():
        if name not in map(str, users_converters()):
            yield Entry(name, kind, _package(function))
    for name, rule in RULES.items():
        yield Entry(name, "Paddle rule", _package(rule.function))


def _package(function: Callable[..., Any]) -> str:
    package = str(function.__module__).partition(".")[0]
    return "poros_py" if package == "torch" else package  # Some rules are PyTorch's own functions.
