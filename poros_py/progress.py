"""The stages of a compile: their seconds for the report, and a line in a terminal or notebook."""

import contextlib
import logging
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TextIO

QUIET_SECONDS = 2.0
"""A compile that ends sooner shows nothing."""

log = logging.getLogger("poros_py")
_status: ContextVar[list[str]] = ContextVar("status")


def say(text: str) -> None:
    """Logs what is being done now, and shows it if a line is being shown."""
    log.debug("%s", text)
    _status.get([])[:] = [text]


@contextlib.contextmanager
def timed(seconds: dict[str, float], stage: str) -> Iterator[None]:
    """Adds the time that the block takes to the stage's."""
    start = time.perf_counter()
    try:
        yield
    finally:
        seconds[stage] = seconds.get(stage, 0.0) + time.perf_counter() - start


@contextlib.contextmanager
def shown() -> Iterator[None]:
    """Keeps one line of stderr up to date with what `say` is told, where a person is watching."""
    stream = given = sys.stderr
    is_notebook = type(stream).__module__.startswith("ipykernel")
    if _status.get(None) or not (is_notebook or (stream and stream.isatty())):
        yield
        return
    if stream is sys.__stderr__:  # The descriptor itself is diverted while TensorRT loads.
        stream = open(os.dup(2), "w", errors="replace")  # noqa: SIM115
    status, done = ["Starting"], threading.Event()
    token = _status.set(status)
    ticker = threading.Thread(target=_tick, args=(stream, status, done), daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
        _status.reset(token)
        if stream is not given:
            stream.close()


def _tick(stream: TextIO, status: list[str], done: threading.Event) -> None:
    # A carriage return is all that both a terminal and a notebook understand.
    start, width, line = time.monotonic(), min(shutil.get_terminal_size().columns, 100) - 1, ""
    done.wait(QUIET_SECONDS)
    while not done.is_set():
        line = f"poros_py: {time.monotonic() - start:.0f} s, {status[0]}"
        print(f"\r{line:{width}.{width}}", end="\r", file=stream, flush=True)
        done.wait(0.25)
    if line:
        print(f"\r{'':{width}}", end="\r", file=stream, flush=True)
