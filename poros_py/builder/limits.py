"""How much time and memory a build may take, and how many run side by side."""

import os
from typing import NamedTuple

from poros_py.environment import whole_number
from poros_py.network.binding import IS_RTX
from poros_py.network.records import HEAVY_LAYERS, NetworkRecord

SECONDS_VARIABLE = "POROS_BUILD_SECONDS"
MEMORY_VARIABLE = "POROS_BUILD_MB"
WORKERS_VARIABLE = "POROS_BUILD_WORKERS"
_MAX_WORKERS = 4
_SIDE_BY_SIDE_BYTES = 2**28
"""Of weights. Larger builds take turns, so that the peak of memory is that of one."""


class Limits(NamedTuple):
    seconds: float
    """Of CPU time, so that a busy machine reaches the same verdict as an idle one."""
    megabytes: float

    @staticmethod
    def of(network: NetworkRecord, of_kernels: bool = False) -> "Limits":
        """The user's, or else several times what any healthy network of this size has taken."""
        layers, megabytes = len(network.layers), weight_bytes(network) / 1e6
        # Classic TensorRT times its kernels while it builds.
        seconds = (10 + layers / 50 + (layers / 500) ** 2 + megabytes / 10) * (1 if IS_RTX else 100)
        if of_kernels:
            seconds += 3 * sum(layer.type in HEAVY_LAYERS for layer in network.layers)
        profiles = 1 + len(network.pinned)
        seconds *= profiles
        memory = (2000 + profiles * (layers + 10 * megabytes)) * (1 if IS_RTX else 4)
        return Limits(
            whole_number(SECONDS_VARIABLE, "seconds", least=1) or seconds,
            whole_number(MEMORY_VARIABLE, "megabytes", least=1) or memory,
        )


def worker_count(largest_bytes: int) -> int:
    """How many builds may run at once. With 0, plans are built in this process."""
    if (asked := whole_number(WORKERS_VARIABLE, "processes")) is not None:
        return asked
    if not hasattr(os, "sched_getaffinity"):
        return 0  # Workers need Linux.
    most = _MAX_WORKERS if IS_RTX else 1  # Timings on one GPU would disturb each other.
    return max(
        min(len(os.sched_getaffinity(0)), most, _SIDE_BY_SIDE_BYTES // (largest_bytes + 1)), 1
    )


def weight_bytes(network: NetworkRecord) -> int:
    return sum(weight.nbytes for layer in network.layers for weight in layer.weights.values())
