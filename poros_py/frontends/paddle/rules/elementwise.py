"""Arithmetic, comparison and logic, element by element."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from poros_py.frontends.paddle.registry import paddle_rule
from poros_py.frontends.paddle.values import SUCCESSORS, Scalar, as_int, is_number

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "as_complex": lambda x: torch.complex(x[..., 0], x[..., 1]),
    "as_real": lambda x: torch.stack([x.real, x.imag], -1),
    "conj": torch.conj_physical,
    "erfinv": lambda x: torch.erfinv(x.clamp(-1, 1)),
    "gammaln": torch.lgamma,
    "i0e": torch.special.i0e,
    "i1": torch.special.i1,
    "i1e": torch.special.i1e,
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
    "copysign": lambda x, y: torch.copysign(x, y).to(x.dtype),
    "gammaincc": lambda x, y: torch.special.gammaincc(x, y).masked_fill((x <= 0) | (y <= 0), 1),
    "heaviside": lambda x, y: torch.where(x == 0, y, (x > 0).to(x.dtype)),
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
    square tan tanh trunc angle digamma i0 imag lgamma real
"""
_BINARY_AS_IN_TORCH = """
    add atan2 bitwise_and bitwise_or bitwise_xor floor_divide logical_and logical_or logical_xor
    maximum minimum remainder complex fmax fmin nextafter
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
    """The scalar in the tensor's dtype.

    Paddle casts a scalar to the tensor's type, where PyTorch would promote the tensor.
    """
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
    if not x.dim() and not x.is_floating_point() and is_number(factor) and factor == shift == 1:
        SUCCESSORS[following := x + 1] = x
        return following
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


@paddle_rule("lerp")
def lerp(x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    return x + weight * (y - x)


@paddle_rule("logit")
def logit(x: Tensor, *, eps: float) -> Tensor:
    return torch.logit(x, eps or None)


@paddle_rule("polygamma")
def polygamma(x: Tensor, *, n: int) -> Tensor:
    return torch.polygamma(n, x)


@paddle_rule("isclose")
def isclose(x: Tensor, y: Tensor, rtol: float, atol: float, *, equal_nan: bool) -> Tensor:
    return torch.isclose(x, y, rtol, atol, equal_nan)


@paddle_rule("allclose")
def allclose(x: Tensor, y: Tensor, rtol: float, atol: float, *, equal_nan: bool) -> Tensor:
    return torch.isclose(x, y, rtol, atol, equal_nan).all()


@paddle_rule("equal_all")
def equal_all(x: Tensor, y: Tensor) -> Tensor:
    if x.shape != y.shape:
        return x.new_zeros((), dtype=torch.bool)
    # Paddle takes floats within 1e-8 as equal.
    return ((x == y) | ((x - y).abs() < 1e-8) if x.is_floating_point() else x == y).all()


def _is_in_range(x: Tensor, amount: Tensor) -> Tensor:
    return (amount >= 0) & (amount < 8 * x.element_size())


@paddle_rule("bitwise_left_shift")
def left_shift(x: Tensor, amount: Tensor) -> Tensor:
    return torch.where(_is_in_range(x, amount), x << amount, 0)


@paddle_rule("bitwise_right_shift")
def right_shift(x: Tensor, amount: Tensor, *, is_arithmetic: bool) -> Tensor:
    top = 8 * x.element_size() - 1
    if is_arithmetic and x.is_signed():
        return x >> torch.where(_is_in_range(x, amount), amount, top)
    shifted = x >> amount
    if x.is_signed():  # Clears the copies of the sign bit.
        shifted = shifted & ~(torch.full_like(x, -(1 << top)) >> amount << 1)
    return torch.where(_is_in_range(x, amount), shifted, 0)
