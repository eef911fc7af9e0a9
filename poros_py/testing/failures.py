"""The error of a failed check."""

from collections.abc import Callable
from pathlib import Path

from poros_py.errors import PorosError

Reproducer = Callable[[Path, Path], list[str]]
"""Given a folder and the project's root, writes files there and says what each is for."""


class CheckFailed(PorosError, AssertionError):
    """A failure to pytest, and a `PorosError` to everything else."""

    def __init__(self, message: str = "", reproducer: Reproducer | None = None) -> None:
        super().__init__(message)
        self.reproducer = reproducer

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (str(self),)  # The reproducer holds a whole compilation.
