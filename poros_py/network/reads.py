"""Finds two reads of a tensor that begin at the same element, through different views.

A kernel that reduces tells its reads apart by their starts alone (REDUCTION_MIXES_UP_VIEWS). So it
takes `x` for `x[:, :1]` in `(x - x[:, :1]).sum(1)`, and a column for its transpose.
"""

from collections import defaultdict
from typing import Any, NamedTuple

from poros_py.network.binding import trt

_VIEWS = ("SLICE", "SHUFFLE")
_MAX_READS = 32
"""Of one tensor. Their number can double with each layer, so more count as a clash."""

Start = tuple[int, ...] | None
"""Where a read begins on each axis, the last first. None if that varies with the inputs' sizes."""


class _Producer(NamedTuple):
    operands: list[str]
    is_view: bool
    start: Start


class Reads:
    """The layers that a reduction's kernel may take in, by the names of their results."""

    def __init__(self) -> None:
        self._producers: dict[str, _Producer] = {}

    def note(self, layer: Any) -> list[str]:
        """Takes in such a layer, and returns the names of its operands."""
        inputs = [layer.get_input(slot) for slot in range(layer.num_inputs)]
        kind = layer.type.name
        # A view's other inputs are sizes, which no kernel reads as a tensor.
        operands = [x.name for x in inputs[: 1 if kind in _VIEWS else None] if x is not None]
        start: Start = ()
        if kind == "SLICE":
            is_static = len(inputs) < 2 or inputs[1] is None
            # Padding in front becomes a slice from 0 in a concatenation.
            start = tuple(max(n, 0) for n in layer.start)[::-1] if is_static else None
        self._producers[layer.get_output(0).name] = _Producer(operands, kind in _VIEWS, start)
        return operands

    def clash_in(self, name: str) -> bool:
        """Whether a tensor is made from two such reads."""
        # For each tensor and start, the view that it is read through.
        reads: defaultdict[str, dict[Start, str]] = defaultdict(dict)
        waiting: list[tuple[str, Start, str]] = [(name, (0,) * trt.Dims.MAX_DIMS, "")]
        while waiting:
            name, start, view = waiting.pop()
            seen = reads[name]
            alike = (other for at, other in seen.items() if at == start or None in (at, start))
            if len(seen) >= _MAX_READS or any(other != view for other in alike):
                return True
            if start not in seen and (producer := self._producers.get(name)):
                onward = _sum(start, producer.start), name if producer.is_view else view
                waiting += [(operand, *onward) for operand in producer.operands]
            seen[start] = view
        return False


def _sum(total: Start, start: Start) -> Start:
    if total is None or start is None:
        return None
    return (*(a + b for a, b in zip(total, start, strict=False)), *total[len(start) :])
