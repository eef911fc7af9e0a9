"""Sorting, top-k and order statistics. NaN ranks highest, and equals keep their order."""

import math
from typing import Any

import torch

from poros_py.converters.cumulative import earlier, running_sum, scan
from poros_py.converters.indexing import gather_elements
from poros_py.converters.reductions import first_true, positions
from poros_py.network import Network, Size, Tensor, Unsupported, converter, trt
from poros_py.network.network import MAX_TOP_K

aten = torch.ops.aten

_LONGEST_SORT = 2**18
"""Merging takes memory that grows with the square of the length."""


def _keys(x: Tensor) -> Tensor:
    """Sort keys in the same order with no NaN, whose rank TensorRT leaves open."""
    if not x.dtype.is_floating_point:
        return x.to(torch.int32) if x.dtype == torch.bool else x
    below_infinity = (x.widened() * 0.5).minimum(torch.finfo(torch.float32).max)
    return x.net.where(x.isnan(), math.inf, below_infinity)


def _ranked(x: Tensor, k: Size, dim: int, largest: bool) -> Tensor:
    """The int32 indices of the first k."""
    keys = _keys(x)
    if k.max <= MAX_TOP_K:
        return _first_in_order(keys, k, dim, largest)
    if largest:
        keys = -keys if keys.dtype.is_floating_point else -1 - keys
    return _merged_order(keys.movedim(dim, -1)).slice(-1, 0, k).movedim(-1, dim)


def _first_in_order(keys: Tensor, k: Size, dim: int, largest: bool) -> Tensor:
    """The indices of the first k, with ties in the order of their indices.

    TensorRT leaves ties in any order, so a second pass sorts each run of them by index.
    """
    net, length = keys.net, keys.shape[dim]
    keys, indices = net.top_k(keys, k, dim, largest)
    if k.max == 1:
        return indices
    runs = running_sum((~keys.eq(earlier(keys, dim, 1))).to(torch.int32), dim)
    dtype = torch.float32 if k.max * length.max <= 2**24 else torch.int64
    _, order = net.top_k(runs.to(dtype) * length + indices.to(dtype), k, dim, largest=False)
    return gather_elements(indices, dim, order)


def _merged_order(keys: Tensor) -> Tensor:
    """Sorts the last axis in pieces. An element's place is the count of those before it in each."""
    net, length = keys.net, keys.shape[-1]
    if length.max > _LONGEST_SORT:
        raise Unsupported(f"it sorts up to {length.max} elements; an engine sorts {_LONGEST_SORT}")
    count = math.ceil(length.max / MAX_TOP_K)
    width = math.ceil(length.max / count)
    highest = math.inf if keys.dtype.is_floating_point else torch.iinfo(keys.dtype).max
    padded = net.pad(keys, [0], [count * width - length], fill=highest)
    pieces = padded.reshape([-1, count, width])
    order = _first_in_order(pieces, Size(width), -1, largest=False)
    pieces = gather_elements(pieces, -1, order)

    # Axis 1 is the piece searched, and axis 2 the element sought. Equals in earlier pieces precede.
    sought, searched = pieces.flatten(1).unsqueeze(1), positions(pieces, 1)
    own = positions(sought, 2) // width
    before = net.full([pieces.shape[0], count, count * width], 0, torch.int32)
    for bit in reversed(range(width.bit_length())):
        probe = before + (2**bit - 1)
        found = gather_elements(pieces, -1, probe.minimum(width - 1))
        is_before = (probe < width) & ((found < sought) | ((searched < own) & found.eq(sought)))
        before = net.where(is_before, probe + 1, before)
    places = net.where(searched.eq(own), positions(sought, 2) - own * width, before).sum(1)
    indices = (order + searched * width).flatten(1)
    merged = net.add(
        "scatter", indices, places, indices, trt.ScatterMode.ELEMENT, shape=indices.shape, axis=1
    )
    return merged.reshape(padded.shape)


def _sort_order(x: Tensor, dim: int, descending: bool = False) -> Tensor:
    return _ranked(x, x.shape[dim], dim, descending)


def _picked(x: Tensor, dim: int, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Those elements and their indices, as the op returns them."""
    shape = x.net.result.shape
    return gather_elements(x, dim, indices).reshape(shape), indices.reshape(shape).to(torch.int64)


@converter(aten.topk.default)
def topk(
    net: Network, x: Tensor, k: Size, dim: int, largest: bool, is_sorted: bool
) -> tuple[Tensor, Tensor]:
    x = x.with_rank(1)
    return _picked(x, dim, _ranked(x, k, dim, largest))


@converter(aten.sort.default)
def sort(net: Network, x: Tensor, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    x = x.with_rank(1)
    return _picked(x, dim, _sort_order(x, dim, descending))


@converter(aten.sort.stable)
def stable_sort(
    net: Network, x: Tensor, *, dim: int, descending: bool, **_: Any
) -> tuple[Tensor, Tensor]:
    return sort(net, x, dim, descending)


@converter(aten.kthvalue.default)
def kthvalue(net: Network, x: Tensor, k: Size, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    x = x.with_rank(1)
    return _picked(x, dim, _ranked(x, k, dim, largest=False).slice(dim, k - 1, 1))


def _median_index(x: Tensor, dim: int) -> Tensor:
    """The index of the median, without NaNs: the lower of two."""
    count = (~x.isnan()).to(torch.int32).sum(dim, keepdim=True)
    return gather_elements(_sort_order(x, dim), dim, (count - 1).maximum(0) // 2)


@converter(aten.nanmedian.dim)
def nanmedian(net: Network, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    x = x.with_rank(1)
    return _picked(x, dim, _median_index(x, dim))


@converter(aten.median.dim)
def median(net: Network, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    x = x.with_rank(1)
    has_nan = x.isnan().amax(dim, keepdim=True)
    return _picked(x, dim, net.where(has_nan, first_true(x.isnan(), dim), _median_index(x, dim)))


@converter(aten.nanmedian.default)
def nanmedian_of_all(net: Network, x: Tensor) -> Tensor:
    return nanmedian(net, x.flatten(), 0, False)[0]


@converter(aten.median.default)
def median_of_all(net: Network, x: Tensor) -> Tensor:
    return median(net, x.flatten(), 0, False)[0]


@converter(aten.mode.default)
def mode(net: Network, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The smallest of the most frequent values, at its last index."""
    x = x.with_rank(1)
    order = _sort_order(x, dim)
    values, places = gather_elements(x, dim, order), positions(x, dim)
    run_starts = scan(net.where(values.eq(earlier(values, dim, 1)), 0, places), dim, Tensor.maximum)
    repeats = places - run_starts
    longest = first_true(repeats.eq(repeats.amax(dim, keepdim=True)), dim)
    return _picked(x, dim, gather_elements(order, dim, longest))
