"""Finds two reads of a tensor that begin at the same element, through different views.

A kernel that reduces tells its reads apart by their starts alone (REDUCTION_MIXES_UP_VIEWS). So it
takes `x` for `x[:, :1]` in `(x - x[:, :1]).sum(1)`, and a column for its transpose.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from poros_py.graph.symbols import Dim
from poros_py.network.binding import trt
from poros_py.network.tensor import Tensor

_MAX_READS = 32
"""Of one tensor. Their number can double with each layer, so more count as a clash."""

Start = tuple[int, ...] | None
"""Where a read begins on each axis, the last first. None if that varies with the inputs' sizes."""


class _Producer(NamedTuple):
    kind: str
    operands: list[str]
    start: Start = ()
    steps: tuple[int, ...] | None = None
    """A slice's, if they are static."""
    transposes: bool = False


class _View(NamedTuple):
    """How a tensor's elements are read. Equal views read the same element at each place."""

    base: str
    """The reduction's operand, or the last view on the way from it that moves elements."""
    axes: tuple[int | None, ...]
    """For each axis, the one of the base that it follows. None if it has one element."""


class Reads:
    """The layers that a reduction's kernel may take in, by the names of their results."""

    def __init__(self) -> None:
        self._producers: dict[str, _Producer] = {}
        self._shapes: dict[str, list[Dim]] = {}

    def note(self, layer: Any, args: Sequence[Any]) -> list[str]:
        """Takes in such a layer with its arguments, and returns the names of its operands."""
        self._note_shapes(args)
        inputs = [layer.get_input(slot) for slot in range(layer.num_inputs)]
        producer = _Producer(layer.type.name, [x.name for x in inputs if x is not None])
        # A view's other inputs are sizes, which no kernel reads as a tensor.
        if producer.kind == "SLICE":
            has_static_start, _, has_static_steps = (x is None for x in [*inputs, *[None] * 3][1:4])
            is_from_zero = has_static_start and not any(layer.start)
            producer = producer._replace(
                operands=producer.operands[:1],
                # Padding in front becomes a slice from 0 in a concatenation.
                start=tuple(max(n, 0) for n in layer.start)[::-1] if has_static_start else None,
                steps=tuple(layer.stride) if is_from_zero and has_static_steps else None,
            )
        elif producer.kind == "SHUFFLE":
            orders = map(list, (layer.first_transpose, layer.second_transpose))
            transposes = any(order != sorted(order) for order in orders)
            producer = producer._replace(operands=producer.operands[:1], transposes=transposes)
        self._producers[layer.get_output(0).name] = producer
        return producer.operands

    def _note_shapes(self, args: Sequence[Any]) -> None:
        for x in args:
            if isinstance(x, list):
                self._note_shapes(x)
            elif isinstance(x, Tensor):
                self._shapes[x.raw.name] = [size.expr for size in x.shape]

    def clash_in(self, operand: Tensor) -> bool:
        """Whether a reduction's operand is made from two such reads."""
        self._note_shapes([operand])
        name = operand.raw.name
        # For each tensor and start, the view that it is read through.
        reads: defaultdict[str, dict[Start, _View]] = defaultdict(dict)
        waiting: list[tuple[str, Start, _View]] = [
            (name, (0,) * trt.Dims.MAX_DIMS, self._view(name, name))
        ]
        while waiting:
            name, start, view = waiting.pop()
            seen = reads[name]
            alike = (other for at, other in seen.items() if at == start or None in (at, start))
            if len(seen) >= _MAX_READS or any(other != view for other in alike):
                return True
            if start not in seen and (producer := self._producers.get(name)):
                onward = _sum(start, producer.start)
                waiting += [(x, onward, self._through(name, x, view)) for x in producer.operands]
            seen[start] = view
        return False

    def _through(self, name: str, operand: str, view: _View) -> _View:
        """The view of a layer's operand, given that of its result."""
        producer = self._producers[name]
        after, before = self._shapes.get(name), self._shapes.get(operand)
        if after is None or before is None:
            return _View(name, ())
        if producer.kind == "SHUFFLE":
            if producer.transposes or _without_ones(before) != _without_ones(after):
                return self._view(name, operand)
            kept = (axis for axis, n in zip(view.axes, after, strict=False) if n != 1)
            return _View(view.base, tuple(None if n == 1 else next(kept, None) for n in before))
        if producer.kind == "SLICE" and not _only_broadcasts(before, after, producer.steps):
            return self._view(name, operand)
        axes = zip(view.axes, before, strict=False)
        return _View(view.base, tuple(None if n == 1 else axis for axis, n in axes))

    def _view(self, base: str, name: str) -> _View:
        sizes = enumerate(self._shapes.get(name, ()))
        return _View(base, tuple(None if n == 1 else axis for axis, n in sizes))


def _without_ones(shape: list[Dim]) -> list[Dim]:
    return [n for n in shape if n != 1]


def _only_broadcasts(before: list[Dim], after: list[Dim], steps: tuple[int, ...] | None) -> bool:
    if steps is None or len(steps) != len(before):
        return False
    axes = zip(before, after, steps, strict=True)
    return all((old == new and step == 1) or (old == 1 and step == 0) for old, new, step in axes)


def _sum(total: Start, start: Start) -> Start:
    if total is None or start is None:
        return None
    return (*(a + b for a, b in zip(total, start, strict=False)), *total[len(start) :])
