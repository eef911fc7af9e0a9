"""The process that builds plans, so that a stall or a crash of TensorRT's builder can be survived.

It imports TensorRT and not PyTorch, and so starts in a fraction of a second. It is sent a job, a
file to read and a file to write: weights and a plan, or with no job, a plan and its kernels.

Usage: python -m poros_py.builder.worker SOCKET PACKAGE PARENT
"""

import contextlib
import ctypes
import importlib
import mmap
import os
import sys
import threading
import time
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, BinaryIO

from poros_py import replay
from poros_py.builder.timing_cache import timing_cache

IDLE_SECONDS = 60
"""After this long without a job, it ends."""
_mappings: list[mmap.mmap] = []


def main(socket: int, package: str, parent: int) -> None:
    import resource  # Linux alone has it, and the parent imports this module anywhere.

    threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    trt, connection = importlib.import_module(package), Connection(socket)
    messages: list[tuple[str, str]] = []

    class Logger(trt.ILogger):  # type: ignore[misc,name-defined]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.WARNING) and len(messages) < 100:
                messages.append((severity.name, message))

    logger = Logger()
    builder = trt.Builder(logger)
    connection.send("ready")
    with contextlib.suppress(EOFError):
        while connection.poll(IDLE_SECONDS):
            job = connection.recv()
            messages.clear()
            with open(recv_handle(connection), "rb") as given:
                with open(recv_handle(connection), "wb") as made:
                    if job is None:
                        is_built = _compile_kernels(trt, logger, given, made)
                    else:
                        is_built = _build(trt, builder, job, given, made, messages)
                _mappings.clear()
            connection.send((is_built, messages))


def _build(
    trt: Any,
    builder: Any,
    job: dict[str, Any],
    weights: BinaryIO,
    plan: BinaryIO,
    messages: list[tuple[str, str]],
) -> bool:
    class Writer(trt.IStreamWriter):  # type: ignore[misc]
        """Spares TensorRT a second copy of the whole plan."""

        def write(self, data: bytes) -> int:
            return plan.write(data)

    _mappings.append(mapping := mmap.mmap(weights.fileno(), 0, access=mmap.ACCESS_COPY))
    start = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    try:
        network = replay.network_of(trt, builder, job, lambda held: start + int(held[2]))
    except replay.NotReplayed as error:
        messages.insert(0, ("ERROR", f"the network cannot be made from its records: {error}"))
        return False
    config = replay.config_of(trt, builder, job)
    with timing_cache(config, job["timing_cache"]):
        return bool(builder.build_serialized_network_to_stream(network, config, Writer()))


def _compile_kernels(trt: Any, logger: Any, plan: BinaryIO, kernels: BinaryIO) -> bool:
    plan.seek(0)
    runtime = trt.Runtime(logger)
    if (engine := runtime.deserialize_cuda_engine(plan.read())) is None:
        return False
    config = replay.runtime_config_of(trt, engine)
    config.set_runtime_cache(cache := config.create_runtime_cache())
    context = engine.create_execution_context(config)
    is_made = context is not None
    for profile in range(1, engine.num_optimization_profiles):
        is_made = is_made and context.set_optimization_profile_async(profile, 0)
    if is_made:
        kernels.write(cache.serialize() or b"")
    del context, config, cache, engine  # Each must go before what it was made from.
    return is_made


def _watch(parent: int) -> None:
    """Ends the process with its parent, however that ends, and even in the middle of a build."""
    while os.getppid() == parent:
        _release_pages()
        time.sleep(0.05)
    os._exit(1)


def _release_pages() -> None:
    """Drops the weights' pages from memory: TensorRT copies each weight as it reads it."""
    for mapping in _mappings[:]:
        mapping.madvise(mmap.MADV_DONTNEED)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
