"""Tells from the calls seen which axes may vary, and which of them vary together."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from poros_py.graph.objects import has_objects
from poros_py.optimizing.calls import Axis, Kind

_MAX_SEQUENCES = 8
"""Of the tensors of a call, how many may be taken for sequences. Each guess takes probes."""
_LONG_CONTEXT = 512
"""An encoder's output that is longer, and came with one length, is taken to be audio or images."""


@dataclass(eq=False)
class Dimension:
    """A size that some axes have, each with an offset, as a mask is one longer than a cache."""

    role: str
    """One of batch, length, height, width and number."""
    offsets: dict[Axis, int]
    seen: tuple[int, ...]
    """Its size in each call, with the commonest call first."""

    def __post_init__(self) -> None:
        self.low, self.high = min(self.seen), max(self.seen)

    def at(self, size: int) -> dict[Axis, int]:
        return {axis: size + offset for axis, offset in self.offsets.items()}


class Axes:
    """The axes of a kind of call. `dimensions` are those that varied, and the batch."""

    def __init__(self, kind: Kind) -> None:
        self.series, leaves = kind.series, kind.example.leaves
        self._tensors = {n: x for n, x in enumerate(leaves) if isinstance(x, torch.Tensor)}
        self.has_cache = has_objects(kind.example.tree)
        self.dimensions: list[Dimension] = []
        self._add_batch()
        for axis in sorted(self.free, key=lambda each: self.series[each][0]):
            if len(set(self.series[axis])) > 1:
                self._add_varied(axis)

    @property
    def free(self) -> list[Axis]:
        """Those that are in no dimension."""
        taken = {axis for each in self.dimensions for axis in each.offsets}
        return [axis for axis in self.series if axis not in taken]

    def dimension(self, role: str, axes: list[Axis]) -> Dimension:
        return Dimension(role, dict.fromkeys(axes, 0), self.series[axes[0]])

    def dimension_of(self, axis: Axis) -> Dimension:
        """The one that the axis is in, or else a new one, of it and the free axes like it."""
        found = next((each for each in self.dimensions if axis in each.offsets), None)
        if found is None:
            role = self._role_of(axis)
            alike = [x for x in self._alike(axis) if x[1] == axis[1] or role != "length"]
            found = self.dimension(role, [x for x in alike if self._role_of(x) == role])
            self.dimensions.append(found)
        return found

    def likely_lengths(self) -> Iterator[list[Dimension]]:
        """For each length that may vary though it did not, guesses at it, from the likeliest."""
        for position, tensor in self._tensors.items():
            if tensor.ndim == 2 and not tensor.is_floating_point():
                yield list(self._guesses((position, 1)))
        for position, tensor in list(self._tensors.items())[:_MAX_SEQUENCES]:
            is_sequence = tensor.ndim == 3 or (tensor.ndim == 2 and len(self._tensors) == 1)
            inner: list[Axis] = [(position, axis) for axis in range(1, tensor.ndim)]
            if is_sequence and tensor.is_floating_point() and set(inner) <= set(self.free):
                if not self.has_cache:
                    yield [guess for axis in inner for guess in self._guesses(axis)]
                elif tensor.shape[1] <= _LONG_CONTEXT:
                    yield list(self._guesses(inner[0]))

    def add_image_sides(self) -> None:
        """Lets images that are not square vary, since their data is likely to have shaped them."""
        images = {n: x for n, x in self._tensors.items() if x.ndim == 4 and x.is_floating_point()}
        first = next(iter(images.values()), None)
        has_varied = any(each.role in ("height", "width") for each in self.dimensions)
        if first is not None and (has_varied or first.shape[2] != first.shape[3]):
            for side in ((position, axis) for position in images for axis in (2, 3)):
                if self._role_of(side) != "length" and self.series[side][0] > 1:
                    self.dimension_of(side)

    def _add_batch(self) -> None:
        rows = [position for position, tensor in self._tensors.items() if tensor.ndim > 1]
        rows = rows or [position for position, tensor in self._tensors.items() if tensor.ndim][:1]
        if rows:
            sizes = self.series[rows[0], 0]
            others = rows if set(sizes) == {1} else self._tensors
            axes: list[Axis] = [(n, 0) for n in others if self.series.get((n, 0)) == sizes]
            self.dimensions.append(self.dimension("batch", axes))

    def _add_varied(self, axis: Axis) -> None:
        role, sizes = self._role_of(axis), self.series[axis]
        for each in self.dimensions:
            gaps = {ours - theirs for ours, theirs in zip(sizes, each.seen, strict=True)}
            is_side = not {role, each.role}.isdisjoint(("height", "width"))
            if len(gaps) == 1 and (not is_side or (role == each.role and gaps == {0})):
                each.offsets[axis] = gaps.pop()
                return
        self.dimensions.append(self.dimension(role, [axis]))

    def _role_of(self, axis: Axis) -> str:
        if axis[1] is None:
            return "number"
        tensor = self._tensors[axis[0]]
        first = next(each for each in self._tensors.values() if each.ndim)
        is_image = tensor.ndim == 4 or (tensor.ndim == 3 and not tensor.is_floating_point())
        if is_image and first.ndim == 4 and not self.has_cache:
            return {-2: "height", -1: "width"}.get(axis[1] - tensor.ndim, "length")
        return "length"

    def _alike(self, axis: Axis) -> list[Axis]:
        return [x for x in self.free if x[1] is not None and self.series[x] == self.series[axis]]

    def _guesses(self, axis: Axis) -> Iterator[Dimension]:
        """A length may equal a width or a number of heads by chance, so its usual places lead."""
        if axis not in self.free or self.series[axis][0] < 2:
            return
        alike = self._alike(axis)
        usual = [each for each in alike if each == axis or self._is_usual(each, axis[1])]
        yield self.dimension("length", usual)
        if usual != alike:
            yield self.dimension("length", alike)

    def _is_usual(self, axis: Axis, like: int | None) -> bool:
        tensor = self._tensors[axis[0]]
        if tensor.ndim == 4:  # Keys and values, or a mask.
            return axis[1] == 2 or (axis[1] == 3 and tensor.shape[1] == 1)
        return axis[1] == like or not tensor.is_floating_point()
