"""The private names of PyTorch's CUDA runtime that recording a CUDA graph needs."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

DEVICE_SYNCS = ("_cuda_synchronize", "_accelerator_synchronizeDevice")
_recording = threading.RLock()


@contextlib.contextmanager
def device_syncs_held_back() -> Iterator[None]:
    """Makes another thread's `torch.cuda.synchronize()` wait until the scope ends.

    CUDA fails that call while any stream of the device is being captured.
    """
    with _recording:
        originals = {name: getattr(torch._C, name) for name in DEVICE_SYNCS}
        try:
            for name, function in originals.items():
                setattr(torch._C, name, functools.partial(_after_recording, function))
            yield
        finally:
            for name, function in originals.items():
                setattr(torch._C, name, function)


def _after_recording(function: Callable[..., Any], *args: Any) -> Any:
    with _recording:
        return function(*args)


class PrivateMemory:
    """A pool of PyTorch's allocator that gives nothing to other code while this object lives.

    `torch.cuda.MemPool` does this too, but its destructor aborts if it runs during a capture.
    """

    def __init__(self, device: torch.device) -> None:
        self._id = (device.index, torch.cuda.graph_pool_handle())

    @contextlib.contextmanager
    def allocating(self) -> Iterator[None]:
        """Takes this thread's new tensors from the pool."""
        torch._C._cuda_beginAllocateCurrentThreadToPool(*self._id)
        weakref.finalize(self, torch._C._cuda_releasePool, *self._id).atexit = False
        try:
            yield
        finally:
            torch._C._cuda_endAllocateToPool(*self._id)
