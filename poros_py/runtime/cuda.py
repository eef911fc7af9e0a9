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


class CudaGraph:
    """The work that `enqueue` puts on the stream that it is given."""

    def __init__(self, enqueue: Callable[[int], None]) -> None:
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with _private_stream() as stream:
            _checked(driver.cuStreamBeginCapture(stream, relaxed))
            try:
                enqueue(int(stream))
            finally:
                graph = _checked(driver.cuStreamEndCapture(stream))
        try:
            self._handle = _checked(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)
        weakref.finalize(self, driver.cuGraphExecDestroy, self._handle).atexit = False

    def launch(self, stream: int) -> None:
        _checked(driver.cuGraphLaunch(self._handle, stream))


@contextlib.contextmanager
def _private_stream() -> Iterator[Any]:
    stream = _checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    try:
        yield stream
    finally:
        driver.cuStreamDestroy(stream)
