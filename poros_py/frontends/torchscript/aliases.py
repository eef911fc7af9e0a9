"""Notices a write whose effect on another tensor depends on the path taken.

After `y = x if c else x + 1`, writing to `y` changes `x` on one path only. The graph gives `y`
memory of its own, so from then on `x` is stale: harmless, unless something reads it.
"""

from collections.abc import Iterable
from typing import Any

import torch

from poros_py.frontends.torchscript.values import Refusal, leaves_of

Memory = torch.UntypedStorage


def memory_of(value: Any) -> list[Memory]:
    tensors = (leaf for leaf in leaves_of(value) if isinstance(leaf, torch.Tensor))
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]


class Aliases:
    def __init__(self) -> None:
        self.watching = False
        """Nothing needs tracking until control flow is first recorded."""
        self.read: set[Memory] = set()
        self.written: dict[Memory, str] = {}
        self.stale: dict[Memory, str] = {}
        """The line of the write that made each one so."""
        self._groups: dict[Memory, set[Memory]] = {}

    def group(self, value: Any) -> set[Memory]:
        """All the memory that may be this value's."""
        return {each for memory in memory_of(value) for each in self._groups.get(memory, [memory])}

    def link(self, values: Iterable[Any]) -> None:
        self.watching = True
        group = self.group(list(values))
        self._groups.update(dict.fromkeys(group, group))

    def note_read(self, value: Any) -> None:
        for memory in memory_of(value) if self.watching else ():
            self.read.add(memory)
            if memory in self.stale:
                raise ambiguous_write(self.stale[memory])

    def note_write(self, value: Any, location: str) -> None:
        for memory in memory_of(value) if self.watching else ():
            self.written[memory] = location
            self.stale.update(dict.fromkeys(self._groups.get(memory, set()) - {memory}, location))


def ambiguous_write(location: str) -> Refusal:
    return Refusal(
        f"the in-place op at {location} may or may not change another tensor, depending on the "
        "path taken; make that op out of place, or clone its target first"
    )
