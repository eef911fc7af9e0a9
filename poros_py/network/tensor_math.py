"""`Tensor`'s mathematical methods. Most are the built-in converter of the op of the same name."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from poros_py.graph.types import TensorType
from poros_py.network.built_in import BUILT_IN
from poros_py.network.size import Size, SizeLike, broadcast

if TYPE_CHECKING:
    from poros_py.network.tensor import Axes, Operand, Tensor

aten = torch.ops.aten


def result_dtype(*tensors: Tensor) -> torch.dtype:
    """PyTorch's promotion: numbers yield to 0-d tensors of their kind, and those to the rest."""
    dimensioned = [each.dtype for each in tensors if each.ndim]
    zero_d = [each.dtype for each in tensors if not each.ndim and not each.is_number]
    numbers = [each.dtype for each in tensors if each.is_number]
    numbers = [torch.float32 if dtype.is_floating_point else dtype for dtype in numbers]
    tiers = [functools.reduce(torch.promote_types, t) for t in (dimensioned, zero_d, numbers) if t]
    return max(tiers, key=lambda dtype: 2 if dtype.is_floating_point else dtype != torch.bool)


def _convert(op: Any, x: Tensor, dtype: torch.dtype, shape: Sequence[SizeLike], *args: Any) -> Any:
    """Runs a built-in converter in the middle of another, for a result of this dtype and shape."""
    net, outer = x.net, x.net.results
    net.results = [net.describe(TensorType(dtype, tuple(Size.of(size).expr for size in shape)))]
    try:
        return BUILT_IN[op](net, x, *args).to(dtype)
    finally:
        net.results = outer


def _own_dtype(x: Tensor) -> torch.dtype:
    """A Python float is held in float64, and computed with in float32."""
    return torch.float32 if x.is_number and x.dtype.is_floating_point else x.dtype


def as_float(x: Tensor) -> Tensor:
    return x if x.dtype.is_floating_point else x.widened()


def of_floats(op: Any) -> Callable[[Tensor], Tensor]:
    """A function of each element, whose result for integers is float32."""
    return lambda x: of_any_dtype(op)(as_float(x))


def of_any_dtype(op: Any) -> Callable[[Tensor], Tensor]:
    """A function of each element that keeps the dtype."""
    return lambda x: _convert(op, x.to(_own_dtype(x)), _own_dtype(x), x.shape)


def square(x: Tensor) -> Tensor:
    return x * x


def power(x: Tensor, exponent: Operand) -> Tensor:
    return _binary(aten.pow.Tensor_Tensor, x, x.net.tensor(exponent))


def power_of(exponent: Tensor, base: Operand) -> Tensor:
    return power(exponent.net.tensor(base), exponent)


def remainder(x: Tensor, divisor: Operand) -> Tensor:
    return _binary(aten.remainder.Tensor, x, x.net.tensor(divisor))


def _binary(op: Any, x: Tensor, y: Tensor) -> Tensor:
    result: Tensor = _convert(op, x, result_dtype(x, y), broadcast(x.shape, y.shape), y)
    return result


def clamp(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return x.net.where(mask, x.net.tensor(value).to(x.dtype), x)


def isfinite(x: Tensor) -> Tensor:
    return ~(x.isnan() | x.isinf())


def matmul(x: Tensor, other: Tensor | torch.Tensor) -> Tensor:
    """`torch.matmul`: an operand of rank 1 is a vector."""
    y = x.net.tensor(other)
    product = x.net.matmul(x.with_rank(2), y.unsqueeze(1) if y.ndim == 1 else y)
    return product.squeeze([axis for axis, each in ((-2, x), (-1, y)) if each.ndim == 1]).to(
        x.dtype
    )


def softmax(x: Tensor, dim: int) -> Tensor:
    result: Tensor = _convert(aten.softmax.int, x, x.dtype, x.shape, dim)
    return result


def cumsum(x: Tensor, dim: int) -> Tensor:
    dtype = x.dtype if x.dtype.is_floating_point else torch.int64
    result: Tensor = _convert(aten.cumsum.default, x, dtype, x.shape, dim)
    return result


def reduction(operation: Any) -> Callable[..., Tensor]:
    """TensorRT's own reduction, in the tensor's dtype. `dim` is PyTorch's name for `dims`."""

    def reduce(x: Tensor, dims: Axes = None, keepdim: bool = False, *, dim: Axes = None) -> Tensor:
        return x.net.reduce(operation, x, dims if dim is None else dim, keepdim)

    return reduce


def logical_reduction(operation: Any) -> Callable[..., Tensor]:
    def reduce(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
        return x.net.reduce(operation, x.to(torch.bool), dim, keepdim)

    return reduce


def position_of(op: Any) -> Callable[..., Tensor]:
    """`argmax` or `argmin`."""

    def reduce(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        axes = x.axes(dim)
        shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdim or i not in axes]
        result: Tensor = _convert(op, x, torch.int64, shape, dim, keepdim)
        return result

    return reduce
