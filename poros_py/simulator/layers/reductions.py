"""Layers that combine or rank the elements along an axis."""

import math

import torch
from torch import Tensor

from poros_py.network.records import Layer
from poros_py.simulator.layers.common import Fault, axes_of, evaluates, setting

_MAX_TOP_K = 3840


@evaluates("REDUCE", in_float32=True)
def reduce(layer: Layer, x: Tensor) -> Tensor:
    axes = axes_of(layer["axes"])
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    volume = math.prod(x.shape[axis] for axis in axes)
    rows = x.permute(kept + axes).reshape([*(x.shape[axis] for axis in kept), volume])
    result = _reduce_rows(rows, layer["op"])
    if layer["keep_dims"]:
        return result.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])
    return result


def _reduce_rows(rows: Tensor, op: str) -> Tensor:
    floating, volume = rows.is_floating_point(), rows.shape[-1]
    if op == "PROD":
        return rows.prod(-1, dtype=rows.dtype)
    if op in ("MAX", "MIN"):
        highest = math.inf if floating else torch.iinfo(rows.dtype).max
        neutral = highest if op == "MIN" else -highest - 1
        if not volume:
            return rows.new_full(rows.shape[:-1], neutral)
        numbers = rows.masked_fill(rows.isnan(), neutral)
        return numbers.amax(-1) if op == "MAX" else numbers.amin(-1)
    total = rows.sum(-1, dtype=rows.dtype)
    if op == "SUM":
        return total
    return total / volume if floating else total.div(max(volume, 1), rounding_mode="trunc")


@evaluates("CUMULATIVE", in_float32=True)
def cumulative(layer: Layer, x: Tensor, axis: Tensor) -> Tensor:
    dim = int(axis)
    if layer["reverse"]:
        x = x.flip(dim)
    if layer["exclusive"] and x.numel():
        x = x.roll(1, dim).index_fill(dim, torch.tensor(0), 0)
    sums = x.cumsum(dim, dtype=x.dtype)
    return sums.flip(dim) if layer["reverse"] else sums


@evaluates("TOPK")
def top_k(layer: Layer, x: Tensor, count: Tensor | None = None) -> tuple[Tensor, Tensor]:
    (axis,), k = axes_of(layer["axes"]), setting(layer, "k", count)
    if not 0 <= k <= min(x.shape[axis], _MAX_TOP_K):
        raise Fault(f"k is {k}; the axis has {x.shape[axis]} and TensorRT allows {_MAX_TOP_K}")
    if x.isnan().any():
        raise Fault("the rank of a NaN is undefined")
    values, indices = x.sort(dim=axis, descending=layer["op"] == "MAX", stable=True)
    return values.narrow(axis, 0, k), indices.narrow(axis, 0, k).to(layer.dtypes[1])
