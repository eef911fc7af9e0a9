"""What poros_py records on the nodes of a graph, with typed access to it.

`type_of` and `constant_of` are in `types.py`, and `origin_of` is in `origin.py`.
"""

import enum
from typing import Any, TypedDict, Unpack, cast

import torch
from torch.fx import Graph, Node

from poros_py.graph.origin import Origin
from poros_py.graph.symbols import Ranges


class Place(enum.Enum):
    """Where a node of a lowered graph runs."""

    ENGINE = enum.auto()
    TORCH = enum.auto()
    """A fallback, which has a reason."""
    HOST = enum.auto()
    """Bookkeeping between the others: control flow, numbers, writing back state.

    Also the ops that stand in for an engine when a size that depends on data is out of its range.
    """


class Metadata(TypedDict, total=False):
    """The keys of `node.meta`. A `get_attr` node has one of constant, state, block and object."""

    type: Any
    number: Any
    origin: Origin
    constant: torch.Tensor
    state: torch.Tensor
    block: Graph
    ranges: Ranges
    object: Any
    names: list[str]
    key: int
    place: Place
    reason: str
    exact_float32: bool
    """Whether its float32 matmuls and convolutions avoid TF32. The default is its network's."""
    accumulates_fp32: bool


def metadata(node: Node) -> Metadata:
    return cast(Metadata, node.meta)


def annotate(node: Node, **values: Unpack[Metadata]) -> None:
    node.meta.update(values)


def block_of(node: Node) -> Graph | None:
    """The graph of a branch or a loop."""
    return metadata(node).get("block")


def ranges_of(node: Node) -> Ranges | None:
    """A block's own ranges, if it is lowered for sizes that depend on data."""
    return metadata(node).get("ranges")


def number_of(node: Node) -> Any:
    """The trace's symbol for an int that the node reads from a tensor, which sizes may hold."""
    return metadata(node).get("number")


def state_of(node: Node) -> torch.Tensor | None:
    """The first value of a tensor that the model writes to."""
    return metadata(node).get("state")


def attribute_of(node: Node) -> Any:
    """The weight, state or other object that a `get_attr` node holds."""
    return next(node.meta[kind] for kind in ("constant", "state", "object") if kind in node.meta)


def names_of(node: Node) -> list[str]:
    """The names of a weight or of state in the source's state dict."""
    return metadata(node).get("names", [])


def key_of(node: Node) -> int:
    """The position of the captured node that this one is or was lowered from. Files hold it."""
    return metadata(node)["key"]


def place_of(node: Node) -> Place | None:
    """Where the node runs. None for inputs, constants and the output."""
    return metadata(node).get("place")


def reason_of(node: Node) -> str:
    """Why the node is a fallback. Empty if it is none."""
    return metadata(node).get("reason", "")


def keep_in_torch(node: Node, reason: str) -> None:
    annotate(node, place=Place.TORCH, reason=reason)


def make_state(node: Node) -> None:
    """Turns a weight into state."""
    annotate(node, state=metadata(node).pop("constant"))
