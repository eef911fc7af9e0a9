"""The ranges to compile a part for: the sizes that it was seen at, with room to spare."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from poros_py.errors import PorosError
from poros_py.graph.inputs import Input
from poros_py.optimizing.axes import Axes, Dimension
from poros_py.optimizing.calls import Axis, Call, Flat, Kind, parameter_names
from poros_py.optimizing.probing import matmuls_at, resized, runs_at

ROLES = ("batch", "length", "cache")
MIN_BATCH, MIN_LENGTH = 4, 128
"""The least that a range reaches up to."""
_LARGE_SAMPLE = 2**19
"""Elements. A batch of such samples only gets room to double."""
_PROBES = 4
_POSITIONS = ("max_position_embeddings", "max_target_positions", "n_positions")

Given = Mapping[str, Any]


def check_ranges(given: Any, modules: Mapping[str, nn.Module]) -> None:
    if not isinstance(given, Mapping):
        raise PorosError(f"ranges is {given!r}; give a dict, such as {{'batch': (1, 8)}}")
    for key, value in given.items():
        if isinstance(value, Input):
            path, _, name = str(key).rpartition(".")
            owners = [each for at, each in modules.items() if path in ("", at)]
            if not any(name in parameter_names(each) for each in owners):
                raise PorosError(
                    f"ranges has {key!r}, which no module's forward takes; name an argument, as "
                    "in 'x', or a module and its argument, as in 'backbone.x'"
                )
        elif key not in ROLES:
            raise PorosError(
                f"ranges has {key!r}; give (min, max) for one of {ROLES}, or a poros.Input for "
                "an argument"
            )
        elif not _is_range(value):
            raise PorosError(f"ranges[{key!r}] is {value!r}; give (min, max), from 1 up")


def _is_range(value: Any) -> bool:
    is_pair = isinstance(value, tuple | list) and [type(each) for each in value] == [int, int]
    return is_pair and 1 <= value[0] <= value[1]


def max_positions(module: nn.Module) -> float:
    """The longest sequence that a `transformers` model is configured for."""
    configs = [config := getattr(module, "config", None)]
    configs += [getattr(config, name, None) for name in ("decoder", "text_config")]
    found = (getattr(each, name, None) for each in configs for name in _POSITIONS)
    return min((each for each in found if type(each) is int and each > 0), default=math.inf)


def inputs_to_try(path: str, module: nn.Module, kind: Kind, given: Given) -> list[Call]:
    """Arguments for `compile`: with room, for the sizes seen, and for the commonest call alone."""
    axes, seen = Axes(kind), Axes(kind).dimensions
    if not axes.has_cache:
        _untie(module, kind, axes)
    _Room(module, kind, axes, given).make(_apply_inputs(path, module, kind, axes, given))
    commonest = [Dimension(each.role, each.offsets, each.seen[:1]) for each in seen]
    choices = [axes.dimensions, seen]
    if 2 * max(kind.seen.values()) >= kind.seen.total():
        choices.append(commonest)
    distinct = {repr(_limits(kind, each)): each for each in choices}
    return [_inputs(kind, each) for each in distinct.values()]


def _untie(module: nn.Module, kind: Kind, axes: Axes) -> None:
    """Separates sizes that kept a constant distance by chance."""
    sizes = kind.example.sizes
    for each in list(axes.dimensions):
        for offset in set(each.offsets.values()) - {0}:
            group = [axis for axis, n in each.offsets.items() if n == offset]
            is_size = all(axis[1] is not None for axis in each.offsets)
            changes = ({axis: sizes[axis] + step for axis in group} for step in (-1, 1))
            if is_size and all(runs_at(module, kind.example, change) for change in changes):
                each.offsets = {axis: n for axis, n in each.offsets.items() if n != offset}
                axes.dimensions.append(axes.dimension("length", group))


def _apply_inputs(
    path: str, module: nn.Module, kind: Kind, axes: Axes, given: Given
) -> set[Dimension]:
    """Gives dimensions the ranges of the user's `Input`s, and returns them."""
    settled = set()
    names, leaves = kind.example.argument_names(module), kind.example.leaves
    for (position, axis), sizes in axes.series.items():
        name, leaf = names[position], leaves[position]
        spec = given.get(f"{path}.{name}", given.get(name))
        if not isinstance(spec, Input):
            continue
        if axis is None and spec.values is not None:
            low, high = spec.values.min, spec.values.max
            if (position, axis) in axes.free:
                axes.dimensions.append(axes.dimension("number", [(position, axis)]))
        elif axis is not None and leaf.ndim == len(spec.min):
            low, high = spec.min[axis], spec.max[axis]
        else:
            continue
        if low <= min(sizes) and max(sizes) <= high:  # Else it is for a namesake in another part.
            dimension = axes.dimension_of((position, axis))
            offset = dimension.offsets[position, axis]
            if dimension not in settled or low < high:
                dimension.low, dimension.high = low - offset, high - offset
            settled.add(dimension)
    return settled


