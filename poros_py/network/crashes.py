"""What happens when a converter has a bug: a reason to fall back, or under test an error."""

import contextlib
import contextvars
import itertools
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from poros_py.errors import PorosError, Unsupported, first_line
from poros_py.graph.origin import source_line
from poros_py.network.provenance import definition_of, name_of

_CRASH = re.compile(r"its converter .+ \(.+\) (raised|returns) ")
_is_strict = contextvars.ContextVar("poros_py_strict_converters", default=False)


class BadResult(Unsupported):
    """A converter returned what the op does not. Unlike other refusals, that is a bug in it."""


class ConverterCrash(PorosError):
    """A user's converter crashed under test. Its own exception is the cause."""


@contextlib.contextmanager
def strict_converters(is_strict: bool = True) -> Iterator[None]:
    """Makes a crash of a user's converter an error, so that nothing steps in for it."""
    token = _is_strict.set(is_strict)
    try:
        yield
    finally:
        _is_strict.reset(token)


def is_under_test() -> bool:
    return _is_strict.get()


def is_crash(error: Exception) -> bool:
    return isinstance(error, BadResult) or not isinstance(error, Unsupported)


def crash_reason(converter: Callable[..., Any], error: Exception) -> str:
    """One line that names the converter, what went wrong, and the last line of it that ran."""
    named = f"its converter {name_of(converter)} ({definition_of(converter)})"
    if isinstance(error, BadResult):
        return f"{named} {error}"
    frames = _own_frames(converter, error)
    frames = [frame for frame in frames if frame.filename == frames[0].filename]
    where = f", at {source_line(frames[-1].filename, frames[-1].lineno or 0)}" if frames else ""
    return f"{named} raised {type(error).__name__}: {first_line(error)}{where}"


def is_crash_reason(reason: str) -> bool:
    """Whether `crash_reason` wrote it. A reason is all that a second lowering is told."""
    return _CRASH.match(reason) is not None


def raise_if_strict(call: str, converter: Callable[..., Any], error: Exception) -> None:
    """Under `strict_converters`, raises `ConverterCrash` with the converter's own traceback."""
    if not is_under_test():
        return
    lines = [f"{call}: {crash_reason(converter, error)}"]
    if frames := _own_frames(converter, error):
        lines += ["\nTraceback of the converter (most recent call last):\n"]
        lines += [*traceback.format_list(frames), *traceback.format_exception_only(error)]
    raise ConverterCrash("".join(lines).rstrip()) from (
        None if isinstance(error, BadResult) else error
    )


def _own_frames(converter: Callable[..., Any], error: Exception) -> list[traceback.FrameSummary]:
    """The traceback from the converter on. Empty if the error came before or after its call."""
    file = definition_of(converter).rpartition(":")[0]
    frames = traceback.extract_tb(error.__traceback__)
    return list(itertools.dropwhile(lambda frame: frame.filename != file, frames))
