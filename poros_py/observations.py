"""Tells a test runner where models ran and how far off they were. It imports nothing heavy."""

from collections.abc import Callable
from typing import NamedTuple


class Observation(NamedTuple):
    device: str
    """A GPU such as "cuda:0", or "cpu" for the simulator."""
    max_error: float | None = None
    """The largest difference from the source, as a share of the largest magnitude."""


observers: list[Callable[[Observation], None]] = []


def observe(device: object, max_error: float | None = None) -> None:
    for observer in observers:
        observer(Observation(str(device), max_error))
