"""Where in the user's model a node of the graph came from."""

import functools
import linecache
import os
import re
import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.fx import Node, traceback

ANNOTATION = "poros_origin"
UNKNOWN = "an unknown line"

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = frozenset({"site-packages", "dist-packages"})
_FRAME = re.compile(r'File "(.+)", line (\d+)')


@dataclass(frozen=True)
class Origin:
    op: str
    """The op as the source names it, such as `aten::_convolution` or `pd_op.conv2d`."""
    location: str
    """A source line, or the layer's path where the model has no source."""
    call: str = ""
    """Tells calls apart: the nodes that one source op became share it."""
    module: str = field(default="", compare=False)
    """The path of the `nn.Module` that made the call, such as `blocks.3.norm`."""


def coming_from(op: str, location: str, call: str) -> AbstractContextManager[Any]:
    """Marks the PyTorch calls that a frontend makes for one op of its source."""
    return traceback.annotate({ANNOTATION: (op, location, call)})


def origin_of(node: Node) -> Origin:
    origin: Origin = node.meta.get("origin", Origin(str(node.target), UNKNOWN))
    return origin


def current_marks() -> dict[str, Any]:
    return dict(traceback.get_current_meta().get("custom", {}))


def current_location() -> str:
    """The line of the model that is being traced right now."""
    if marked := current_marks().get(ANNOTATION):
        return str(marked[1])
    frame = users_frame()
    return source_line(frame.f_code.co_filename, frame.f_lineno) if frame else UNKNOWN


def users_frame(also: tuple[str, ...] = ()) -> FrameType | None:
    """The innermost frame of the model that is being traced, or of a file in the folders `also`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "call_model":
        if is_users_file(file := frame.f_code.co_filename) or file.startswith(also):
            return frame
        frame = frame.f_back
    return None


def note_location(node: Node) -> None:
    """Notes the model's current line on a traced node.

    Export keeps only the frames named `forward`, which would lose the lines of a function.
    """
    custom = node.meta["custom"] = {**current_marks(), **node.meta.get("custom", {})}
    if ANNOTATION not in custom and (line := current_location()) != UNKNOWN:
        custom[ANNOTATION] = (str(node.target), line, node.name)


def recorded_location(node: Node) -> str:
    """The line, or else the layer, that `torch.export` noted for a node."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    for filename, line in reversed(frames):
        if is_users_file(filename):
            return source_line(filename, int(line))
    layers = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return f"layer {layers[-1].removeprefix('model.')}" if layers else UNKNOWN


@functools.cache
def is_users_file(filename: str) -> bool:
    generated = filename.startswith(("<eval_with_key>", "<frozen")) or "contextlib" in filename
    return not generated and not filename.startswith((_TORCH, _PACKAGE))


def is_own_file(filename: str) -> bool:
    """Whether it is the user's own code, and no installed package's."""
    return is_users_file(filename) and _INSTALLED.isdisjoint(filename.split(os.sep))


def source_line(filename: str, line: int) -> str:
    code = linecache.getline(filename, line).strip()
    return f"{filename}:{line}: {code}" if code else f"{filename}:{line}"
