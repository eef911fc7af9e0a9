"""A network as a job for `replay.py`: plain data, with the weights in a file beside it."""

import mmap
import os
from collections.abc import Callable
from typing import Any, BinaryIO

import torch

from poros_py.builder.keys import Settings, bytes_of
from poros_py.network.binding import TRT_DTYPES
from poros_py.network.records import NetworkRecord

MAPPED_BYTES = 2**24
"""A smaller file is read instead, since a mapping keeps a file descriptor open."""
_ALIGNMENT = 64


def job_of(
    network: NetworkRecord, settings: Settings, place: Callable[[torch.Tensor], Any]
) -> dict[str, Any]:
    """The network as a job. `place` says where a weight is to be found."""
    return {
        "inputs": [
            (x.name, TRT_DTYPES[x.dtype].name, x.shape, x.dimension_names) for x in network.inputs
        ],
        "layers": [
            {
                **{key: vars(layer)[key] for key in ("type", "name", "metadata", "parameters")},
                "inputs": layer.inputs,
                "outputs": layer.outputs,
                "weights": {
                    name: (TRT_DTYPES[weight.dtype].name, weight.numel(), place(weight))
                    for name, weight in layer.weights.items()
                },
            }
            for layer in network.layers
        ],
        "outputs": network.outputs,
        "profiles": [
            *(
                {name: [shape] * 3 for name, shape in zip(network.profile, shapes, strict=True)}
                for shapes in network.pinned
            ),
            network.profile,
        ],
        "exact_float32": network.exact_float32,
        "workspace_bytes": settings.workspace_bytes,
        "describes_layers": settings.describes_layers,
        "timing_cache": settings.timing_cache,
    }


def job_in_file(network: NetworkRecord, settings: Settings, file: BinaryIO) -> dict[str, Any]:
    """Moves the weights to the file. The records and the worker then map the same pages."""
    offsets: dict[int, int] = {}

    def place(weight: torch.Tensor) -> int:
        if id(weight) not in offsets:
            offsets[id(weight)] = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
            file.write(bytes_of(weight))
        return offsets[id(weight)]

    job = job_of(network, settings, place)
    file.write(b"\0")  # An empty file cannot be mapped.
    file.flush()
    if file.tell() >= MAPPED_BYTES:
        mapping = contents(file)
        for layer in network.layers:
            for name, old in layer.weights.items():
                count, offset = old.numel(), offsets[id(old)]
                moved = torch.frombuffer(mapping, dtype=old.dtype, count=count, offset=offset)
                layer.weights[name] = moved.view(old.shape)
    return job


def contents(file: BinaryIO) -> Any:
    """A small file's bytes, or a large one's mapping, which takes memory only while it is read."""
    if file.seek(0, os.SEEK_END) >= MAPPED_BYTES:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    file.seek(0)
    return file.read()


def release_pages(data: Any) -> None:
    """Drops a mapping's pages from memory. They are read from the file again when needed."""
    if isinstance(data, mmap.mmap):
        data.madvise(mmap.MADV_DONTNEED)