class _Room:
    """Widens ranges as far as the module, run in PyTorch, takes them."""

    def __init__(self, module: nn.Module, kind: Kind, axes: Axes, given: Given) -> None:
        self._module, self._example, self._axes, self._given = module, kind.example, axes, given

    def make(self, settled: set[Dimension]) -> None:
        axes = self._axes
        axes.add_image_sides()
        unsettled = [each for each in axes.dimensions if each not in settled]
        sides = [each for each in unsettled if each.role in ("height", "width")]
        self._widen({each: self._wish_for_side(each) for each in sides})
        for each in unsettled:
            if each not in sides:
                self._widen({each: self._wish(each)})
        for guesses in axes.likely_lengths():
            if found := next((x for x in guesses if self._widen({x: self._wish(x)})), None):
                axes.dimensions.append(found)

    def _wish(self, dimension: Dimension) -> tuple[int, int]:
        low, high = dimension.low, dimension.high
        if isinstance(given := self._given.get(dimension.role), tuple | list):
            wish = given[0], given[1]
        elif dimension.role == "batch":
            sample = self._example.leaves[next(iter(dimension.offsets))[0]].shape[1:].numel()
            wish = 1, max(2 * high, MIN_BATCH if sample < _LARGE_SAMPLE else 0)
        elif dimension.role == "number":
            wish = min(2 * low, 0), max(2 * high, MIN_LENGTH)
        else:  # A length of 1 often takes a graph variant, and so weights, of its own.
            wish = 2, max(2 * high, MIN_LENGTH)
        limit = max_positions(self._module) if dimension.role == "length" else math.inf
        return min(wish[0], low), max(high, int(min(wish[1], limit - _reach(dimension))))

    def _wish_for_side(self, dimension: Dimension) -> tuple[int, int]:
        """Either way round, and a quarter smaller or larger, in the steps that were seen."""
        position = next(iter(dimension.offsets))[0]
        rank = self._example.leaves[position].ndim
        sides = [x for axis in (rank - 2, rank - 1) for x in self._axes.series[position, axis]]
        step = math.gcd(32, *sides)
        low = max(min(sides) * 3 // 4 // step * step, step, 2)
        return min(low, dimension.low), math.ceil(max(sides) * 1.25 / step) * step

    def _widen(self, wishes: Mapping[Dimension, tuple[int, int]]) -> bool:
        """Moves the dimensions towards their wishes together. False if they cannot move."""
        before = [(each.low, each.high) for each in wishes]
        for end, name in enumerate(("low", "high")):
            ends = {each: (getattr(each, name), wish[end]) for each, wish in wishes.items()}
            for sizes in _towards(ends):
                if self._has_room(sizes):
                    for each, size in sizes.items():
                        setattr(each, name, size)
                    break
        return before != [(each.low, each.high) for each in wishes]

    def _has_room(self, sizes: Mapping[Dimension, int]) -> bool:
        """More turns of a Python loop would take a graph of their own, with its own weights."""
        count = self._matmuls(sizes)
        if count is None or all(x.role in self._given or n < x.high for x, n in sizes.items()):
            return count is not None
        return count <= (self._matmuls({each: each.high for each in sizes}) or count)

    def _matmuls(self, sizes: Mapping[Dimension, int]) -> int | None:
        at = {axis: n for each, size in sizes.items() for axis, n in each.at(size).items()}
        return matmuls_at(self._module, self._example, at)


def _reach(dimension: Dimension) -> int:
    return max(dimension.offsets.values())


def _towards(ends: Mapping[Dimension, tuple[int, int]]) -> Iterator[dict[Dimension, int]]:
    """Sizes from the wished ones back towards the seen ones, by halves."""
    for halvings in range(_PROBES):
        sizes = {x: seen + int((wish - seen) / 2**halvings) for x, (seen, wish) in ends.items()}
        if any(sizes[each] != seen for each, (seen, _) in ends.items()):
            yield sizes


def _limits(kind: Kind, dimensions: list[Dimension]) -> dict[Axis, tuple[int, int, int]]:
    limits = {axis: (size, size, size) for axis, size in kind.example.sizes.items()}
    for each in dimensions:
        for axis, offset in each.offsets.items():
            limits[axis] = each.low + offset, each.seen[0] + offset, each.high + offset
    return limits


def _inputs(kind: Kind, dimensions: list[Dimension]) -> Call:
    limits, names = _limits(kind, dimensions), dict[Axis, str]()
    for number, each in enumerate(dimensions):
        namesakes = sum(other.role == each.role for other in dimensions[:number])
        label = f"{each.role}{namesakes + 1 if namesakes else ''}"
        names |= {axis: f"{label}_plus_{n}" if n else label for axis, n in each.offsets.items()}
    at_opt = {axis: opt for axis, (_, opt, _) in limits.items() if opt}
    leaves = Flat(resized(kind.example, at_opt)).leaves
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor) and leaf.ndim:
            axes = [(position, axis) for axis in range(leaf.ndim)]
            low, opt, high = zip(*(limits[axis] for axis in axes), strict=True)
            if low != high:
                labels = [names.get(axis) for axis in axes]
                leaves[position] = Input(min=low, opt=opt, max=high, example=leaf, names=labels)
        elif (position, None) in names:
            least, usual, most = limits[position, None]
            name = names[position, None] if least >= 0 else None
            if least != most:
                leaves[position] = Input(min=least, opt=usual, max=most, names=name)
    return kind.example.call(leaves)
