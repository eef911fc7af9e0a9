"""A tensor in a network under construction. It reads like a `torch.Tensor`."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from poros_py.errors import Unsupported
from poros_py.network import tensor_indexing, tensor_math
from poros_py.network.binding import Elementwise, Reduction, Unary
from poros_py.network.size import Size, SizeLike, broadcast
from poros_py.network.tensor_math import result_dtype as result_dtype

if TYPE_CHECKING:
    from poros_py.network.network import Network

aten = torch.ops.aten

Axes = int | Sequence[int] | None


class Tensor:
    """A value in the network, with the methods and operators of a `torch.Tensor`.

    Operators promote and broadcast as PyTorch's do, and axes may be negative. A constant has its
    `value`, stays one through casts and changes of shape, and becomes a layer only when it is used.
    """

    def __init__(
        self,
        net: Network,
        dtype: torch.dtype,
        shape: Sequence[SizeLike],
        raw: Any = None,
        value: torch.Tensor | None = None,
        is_number: bool = False,
    ) -> None:
        self.net = net
        self.dtype = dtype
        self.shape = tuple(map(Size.of, shape))
        self.value = value
        self.is_number = is_number
        """Stands for a Python number, which takes the dtype of a tensor of its kind."""
        self._raw = raw
        self._casts: dict[torch.dtype, Tensor] = {}

    @property
    def raw(self) -> Any:
        """TensorRT's own `ITensor`."""
        if self._raw is None:
            assert self.value is not None
            self._raw = self.net.constant_layer(self.value)
        return self._raw

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> Size:
        return Size.product(self.shape)

    def axis(self, dim: int) -> int:
        """The axis counted from the front. A 0-d tensor has axis 0, as in PyTorch."""
        return dim % max(self.ndim, 1)

    def axes(self, dims: Axes) -> list[int]:
        """Sorted axes; None means all."""
        if dims is None or self.ndim == 0:
            return list(range(self.ndim))
        return sorted({self.axis(dim) for dim in ([dims] if isinstance(dims, int) else dims)})

    def shape_with(self, dim: int, *sizes: SizeLike) -> list[SizeLike]:
        """The shape with one axis replaced by these."""
        return [*self.shape[: self.axis(dim)], *sizes, *self.shape[self.axis(dim) + 1 :]]

    def to(self, dtype: torch.dtype) -> Tensor:
        if dtype == self.dtype and not self.is_number:
            return self
        if dtype not in self._casts:
            self._casts[dtype] = self.net.cast(self, dtype)
        return self._casts[dtype]

    def widened(self) -> Tensor:
        """In float32, unless it is already: PyTorch computes fp16, bf16 and integers in it."""
        return self.to(torch.float32)

    def reshape(self, shape: Sequence[SizeLike] | SizeLike, *more: SizeLike) -> Tensor:
        """The same elements in another shape. One size may be -1."""
        sizes = list(map(Size.of, _listed(shape, more)))
        known = [size for size in sizes if size.expr != -1]
        sizes = [self.numel() // Size.product(known) if n.expr == -1 else n for n in sizes]
        if [size.expr for size in sizes] == [size.expr for size in self.shape]:
            return self
        if all(size.is_static for size in sizes):
            dims = [int(size) for size in sizes]
            if self.value is not None:
                return self.net.constant(self.value.reshape(dims))
            return self.net.add("shuffle", self, shape=sizes, reshape_dims=dims)
        target = {1: self.net.sizes.vector(sizes)}
        return self.net.add("shuffle", self, shape=sizes, inputs=target, zero_is_placeholder=False)

    def with_rank(self, rank: int) -> Tensor:
        """With axes of size 1 in front, up to this rank."""
        return self.reshape([1] * (rank - self.ndim) + list(self.shape))

    def unsqueeze(self, dim: int) -> Tensor:
        axis = dim % (self.ndim + 1)
        return self.reshape([*self.shape[:axis], 1, *self.shape[axis:]])

    def squeeze(self, dims: Axes) -> Tensor:
        """Removes these axes, which must have size 1."""
        axes = self.axes(dims)
        return self.reshape([size for axis, size in enumerate(self.shape) if axis not in axes])

    def flatten(self, start: int = 0, end: int = -1) -> Tensor:
        start, end = self.axis(start), self.axis(end) + 1
        merged = Size.product(self.shape[start:end])
        return self.reshape([*self.shape[:start], merged, *self.shape[end:]])

    def permute(self, dims: Sequence[int] | int, *more: int) -> Tensor:
        order = [self.axis(dim) for dim in _listed(dims, more)]
        if order == sorted(order):
            return self
        if self.value is not None:
            return self.net.constant(self.value.permute(order))
        shape = [self.shape[axis] for axis in order]
        moved = [axis for axis in order if not self.shape[axis].is_always(1)]
        if moved == sorted(moved):  # Such a transpose after attention crashes TensorRT's builder.
            return self.reshape(shape)
        return self.net.add("shuffle", self, shape=shape, first_transpose=order)

    def transpose(self, first: int, second: int) -> Tensor:
        swap = {self.axis(first): self.axis(second), self.axis(second): self.axis(first)}
        return self.permute([swap.get(axis, axis) for axis in range(self.ndim)])

    def movedim(self, source: int, destination: int) -> Tensor:
        order = [axis for axis in range(self.ndim) if axis != self.axis(source)]
        order.insert(self.axis(destination), source)
        return self.permute(order[: self.ndim])

    def expand(self, shape: Sequence[SizeLike] | SizeLike, *more: SizeLike) -> Tensor:
        """Broadcast to the shape, in which -1 keeps a size."""
        sizes = list(map(Size.of, _listed(shape, more)))
        x = self.with_rank(len(sizes))
        sizes = [old if new.expr == -1 else new for old, new in zip(x.shape, sizes, strict=True)]
        pairs = list(zip(x.shape, sizes, strict=True))
        if all(old.is_always(new) for old, new in pairs):
            return x
        # A stride of 0 repeats an axis of size 1.
        steps = [1 if old.is_always(new) else (old - 1).at_most(1) for old, new in pairs]
        return self.net.slice(x, [0] * len(sizes), sizes, steps)

    def slice(self, dim: int, start: SizeLike, length: SizeLike, step: SizeLike = 1) -> Tensor:
        """`length` elements along one axis, all of which must exist."""
        here = [axis == self.axis(dim) for axis in range(self.ndim)]
        starts = [start if chosen else 0 for chosen in here]
        steps = [step if chosen else 1 for chosen in here]
        return self.net.slice(self, starts, self.shape_with(dim, length), steps)

    __getitem__ = tensor_indexing.subscript
    __iter__ = None  # Else Python would iterate by subscripts.
    select = tensor_indexing.select
    index_select = tensor_indexing.index_select
    chunk = tensor_indexing.chunk
    flip = tensor_indexing.flip

    sum = tensor_math.reduction(Reduction.SUM)
    mean = tensor_math.reduction(Reduction.AVG)
    prod = tensor_math.reduction(Reduction.PROD)
    amax = tensor_math.reduction(Reduction.MAX)
    amin = tensor_math.reduction(Reduction.MIN)
    any = tensor_math.logical_reduction(Reduction.MAX)
    all = tensor_math.logical_reduction(Reduction.MIN)
    argmax = tensor_math.position_of(aten.argmax.default)
    argmin = tensor_math.position_of(aten.argmin.default)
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
    float = widened
    isfinite = tensor_math.isfinite
    pow = __pow__ = tensor_math.power
    __rpow__ = tensor_math.power_of
    __mod__ = tensor_math.remainder
    __matmul__ = tensor_math.matmul

    def maximum(self, other: Operand) -> Tensor:
        return self.net.elementwise(Elementwise.MAX, self, other)

    def minimum(self, other: Operand) -> Tensor:
        return self.net.elementwise(Elementwise.MIN, self, other)

    def abs(self) -> Tensor:
        return self.net.unary(Unary.ABS, self)

    def floor(self) -> Tensor:
        return self.net.unary(Unary.FLOOR, self) if self.dtype.is_floating_point else self

    def sqrt(self) -> Tensor:
        return self.net.unary(Unary.SQRT, tensor_math.as_float(self))

    def exp(self) -> Tensor:
        return self.net.unary(Unary.EXP, tensor_math.as_float(self))

    def log(self) -> Tensor:
        return self.net.unary(Unary.LOG, tensor_math.as_float(self))

    def isnan(self) -> Tensor:
        return self.net.unary(Unary.ISNAN, self.widened())

    def materialized(self) -> Tensor:
        """The same floats, behind layers that TensorRT does not look through when it fuses."""
        return self.net.where(self.isnan(), math.nan, self)

    def isinf(self) -> Tensor:
        return self.net.unary(Unary.ISINF, self.widened())

    def eq(self, other: Operand) -> Tensor:
        return self.net.elementwise(Elementwise.EQUAL, self, other)

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return _Equality(self, other, True) if isinstance(other, Operand) else NotImplemented

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return _Equality(self, other, False) if isinstance(other, Operand) else NotImplemented

    __hash__ = object.__hash__

    def __lt__(self, other: Operand) -> Tensor:
        return self.net.elementwise(Elementwise.LESS, self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return self.net.elementwise(Elementwise.GREATER, self, other)

    def __le__(self, other: Operand) -> Tensor:
        return (self < other) | self.eq(other)  # Not the negation of >, which NaN would pass.

    def __ge__(self, other: Operand) -> Tensor:
        return (self > other) | self.eq(other)

    def __add__(self, other: Operand) -> Tensor:
        return self.net.elementwise(Elementwise.SUM, self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return self.net.elementwise(Elementwise.SUB, self, other)

    def __mul__(self, other: Operand) -> Tensor:
        return self.net.elementwise(Elementwise.PROD, self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        whole = not result_dtype(self, self.net.tensor(other)).is_floating_point
        return self.net.elementwise(Elementwise.DIV, self.widened() if whole else self, other)

    def __floordiv__(self, other: Operand) -> Tensor:
        return self.net.elementwise(Elementwise.FLOOR_DIV, self, other)

    def __and__(self, other: Operand) -> Tensor:
        return self.net.elementwise(Elementwise.AND, self, other)

    def __or__(self, other: Operand) -> Tensor:
        return self.net.elementwise(Elementwise.OR, self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return self.net.elementwise(Elementwise.XOR, self, other)

    __radd__ = __add__
    __rmul__ = __mul__
    __rand__ = __and__
    __ror__ = __or__

    def __rsub__(self, other: Operand) -> Tensor:
        return self.net.tensor(other) - self

    def __rtruediv__(self, other: Operand) -> Tensor:
        return self.net.tensor(other) / self

    def __abs__(self) -> Tensor:
        return self.abs()

    def __neg__(self) -> Tensor:
        return self.net.unary(Unary.NEG, self) if self.dtype.is_floating_point else 0 - self

    def __invert__(self) -> Tensor:
        return self.net.unary(Unary.NOT, self)

    def __bool__(self) -> bool:
        raise Unsupported("a tensor's values are not known when the engine is built")

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}, {list(self.shape)})"


Operand = Tensor | torch.Tensor | Size | bool | int | float


class _Equality(Tensor):
    """The result of `==` or `!=`, which becomes layers only if it is used as a tensor.

    As a Python bool it compares identities, so `x in tensors` works, and so does `alpha == 1` for
    a parameter that is a tensor or a number.
    """

    def __init__(self, x: Tensor, other: Operand, is_equal: bool) -> None:
        shape = map(Size.of, getattr(other, "shape", ()))
        super().__init__(x.net, torch.bool, broadcast(x.shape, tuple(shape)))
        self._operands, self._is_equal = (x, other), is_equal

    @property
    def raw(self) -> Any:
        if self._raw is None:
            equal = Tensor.eq(*self._operands)
            self._raw = (equal if self._is_equal else ~equal).raw
        return self._raw

    def __bool__(self) -> bool:
        return operator.is_(*self._operands) == self._is_equal


def _listed(first: Any, more: tuple[Any, ...]) -> list[Any]:
    """A shape or an order, given as one sequence or as several arguments."""
    return [first, *more] if isinstance(first, int | Size) else list(first)
