"""Arithmetic, comparison and logic, element by element."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from poros_py.frontends.paddle.registry import paddle_rule
from poros_py.frontends.paddle.values import Scalar, as_int, is_number

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "hardswish": F.hardswish,
    "logsigmoid": F.logsigmoid,
    "relu6": F.relu6,
    "silu": F.silu,
    "softsign": F.softsign,
    "swish": F.silu,
    "tanh_shrink": F.tanhshrink,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "elementwise_pow": torch.pow,
    "equal": torch.eq,
    "greater_equal": torch.ge,
    "greater_than": torch.gt,
    "less_equal": torch.le,
    "less_than": torch.lt,
    "multiply": torch.mul,
    "not_equal": torch.ne,
    "subtract": torch.sub,
}
_UNARY_AS_IN_TORCH = """
    abs acos acosh asin asinh atan atanh bitwise_not ceil cos cosh erf exp expm1 floor isfinite
    isinf isnan log log10 log1p log2 logical_not reciprocal relu rsqrt sigmoid sign sin sinh sqrt
    square tan tanh trunc
"""
_BINARY_AS_IN_TORCH = """
    add atan2 bitwise_and bitwise_or bitwise_xor floor_divide logical_and logical_or logical_xor
    maximum minimum remainder
"""


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x)


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, y: function(x, y)


for _op in [*_UNARY, *_UNARY_AS_IN_TORCH.split()]:
    paddle_rule(_op)(_unary(_UNARY.get(_op) or getattr(torch, _op)))
for _op in [*_BINARY, *_BINARY_AS_IN_TORCH.split()]:
    paddle_rule(_op)(_binary(_BINARY.get(_op) or getattr(torch, _op)))


def in_dtype(value: Scalar, dtype: torch.dtype) -> Scalar:
    """Paddle casts a scalar to the tensor's type, where PyTorch would promote the tensor."""
    if isinstance(value, Tensor):
        return value.to(dtype)
    if dtype.is_floating_point or dtype.is_complex or not is_number(value):
        return value
    if dtype == torch.bool:
        return bool(value)
    limits = torch.iinfo(dtype)
    return as_int(min(max(value, limits.min), limits.max))


@paddle_rule("add_n")
def add_n(parts: list[Tensor]) -> Tensor:
    return reduce(torch.add, parts)


@paddle_rule("divide")
def divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.is_floating_point() or x.is_complex() else x.div(y, rounding_mode="trunc")


@paddle_rule("pow")
def power(x: Tensor, *, y: float) -> Tensor:
    return x ** in_dtype(y, x.dtype)


@paddle_rule("scale")
def scale(x: Tensor, factor: Scalar, *, bias: float, bias_after_scale: bool) -> Tensor:
    factor, shift = in_dtype(factor, x.dtype), in_dtype(bias, x.dtype)
    if shift and not bias_after_scale:
        x = x + shift
    if not (is_number(factor) and factor == 1):
        x = x * factor
    return x + shift if shift and bias_after_scale else x


@paddle_rule("increment")
def increment(x: Tensor, *, value: float) -> Tensor:
    return x + in_dtype(value, x.dtype)


@paddle_rule("clip")
def clip(x: Tensor, low: Scalar, high: Scalar) -> Tensor:
    low, high = in_dtype(low, x.dtype), in_dtype(high, x.dtype)
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        return x.clamp_min(low).clamp_max(high)
    if x.is_floating_point() and is_number(low) and is_number(high):
        # An open bound is saved as the largest float32, which a narrower type cannot hold.
        limits = torch.finfo(x.dtype)
        low, high = max(low, limits.min), min(high, limits.max)
    return x.clamp(low, high)


@paddle_rule("round")
def round_(x: Tensor, *, decimals: int = 0) -> Tensor:
    return torch.round(x, decimals=decimals) if decimals else torch.round(x)


@paddle_rule("cast")
def cast(x: Tensor, *, dtype: torch.dtype) -> Tensor:
    return x.to(dtype=dtype)


@paddle_rule("where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return torch.where(condition, x, y)


@paddle_rule("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    return torch.where(mask, value.to(x.dtype), x)
