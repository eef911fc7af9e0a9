"""The loaded kernels of deleted engines, kept for the next engine that needs the same ones.

TensorRT-RTX never unloads a kernel from the driver, so each further load would cost host memory
(KERNELS_ARE_NEVER_UNLOADED).
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

MAX_SPARE_BYTES = 2**29
_HELD_PER_SAVED_BYTE = 50
"""Host memory that a cache holds for each shape that it has met; measured as 13 to 55."""
_LOANS_PER_CHECK = 16


@dataclass
class LoadedKernels:
    cache: Any = None
    """TensorRT-RTX's runtime cache. One engine has it at a time."""
    saved_bytes: int = 0
    shapes: set[Hashable] = field(default_factory=set)
    loans: int = 0

    @property
    def is_due_for_check(self) -> bool:
        """Whether to look if the cache has grown.

        Only saving a cache shows whether it has grown, and each save leaks 0.15 MB.
        """
        return not self.loans % _LOANS_PER_CHECK

    @property
    def host_bytes(self) -> int:
        """An estimate."""
        return _HELD_PER_SAVED_BYTE * self.saved_bytes * max(len(self.shapes), 1)

    def meet(self, shapes: Hashable) -> None:
        if self.saved_bytes and self.host_bytes <= MAX_SPARE_BYTES:
            self.shapes.add(shapes)


_spares: dict[Hashable, LoadedKernels] = {}
"""Oldest first. It has no lock, since a garbage collection may add to it at any point."""


def take_spare(key: Hashable) -> LoadedKernels:
    if (kernels := _spares.pop(key, None)) is None:
        return LoadedKernels()
    kernels.loans += 1
    return kernels


def spare_after(owner: object, key: Hashable, kernels: LoadedKernels) -> None:
    weakref.finalize(owner, _keep, key, kernels).atexit = False


def _keep(key: Hashable, kernels: LoadedKernels) -> None:
    if kernels.host_bytes > MAX_SPARE_BYTES:
        return
    _spares.pop(key, None)
    _spares[key] = kernels
    held = 0
    for older, each in reversed(_spares.copy().items()):
        held += each.host_bytes
        if held > MAX_SPARE_BYTES:
            _spares.pop(older, None)
