"""Tells whether the weights that were compiled in have changed since."""

import collections
from collections.abc import Iterable, Iterator, Sequence

import torch

from poros_py.graph.torch_private import write_count

_ROW = 1024
"""Words of 32 bits that share one sum."""
_BATCH = 4096 * _ROW
"""Words that are summed at a time, which bounds the scratch memory."""


class WeightWatch:
    """Holds each weight's address and version, and with `by_content` a checksum of its memory.

    Versions cost nothing, but miss a fused optimizer's step, batch norm's statistics, and writes
    through `.data`, NumPy or a CUDA graph. A checksum reads all weights and waits for the GPU.
    """

    def __init__(self, weights: Iterable[torch.Tensor], by_content: bool) -> None:
        self._weights = list(weights)
        self._versions = self._present_versions()
        on_device = collections.defaultdict(list)
        for weight in self._weights if by_content else ():
            on_device[weight.device].append(weight)
        self._checksums = [_Checksum(each) for each in on_device.values()]

    def _present_versions(self) -> list[tuple[int, int]]:
        return [(weight.data_ptr(), write_count(weight)) for weight in self._weights]

    def same_versions(self) -> bool:
        return self._present_versions() == self._versions

    def same_contents(self) -> bool:
        return all(each.holds() for each in self._checksums)


class _Checksum:
    """A checksum of one device's storages.

    Each row of words is multiplied by fixed random numbers, and summed in int64.
    """

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._device = device = weights[0].device
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in weights}
        whole = [
            torch.empty(0, dtype=torch.uint8, device=device).set_(x) for x in storages.values()
        ]
        # Most weights are whole words. A view of bytes that are not has to be widened on each call.
        self._odd = [x for x in whole if len(x) % 4 or x.data_ptr() % 4]
        words = [x.view(torch.int32) for x in whole if not (len(x) % 4 or x.data_ptr() % 4)]
        self._batches = list(_batches(words))
        self._zeros = torch.zeros(_ROW, dtype=torch.int32, device=device)
        generator = torch.Generator().manual_seed(0)
        self._factors = (torch.randint(2**62, (_ROW,), generator=generator, device="cpu") | 1).to(
            device
        )
        self._first = self._present()

    def holds(self) -> bool:
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return True  # Nothing may wait for the GPU now.
        return torch.equal(self._present(), self._first)

    def _present(self) -> torch.Tensor:
        sums = []
        for batch in (*self._batches, *_batches([x.int() for x in self._odd])):
            padding = self._zeros[: -sum(x.numel() for x in batch) % _ROW]
            sums.append((torch.cat([*batch, padding]).view(-1, _ROW) * self._factors).sum(1))
        return torch.cat(sums) if sums else self._zeros


def _batches(vectors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    batch: list[torch.Tensor] = []
    size = 0
    for piece in (piece for vector in vectors for piece in vector.split(_BATCH)):
        if size + piece.numel() > _BATCH:
            yield batch
            batch, size = [], 0
        batch.append(piece)
        size += piece.numel()
    if batch:
        yield batch
