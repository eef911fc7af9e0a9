"""A tensor in a network under construction. It reads like a `torch.Tensor`."""

from __future__ import annotations

import operator
from typing import Any, Self, cast

import torch

from poros_py.network import tensor_indexing, tensor_math
from poros_py.network.binding import Reduction
from poros_py.network.interface import Axes as Axes
from poros_py.network.interface import Plain
from poros_py.network.size import Size, broadcast
from poros_py.network.tensor_base import BaseTensor
from poros_py.network.tensor_base import result_dtype as result_dtype

aten = torch.ops.aten


class Tensor(BaseTensor):
    """A value in the network, with the methods and operators of a `torch.Tensor`.

    Operators promote and broadcast as PyTorch's do, and axes may be negative. A constant has its
    `value`, stays one through casts and changes of shape, and becomes a layer only when it is used.
    """

    __getitem__ = tensor_indexing.subscript
    __iter__ = None  # Else Python would iterate by subscripts.
    select = tensor_indexing.select
    index_select = tensor_indexing.index_select
    chunk = tensor_indexing.chunk
    flip = tensor_indexing.flip

    cumsum = tensor_math.cumsum
    softmax = tensor_math.softmax

    tanh = tensor_math.of_floats(aten.tanh.default)
    sigmoid = tensor_math.of_floats(aten.sigmoid.default)
    rsqrt = tensor_math.of_floats(aten.rsqrt.default)
    reciprocal = tensor_math.of_floats(aten.reciprocal.default)
    erf = tensor_math.of_floats(aten.erf.default)
    sin = tensor_math.of_floats(aten.sin.default)
    cos = tensor_math.of_floats(aten.cos.default)
    tan = tensor_math.of_floats(aten.tan.default)
    atan = tensor_math.of_floats(aten.atan.default)
    log1p = tensor_math.of_floats(aten.log1p.default)
    log2 = tensor_math.of_floats(aten.log2.default)
    expm1 = tensor_math.of_floats(aten.expm1.default)
    relu = tensor_math.of_any_dtype(aten.relu.default)
    sign = tensor_math.of_any_dtype(aten.sign.default)
    ceil = tensor_math.of_any_dtype(aten.ceil.default)
    round = tensor_math.of_any_dtype(aten.round.default)
    trunc = tensor_math.of_any_dtype(aten.trunc.default)
    square = tensor_math.square
    clamp = tensor_math.clamp
    masked_fill = tensor_math.masked_fill
    float = BaseTensor.widened
    isfinite = tensor_math.isfinite
    pow = __pow__ = tensor_math.power
    __rpow__ = tensor_math.power_of
    __mod__ = tensor_math.remainder
    __matmul__ = tensor_math.matmul

    # TensorRT's own reductions, in the tensor's dtype. `dim` is PyTorch's name for `dims`.

    def sum(self, dims: Axes = None, keepdim: bool = False, *, dim: Axes = None) -> Self:
        return self.net.reduce(Reduction.SUM, self, dims if dim is None else dim, keepdim)

    def mean(self, dims: Axes = None, keepdim: bool = False, *, dim: Axes = None) -> Self:
        return self.net.reduce(Reduction.AVG, self, dims if dim is None else dim, keepdim)

    def prod(self, dims: Axes = None, keepdim: bool = False, *, dim: Axes = None) -> Self:
        return self.net.reduce(Reduction.PROD, self, dims if dim is None else dim, keepdim)

    def amax(self, dims: Axes = None, keepdim: bool = False, *, dim: Axes = None) -> Self:
        return self.net.reduce(Reduction.MAX, self, dims if dim is None else dim, keepdim)

    def amin(self, dims: Axes = None, keepdim: bool = False, *, dim: Axes = None) -> Self:
        return self.net.reduce(Reduction.MIN, self, dims if dim is None else dim, keepdim)

    def any(self, dim: Axes = None, keepdim: bool = False) -> Tensor:
        return self.to(torch.bool).amax(dim, keepdim)

    def all(self, dim: Axes = None, keepdim: bool = False) -> Tensor:
        return self.to(torch.bool).amin(dim, keepdim)

    def argmax(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return tensor_math.position_of(aten.argmax.default, self, dim, keepdim)

    def argmin(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return tensor_math.position_of(aten.argmin.default, self, dim, keepdim)

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return _Equality(self, other, True) if isinstance(other, Operand) else NotImplemented

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return _Equality(self, other, False) if isinstance(other, Operand) else NotImplemented

    __hash__ = object.__hash__


Operand = Tensor | Plain


class _Equality(Tensor):
    """The result of `==` or `!=`, which becomes layers only if it is used as a tensor.

    As a Python bool it compares identities, so `x in tensors` works, and so does `alpha == 1` for
    a parameter that is a tensor or a number.
    """

    def __init__(self, x: Tensor, other: Operand, is_equal: bool) -> None:
        shape = map(Size.of, getattr(other, "shape", ()))
        super().__init__(cast(Any, x.net), torch.bool, broadcast(x.shape, tuple(shape)))
        self._operands, self._is_equal = (x, other), is_equal

    @property
    def raw(self) -> Any:
        if self._raw is None:
            equal = Tensor.eq(*self._operands)
            self._raw = (equal if self._is_equal else ~equal).raw
        return self._raw

    def __bool__(self) -> bool:
        return operator.is_(*self._operands) == self._is_equal
