"""Writes the page again: `python -m graphs.pairs`."""

from graphs.pairs.page import PAGE, render

PAGE.write_text(render(), encoding="utf-8")
