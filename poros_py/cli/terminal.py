"""Results go to stdout; progress, warnings and errors go to stderr."""

import contextlib
import json
import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import typer
from rich.console import Console
from rich.text import Text

from poros_py.errors import PorosError, first_line

FOUND_A_FAULT = 1
COULD_NOT_RUN = 2
PIPED_WIDTH = 160

log = logging.getLogger("poros_py")


class Result(Protocol):
    """What a command shows: as text through Rich, or as JSON."""

    def to_dict(self) -> dict[str, Any]: ...


def show(result: Result, as_json: bool, is_fine: bool = True) -> None:
    if as_json:
        # JSON has no infinity or NaN, so they become null.
        data = json.loads(json.dumps(result.to_dict()), parse_constant=lambda _: None)
        print(json.dumps(data, indent=2))
    else:
        Console(width=None if sys.stdout.isatty() else PIPED_WIDTH).print(result)
    if not is_fine:
        raise typer.Exit(FOUND_A_FAULT)


def write_page(page: Path, html: str) -> None:
    try:
        page.write_text(html, encoding="utf-8")
    except OSError as error:
        raise PorosError(f"{page} cannot be written ({error.strerror}); choose another") from error
    log.warning("Wrote %s", page)


@contextlib.contextmanager
def working(as_json: bool) -> Iterator[None]:
    """Shows progress, keeps a model's own prints off stdout, and ends on an error's message."""
    try:
        with _progress(), contextlib.redirect_stdout(sys.stderr):
            yield
    except PorosError as error:
        print(f"error: {error}", file=sys.stderr)
        if as_json:
            print(json.dumps({"error": str(error)}))
        raise typer.Exit(COULD_NOT_RUN) from None


def import_torch() -> None:
    log.debug("Importing PyTorch")
    try:
        import torch  # noqa: F401
    except (ImportError, OSError) as error:
        raise PorosError(
            f"PyTorch cannot be imported ({first_line(error)}); run `poros doctor`"
        ) from error


@contextlib.contextmanager
def _progress() -> Iterator[None]:
    handler, level, propagate = _Stages(), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    log.propagate = False  # A model's file may set up logging, which would repeat each line.
    try:
        with handler.spinner if handler.console.is_interactive else contextlib.nullcontext():
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


class _Stages(logging.Handler):
    """The current stage beside a spinner on a terminal; elsewhere, a line for each."""

    def __init__(self) -> None:
        super().__init__()
        self.console = Console(stderr=True, soft_wrap=True)
        self.spinner = self.console.status("")
        self._start = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno > logging.DEBUG:
            self.console.print(Text(message))
        elif self.console.is_interactive:
            self.spinner.update(Text(message))
        else:
            self.console.print(Text(f"{time.monotonic() - self._start:5.1f} s  {message}"))
