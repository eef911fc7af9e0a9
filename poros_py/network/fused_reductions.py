"""Gathers that keep TensorRT from reusing a wrong value in a kernel that reduces.

Such a kernel also computes the pointwise ops around the reduction, and keeps their values:

- Before the reduction, it takes one view of a tensor for another (REDUCTION_MIXES_UP_VIEWS).
- After it, each thread has the values of its own elements alone. If the result is broadcast to
  more elements than were reduced, threads read values that they lack (BROADCAST_OUTGROWS_ROW).
- A slice of its result is moved into it, where the step is applied twice (STEP_MOVES_ABOVE_SUM).

Behind a gather it computes each value afresh. One that gathers every element changes nothing else.
"""

from collections.abc import Sequence
from typing import Any

import torch

from poros_py.network.binding import trt
from poros_py.network.reads import Reads
from poros_py.network.records import HEAVY_LAYERS
from poros_py.network.size import Size, broadcast
from poros_py.network.tensor import Tensor

_REDUCING = ("REDUCE", "SOFTMAX", "NORMALIZATION", "TOPK", "CUMULATIVE")
_BROADCASTING = ("ELEMENTWISE", "SELECT")
_NOT_FUSED = (*HEAVY_LAYERS, "POOLING", "SHAPE", "CONSTANT", "GATHER")


class FusedReductions:
    """How a network's tensors lead to and from its reductions, through layers that fuse."""

    def __init__(self) -> None:
        self._reads = Reads()
        self._reduced: dict[str, dict[Any, Size]] = {}
        """By a tensor's name, the volumes of the operands of the last reductions that it needs."""
        self._replaced: dict[str, Tensor] = {}
        """By a tensor's name, the gather of it that later layers read."""

    def guarded(self, kind: str, args: Sequence[Any]) -> Sequence[Any]:
        """The arguments of `add_<kind>`, with a gather on each that would be misread."""
        args = [self._current(x) if isinstance(x, Tensor) else x for x in args]
        if kind.upper().startswith(_REDUCING):
            return [*map(self.reducible, args[:1]), *args[1:]]
        misread: list[Tensor] = []
        if kind.upper() in _BROADCASTING:
            misread = [x for x in _computed(args) if self._outgrows(x, args)]
        elif kind == "slice" and any(step != 1 for step in args[3]):
            misread = [x for x in _computed(args[:1]) if self._is_reduced(x)]
        return [_gathered(x) if any(x is each for each in misread) else x for x in args]

    def reducible(self, x: Tensor) -> Tensor:
        """The operand of a reduction, behind a gather if it would be misread.

        Later layers read that gather too. A value that is computed twice may be rounded in two
        ways, and then no element would equal the maximum.
        """
        x = self._current(x)
        if not _computed([x]) or not self._reads.clash_in(x):
            return x
        self._replaced[x.raw.name] = _gathered(x)
        return self._replaced[x.raw.name]

    def note(self, layer: Any, args: Sequence[Any]) -> None:
        """Takes in a new layer, and the arguments that it was added with."""
        if not isinstance(layer, trt.ILayer):  # Attention is none, and has a kernel of its own.
            return
        kind = layer.type.name
        if not layer.num_outputs or kind in _NOT_FUSED:
            return
        if kind in _REDUCING:
            volumes = [x.numel() for x in _computed(args[:1])]
        else:
            known = filter(None, map(self._reduced.get, self._reads.note(layer, args)))
            volumes = [volume for each in known for volume in each.values()]
        if volumes:
            self._reduced[layer.get_output(0).name] = {each.expr: each for each in volumes}

    def exempt(self, x: Tensor) -> Tensor:
        """The result of a reduction, which from here on is broadcast with no gather."""
        self._reduced.pop(x.raw.name, None)
        return x

    def _current(self, x: Tensor) -> Tensor:
        return self._replaced.get(x.raw.name, x) if self._replaced and _computed([x]) else x

    def _is_reduced(self, x: Tensor) -> bool:
        """Whether the tensor comes from a reduction, and has not been broadcast back."""
        return any(each != x.numel().expr for each in self._reduced.get(x.raw.name, ()))

    def _outgrows(self, x: Tensor, args: Sequence[Any]) -> bool:
        """Whether a pointwise layer can broadcast an operand to more elements than were reduced."""
        if not (volumes := self._reduced.get(x.raw.name)):
            return False
        shape = broadcast(*(each.shape for each in args if isinstance(each, Tensor)))
        sizes = zip(x.shape, shape, strict=False)
        if not any(own.is_always(1) and not size.is_always(1) for own, size in sizes):
            return False
        return any((Size.product(shape) - volume).max > 0 for volume in volumes.values())


def _computed(args: Sequence[Any]) -> list[Tensor]:
    return [x for x in args if isinstance(x, Tensor) and x.value is None and x.ndim]


def _gathered(x: Tensor) -> Tensor:
    axis = max(range(x.ndim), key=lambda axis: x.shape[axis].max)
    return x.net.gather(x, axis, x.net.arange(x.shape[axis], torch.int32))
