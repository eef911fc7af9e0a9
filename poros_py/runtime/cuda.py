"""CUDA graphs, events and copies, from the driver.

PyTorch's own capture takes over its random generator and a stream that any thread may be given.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver

from poros_py.errors import PorosError
from poros_py.runtime.torch_private import device_syncs_held_back


class CudaError(PorosError):
    """A call of the driver failed."""


def _checked(answer: tuple[Any, ...]) -> Any:
    if answer[0]:
        raise CudaError(f"CUDA reports {answer[0].name}")
    return answer[-1]


@functools.cache
def _primary_context(index: int) -> Any:
    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))


def use_device(index: int) -> None:
    """Gives this thread the device's context, which a new thread lacks until PyTorch needs it."""
    _checked(driver.cuCtxSetCurrent(_primary_context(index)))


def copy_bytes(target: int, source: int, count: int, stream: int) -> None:
    """Copies within one GPU, in half the host's time that `Tensor.copy_` takes."""
    if count:
        _checked(driver.cuMemcpyDtoDAsync(target, source, count, stream))


class Event:
    def __init__(self) -> None:
        self._handle = _checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        weakref.finalize(self, driver.cuEventDestroy, self._handle).atexit = False

    def record(self, stream: int) -> None:
        _checked(driver.cuEventRecord(self._handle, stream))

    def hold_back(self, stream: int) -> None:
        _checked(driver.cuStreamWaitEvent(stream, self._handle, 0))

    def wait(self) -> None:
        _checked(driver.cuEventSynchronize(self._handle))


class Stream:
    """A stream that no other code is given. One that `lasts` never has its handle reused."""

    def __init__(self, lasts: bool = False) -> None:
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        self.handle = int(_checked(driver.cuStreamCreate(flags)))
        self._event = Event()
        if not lasts:
            weakref.finalize(self, driver.cuStreamDestroy, self.handle).atexit = False

    def wait(self) -> None:
        _checked(driver.cuStreamSynchronize(self.handle))

    @contextlib.contextmanager
    def in_place_of(self, other: int) -> Iterator[int]:
        """Yields this stream, whose work is ordered as if it were on the other."""
        self._event.record(other)
        self._event.hold_back(self.handle)
        try:
            yield self.handle
        finally:
            self._event.record(self.handle)
            self._event.hold_back(other)


class CudaGraph:
    """The work that `enqueue` puts on the stream."""

    def __init__(self, stream: Stream, enqueue: Callable[[], object]) -> None:
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with contextlib.ExitStack() as stack:
            with device_syncs_held_back():
                _checked(driver.cuStreamBeginCapture(stream.handle, relaxed))
                try:
                    enqueue()
                finally:
                    graph = _checked(driver.cuStreamEndCapture(stream.handle))
                    stack.callback(driver.cuGraphDestroy, graph)
            self._handle = _checked(driver.cuGraphInstantiate(graph, 0))
        weakref.finalize(self, driver.cuGraphExecDestroy, self._handle).atexit = False

    def launch(self, stream: int) -> None:
        _checked(driver.cuGraphLaunch(self._handle, stream))
