"""Where each node of a lowered graph runs."""

import enum

from torch.fx import Node


class Place(enum.Enum):
    ENGINE = enum.auto()
    TORCH = enum.auto()
    """A fallback, which has a reason."""
    HOST = enum.auto()
    """Bookkeeping between the others: control flow, numbers, writing back state."""


def place_of(node: Node) -> Place | None:
    """None for inputs, constants and the output."""
    place: Place | None = node.meta.get("place")
    return place


def keep_in_torch(node: Node, reason: str) -> None:
    node.meta.update(place=Place.TORCH, reason=reason)
