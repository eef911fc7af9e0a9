"""The source line of a TorchScript node."""

import re

import torch

from poros_py.graph.origin import is_users_file, source_line

_SCRIPTED = re.compile(r'^  File "(.+)", line (\d+)', re.MULTILINE)
_TRACED = re.compile(r"^(.+)\((\d+)\): \S+$", re.MULTILINE)
_TRACER = re.compile(r"torch.jit._trace\.py")


def lines_of(node: torch.Node) -> list[tuple[str, int]]:
    """A node's files and lines.

    Innermost first. A traced node has the whole call stack, a scripted one its own line.
    """
    text = str(node.sourceRange())
    if scripted := _SCRIPTED.search(text):
        return [(scripted[1], int(scripted[2]))]
    model_frames = _TRACER.split(text, maxsplit=1)[0]
    return [(filename, int(line)) for filename, line in _TRACED.findall(model_frames)]


def location_of(node: torch.Node, caller: str | None) -> str | None:
    """The user's own line, else the line that called into the library, else the library's."""
    lines = lines_of(node)
    own = next((line for line in lines if is_users_file(line[0])), None)
    if own is None and (caller or not lines):
        return caller
    return source_line(*(own or lines[0]))
