"""Where in the user's model a node of the graph came from."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch.fx import Node, traceback

ANNOTATION = "poros_origin"


@dataclass(frozen=True)
class Origin:
    op: str
    """The op as the source names it, such as `aten::_convolution` or `pd_op.conv2d`."""
    location: str
    """A source line, or the layer's path where the model has no source."""
    call: str = ""
    """Tells calls apart: the nodes that one source op became share it."""


def coming_from(op: str, location: str, call: str) -> AbstractContextManager[Any]:
    """Marks the PyTorch calls that a frontend makes for one op of its source."""
    return traceback.annotate({ANNOTATION: (op, location, call)})


def origin_of(node: Node) -> Origin:
    origin: Origin = node.meta.get("origin", Origin(str(node.target), "unknown"))
    return origin
