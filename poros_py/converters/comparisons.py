"""Comparisons, and the ops that choose between elements."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from poros_py.converters.floats import is_finite
from poros_py.network import Network, Tensor, Unsupported, converter
from poros_py.network.tensor import result_dtype

aten, prims = torch.ops.aten, torch.ops.prims

_MOST_PAIRS = 2**26
_RELATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "eq": Tensor.eq,
    "ne": lambda x, y: ~x.eq(y),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}


def _register_relation(name: str, relation: Callable[[Tensor, Tensor], Tensor]) -> None:
    @converter(getattr(aten, name).Tensor, getattr(aten, name).Scalar, getattr(prims, name).default)
    def compare(net: Network, x: Tensor, y: Tensor) -> Tensor:
        dtype = result_dtype(x, y)
        x, y = x.to(dtype), y.to(dtype)  # A number that does not fit wraps, as in PyTorch.
        if dtype == torch.uint8:  # TensorRT only stores it.
            x, y = x.widened(), y.widened()
        return relation(x, y)


for _name, _relation in _RELATIONS.items():
    _register_relation(_name, _relation)


@converter(aten.isnan.default)
def isnan(net: Network, x: Tensor) -> Tensor:
    return x.isnan()


@converter(aten.isinf.default)
def isinf(net: Network, x: Tensor) -> Tensor:
    return x.isinf()


@converter(aten.isfinite.default, prims.isfinite.default)
def isfinite(net: Network, x: Tensor) -> Tensor:
    return is_finite(x)


@converter(aten.isclose.default)
def isclose(
    net: Network, x: Tensor, y: Tensor, rtol: float, atol: float, equal_nan: bool
) -> Tensor:
    same = x.eq(y) | (x.isnan() & y.isnan()) if equal_nan else x.eq(y)
    if rtol == atol == 0:
        return same
    if not x.dtype.is_floating_point:
        x, y = x.widened(), y.widened()
    error = (x - y).abs()
    return same | (is_finite(error) & (error <= (y * rtol).abs() + atol))


@converter(aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor)
def isin(net: Network, x: Tensor, members: Tensor, *, invert: bool, **_: Any) -> Tensor:
    if (pairs := (x.numel() * members.numel()).max) > _MOST_PAIRS:
        raise Unsupported(f"it compares up to {pairs} pairs; an engine compares {_MOST_PAIRS}")
    dtype = result_dtype(x, members)
    found = x.to(dtype).unsqueeze(-1).eq(members.to(dtype).flatten()).amax(-1)
    return ~found if invert else found


@converter(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar)
@converter(prims.where.default)
def where(net: Network, condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    return net.where(condition, then, otherwise)


@converter(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(net: Network, x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    return net.where(mask, value.to(x.dtype), x)


@converter(aten.maximum.default, aten.max.other, prims.maximum.default)
@converter(aten.clamp_min.default, aten.clamp_min.Tensor)
def maximum(net: Network, x: Tensor, y: Tensor) -> Tensor:
    return clamp(net, x, y, None)


@converter(aten.minimum.default, aten.min.other, prims.minimum.default)
@converter(aten.clamp_max.default, aten.clamp_max.Tensor)
def minimum(net: Network, x: Tensor, y: Tensor) -> Tensor:
    return clamp(net, x, None, y)


@converter(aten.clamp.default, aten.clamp.Tensor, aten.clip.default, aten.clip.Tensor)
@converter(aten.hardtanh.default)
def clamp(net: Network, x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    """Clamps without TensorRT's clip, which turns NaN into the lower bound (CLIP_LOSES_NAN)."""
    x = x.to(net.result.dtype)
    x = x if low is None else x.maximum(low.to(x.dtype))
    return x if high is None else x.minimum(high.to(x.dtype))


@converter(aten.fmax.default, prims.fmax.default)
def fmax(net: Network, x: Tensor, y: Tensor) -> Tensor:
    return net.where(y.isnan() | (x > y), x, y)


@converter(aten.fmin.default, prims.fmin.default)
def fmin(net: Network, x: Tensor, y: Tensor) -> Tensor:
    return net.where(y.isnan() | (x < y), x, y)


@converter(aten.nan_to_num.default)
def nan_to_num(
    net: Network, x: Tensor, nan: float | None, posinf: float | None, neginf: float | None
) -> Tensor:
    if not x.dtype.is_floating_point:
        return x
    limits = torch.finfo(x.dtype)
    highest = limits.max if posinf is None else posinf
    lowest = limits.min if neginf is None else neginf
    bounded = net.where(x.isinf(), net.where(x > 0, highest, lowest).to(x.dtype), x)
    return net.where(x.isnan(), nan or 0.0, bounded)
