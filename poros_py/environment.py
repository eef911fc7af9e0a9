"""Reads settings from environment variables."""

import os

from poros_py.errors import PorosError


def whole_number(variable: str, unit: str, least: int = 0) -> int | None:
    """The value of an environment variable, or None if it is not set."""
    if not (text := os.environ.get(variable, "").strip()):
        return None
    if not text.isdecimal() or int(text) < least:
        raise PorosError(f"{variable} is {text!r}; give a whole number of {unit}, from {least}")
    return int(text)
