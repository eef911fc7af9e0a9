"""Writing by index, right whatever the indices repeat. One out of range writes nothing.

TensorRT's scatter has no reductions, and leaves open which of two writes to an element is kept.
So each element looks for its writers instead, and the last one wins, as in PyTorch on the CPU.
"""

import math
from typing import cast

import torch

from poros_py.converters.indexing import along, gather_elements
from poros_py.converters.reductions import amax, amin, positions
from poros_py.network import Network, Reduction, Size, Tensor, Unsupported, trt

MAX_PAIRS = 2**26
"""A reduction weighs each element of the source against each place that it could go to."""
_FEW_PAIRS = 2**22


def scattered(
    x: Tensor,
    axis: int,
    index: Tensor,
    source: Tensor,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    """`x` with the source written or reduced into it, at the index along one axis.

    The three have one rank. Along the other axes, the index and the source may broadcast.
    """
    if reduce is not None:
        return _reduced(x, axis, index, source, reduce, include_self)
    turn = _last_turn(index, axis, x.shape[axis])
    position = (turn - 1).maximum(0)
    if turn.numel().is_always(turn.shape[axis]):
        written = x.net.gather(source, axis, position.flatten())
    else:
        written = gather_elements(source, axis, position)
    return x.net.where(turn > 0, written, x)


def _matches(index: Tensor, axis: int, size: Size) -> Tensor:
    """Whether each index, along the axis, names each place, along a new axis after it."""
    return index.unsqueeze(axis + 1).eq(along(index.net.arange(size), axis + 1, index.ndim + 1))


def _last_turn(index: Tensor, axis: int, size: Size) -> Tensor:
    """For each place, which index is the last to name it, counting from 1; or 0 if none does."""
    net, turns = index.net, positions(index, axis) + 1
    if (index.numel() * size).max <= _FEW_PAIRS:
        return net.where(_matches(index, axis, size), turns.unsqueeze(axis + 1), 0).amax(axis)
    # A binary search. In each round all who write to a place write the same, so order is moot.
    place = net.where((index < 0) | (index > size), size, index)  # One spare place, at the end.
    room = (size + 1).at_least(index.shape[axis])  # TensorRT wants the index no longer.
    found = net.full(index.shape_with(axis, room), 0, torch.int32)
    for bit in reversed(range(index.shape[axis].max.bit_length())):
        guess = gather_elements(found, axis, place) + 2**bit
        holds = (turns >= guess) & (place < size)
        update = (net.where(holds, place, size), net.where(holds, guess, 0))
        found = net.add(
            "scatter", found, *update, trt.ScatterMode.ELEMENT, shape=found.shape, axis=axis
        )
    return found.slice(axis, 0, size)


def _reduced(
    x: Tensor, axis: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    net = cast(Network, x.net)
    working = torch.int32 if x.dtype == torch.bool else x.dtype
    working = torch.float32 if x.dtype.is_floating_point else working
    old = x.to(working)
    matches, candidates = _candidates(index, source.to(working), axis, x)
    count = matches.to(torch.int32).sum(axis)
    if reduce in ("amax", "amin"):
        widest = math.inf if working.is_floating_point else torch.iinfo(working).max
        narrowest = -math.inf if working.is_floating_point else torch.iinfo(working).min
        extreme, neutral = (amax, narrowest) if reduce == "amax" else (amin, widest)
        new = extreme(net, net.where(matches, candidates, neutral), [axis])
        if include_self:
            both = [old.unsqueeze(0), new.expand(x.shape).unsqueeze(0)]
            new = extreme(net, net.concat(both, 0), [0])
    elif reduce == "prod":
        new = net.reduce(Reduction.PROD, net.where(matches, candidates, 1), axis)
        new = new * old if include_self else new
    elif reduce in ("sum", "mean"):
        new = net.where(matches, candidates, 0).sum(axis)
        new = new + old if include_self else new
        if reduce == "mean":
            divisor = (count + int(include_self)).maximum(1)
            new = new / divisor if working.is_floating_point else new // divisor
    else:
        raise Unsupported(f"the reduction {reduce!r} is unknown")
    return net.where(count > 0, new.to(x.dtype), x)


def _candidates(index: Tensor, source: Tensor, axis: int, x: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each element (along the axis) goes to each place (the next), and the elements."""
    net, size, length = x.net, x.shape[axis], index.shape[axis]
    table = None
    if index.value is not None and size.is_static and index.numel() == length:
        table = _writers(index.value.flatten(), int(size))
        length = Size(len(table))
    if (pairs := (x.numel() * length).max) > MAX_PAIRS:
        raise Unsupported(
            f"TensorRT has no scatter that reduces, and comparing takes up to {pairs} pairs, "
            f"where {MAX_PAIRS} are allowed"
        )
    if table is None:
        return _matches(index, axis, size), source.unsqueeze(axis + 1)
    matches = net.constant(table >= 0).reshape(index.shape_with(axis, *table.shape))
    return matches, net.gather(source, axis, net.constant(table.clamp(min=0)))


def _writers(index: torch.Tensor, size: int) -> torch.Tensor:
    """A column for each place: the positions in the index that name it, and then -1."""
    order = index.argsort(stable=True)
    order = order[(index[order] >= 0) & (index[order] < size)]
    places = index[order]
    rows = torch.arange(len(places)) - torch.searchsorted(places, places)
    depth = int(rows.max()) + 1 if len(rows) else 1
    if depth * size > MAX_PAIRS:
        raise Unsupported(f"one of {size} places is written {depth} times, which is too uneven")
    return torch.full((depth, size), -1).index_put((rows, places), order)
