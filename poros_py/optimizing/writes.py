"""Tells that tensors may have been written to, by any route, without reading their values.

A tensor's version misses writes through `.data`, NumPy, a raw pointer and fused optimizers. All of
those end its storage's copy-on-write state, which is set here and costs no copy.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterable

import torch

from poros_py.optimizing.torch_private import (
    address_of,
    is_copy_on_write,
    make_copy_on_write,
    mark_multi_tensor_writes,
    tensors_on,
    without_overrides,
    write_counts,
)

_EPOCHS = weakref.WeakKeyDictionary[torch.UntypedStorage, list[int]]()
"""For each storage, a number that is new whenever it is marked again. Its watches share it."""
_NUMBERS = itertools.count()
_LOCK = threading.Lock()


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


def stamp_of(tensor: torch.Tensor) -> object:
    """A value that equals an earlier stamp of the tensor only if its values are as they were."""
    return WriteWatch([tensor]).first, tensor.shape, tensor.dtype


class WriteWatch:
    """Watches tensors from now on. A check takes under a microsecond for each."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        tensors = list(tensors)
        with without_overrides(), _LOCK:
            self._counted = [x for x in tensors if not x.is_inference()]
            # A subclass that wraps other tensors has no memory of its own.
            self._dense = [x for x in tensors if is_dense(x) and x.numel() and not _wraps(x)]
            self._epochs = list(map(_marked, self._dense))
            self.first = self._now()

    def _now(self) -> tuple[object, ...]:
        return (
            write_counts(self._counted),
            list(map(address_of, self._dense)),
            list(map(torch.Tensor.stride, self._dense)),
            [epoch[0] for epoch in self._epochs],
        )

    def is_quiet(self) -> bool:
        """Whether it is certain that no value has changed."""
        with without_overrides():
            return all(map(is_copy_on_write, self._dense)) and self._now() == self.first


def _wraps(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__")


def _marked(tensor: torch.Tensor) -> list[int]:
    """Marks the tensor's storage, unless others can write to it unseen. Gives its epoch."""
    if not tensor.is_cpu:
        mark_multi_tensor_writes()
    epoch = _EPOCHS.setdefault(storage := tensor.untyped_storage(), [-1])
    if not is_copy_on_write(tensor):
        epoch[0] = next(_NUMBERS)
        # `numpy()` fixes a storage's size for good, and the array holds a tensor on it.
        if storage.resizable() or tensors_on(storage) == 1:
            with contextlib.suppress(RuntimeError):
                make_copy_on_write(tensor)
    return epoch
