"""`Tensor`'s mathematical methods. Most are the built-in converter of the op of the same name."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from poros_py.graph.types import TensorType
from poros_py.network.built_in import BUILT_IN
from poros_py.network.interface import Plain
from poros_py.network.size import Size, SizeLike, broadcast
from poros_py.network.tensor_base import BaseTensor, T, as_float, result_dtype

aten = torch.ops.aten


def _convert(op: Any, x: T, dtype: torch.dtype, shape: Sequence[SizeLike], *args: Any) -> T:
    """Runs a built-in converter in the middle of another, for a result of this dtype and shape."""
    net, outer = x.net, x.net.results
    net.results = [net.describe(TensorType(dtype, tuple(Size.of(size).expr for size in shape)))]
    try:
        result: T = BUILT_IN[op](net, x, *args)
        return result.to(dtype)
    finally:
        net.results = outer


def _own_dtype(x: BaseTensor) -> torch.dtype:
    """A Python float is held in float64, and computed with in float32."""
    return torch.float32 if x.is_number and x.dtype.is_floating_point else x.dtype


def of_floats(op: Any) -> Callable[[T], T]:
    """A function of each element, whose result for integers is float32."""
    return lambda x: of_any_dtype(op)(as_float(x))


def of_any_dtype(op: Any) -> Callable[[T], T]:
    """A function of each element that keeps the dtype."""
    return lambda x: _convert(op, x.to(_own_dtype(x)), _own_dtype(x), x.shape)


def square(x: T) -> T:
    return x * x


def power(x: T, exponent: T | Plain) -> T:
    return _binary(aten.pow.Tensor_Tensor, x, x.net.tensor(exponent))


def power_of(exponent: T, base: T | Plain) -> T:
    return power(exponent.net.tensor(base), exponent)


def remainder(x: T, divisor: T | Plain) -> T:
    return _binary(aten.remainder.Tensor, x, x.net.tensor(divisor))


def _binary(op: Any, x: T, y: T) -> T:
    return _convert(op, x, result_dtype(x, y), broadcast(x.shape, y.shape), y)


def clamp(x: T, min: T | Plain | None = None, max: T | Plain | None = None) -> T:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


def masked_fill(x: T, mask: T, value: T | Plain) -> T:
    return x.net.where(mask, x.net.tensor(value).to(x.dtype), x)


def isfinite(x: T) -> T:
    return ~(x.isnan() | x.isinf())


def matmul(x: T, other: T | torch.Tensor) -> T:
    """`torch.matmul`: an operand of rank 1 is a vector."""
    y = x.net.tensor(other)
    product = x.net.matmul(x.with_rank(2), y.unsqueeze(1) if y.ndim == 1 else y)
    return product.squeeze([axis for axis, each in ((-2, x), (-1, y)) if each.ndim == 1]).to(
        x.dtype
    )


def softmax(x: T, dim: int) -> T:
    return _convert(aten.softmax.int, x, x.dtype, x.shape, dim)


def cumsum(x: T, dim: int) -> T:
    dtype = x.dtype if x.dtype.is_floating_point else torch.int64
    return _convert(aten.cumsum.default, x, dtype, x.shape, dim)


def position_of(op: Any, x: T, dim: int | None, keepdim: bool) -> T:
    """`argmax` or `argmin`."""
    axes = x.axes(dim)
    shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdim or i not in axes]
    return _convert(op, x, torch.int64, shape, dim, keepdim)
