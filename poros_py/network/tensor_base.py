"""The part of `Tensor` that its other methods are written with."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import torch

from poros_py.errors import Unsupported
from poros_py.network.binding import Elementwise, Unary
from poros_py.network.interface import Axes, Layers, Plain
from poros_py.network.size import Size, SizeLike


class BaseTensor:
    """A tensor's type, casts, changes of shape and operators. `Tensor` adds the rest."""

    def __init__(
        self,
        net: Layers[Self],
        dtype: torch.dtype,
        shape: Sequence[SizeLike],
        raw: Any = None,
        value: torch.Tensor | None = None,
        is_number: bool = False,
    ) -> None:
        self.net: Layers[Self] = net
        self.dtype = dtype
        self.shape = tuple(map(Size.of, shape))
        self.value = value
        self.is_number = is_number
        """Stands for a Python number, which takes the dtype of a tensor of its kind."""
        self._raw = raw
        self._casts: dict[torch.dtype, Self] = {}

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

    def to(self, dtype: torch.dtype) -> Self:
        if dtype == self.dtype and not self.is_number:
            return self
        if dtype not in self._casts:
            self._casts[dtype] = self.net.cast(self, dtype)
        return self._casts[dtype]

    def widened(self) -> Self:
        """The tensor in float32, in which PyTorch computes fp16, bf16 and integers."""
        return self.to(torch.float32)

    def reshape(self, shape: Sequence[SizeLike] | SizeLike, *more: SizeLike) -> Self:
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

    def with_rank(self, rank: int) -> Self:
        """The tensor with axes of size 1 in front, up to this rank."""
        return self.reshape([1] * (rank - self.ndim) + list(self.shape))

    def unsqueeze(self, dim: int) -> Self:
        axis = dim % (self.ndim + 1)
        return self.reshape([*self.shape[:axis], 1, *self.shape[axis:]])

    def squeeze(self, dims: Axes) -> Self:
        """Removes these axes, which must have size 1."""
        axes = self.axes(dims)
        return self.reshape([size for axis, size in enumerate(self.shape) if axis not in axes])

    def flatten(self, start: int = 0, end: int = -1) -> Self:
        start, end = self.axis(start), self.axis(end) + 1
        merged = Size.product(self.shape[start:end])
        return self.reshape([*self.shape[:start], merged, *self.shape[end:]])

    def permute(self, dims: Sequence[int] | int, *more: int) -> Self:
        order = [self.axis(dim) for dim in _listed(dims, more)]
        if order == sorted(order):
            return self
        if self.value is not None:
            return self.net.constant(self.value.permute(order))
        shape = [self.shape[axis] for axis in order]
        moved = [axis for axis in order if not self.shape[axis].is_always(1)]
        if moved == sorted(moved):  # A reshape, which avoids ONE_HEAD_ATTENTION_CRASHES.
            return self.reshape(shape)
        return self.net.add("shuffle", self, shape=shape, first_transpose=order)

    def transpose(self, first: int, second: int) -> Self:
        swap = {self.axis(first): self.axis(second), self.axis(second): self.axis(first)}
        return self.permute([swap.get(axis, axis) for axis in range(self.ndim)])

    def movedim(self, source: int, destination: int) -> Self:
        order = [axis for axis in range(self.ndim) if axis != self.axis(source)]
        order.insert(self.axis(destination), source)
        return self.permute(order[: self.ndim])

    def expand(self, shape: Sequence[SizeLike] | SizeLike, *more: SizeLike) -> Self:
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

    def slice(self, dim: int, start: SizeLike, length: SizeLike, step: SizeLike = 1) -> Self:
        """`length` elements along one axis, all of which must exist."""
        here = [axis == self.axis(dim) for axis in range(self.ndim)]
        starts = [start if chosen else 0 for chosen in here]
        steps = [step if chosen else 1 for chosen in here]
        return self.net.slice(self, starts, self.shape_with(dim, length), steps)

    def maximum(self, other: Self | Plain) -> Self:
        return self.net.elementwise(Elementwise.MAX, self, other)

    def minimum(self, other: Self | Plain) -> Self:
        return self.net.elementwise(Elementwise.MIN, self, other)

    def abs(self) -> Self:
        return self.net.unary(Unary.ABS, self)

    def floor(self) -> Self:
        return self.net.unary(Unary.FLOOR, self) if self.dtype.is_floating_point else self

    def sqrt(self) -> Self:
        return self.net.unary(Unary.SQRT, as_float(self))

    def exp(self) -> Self:
        return self.net.unary(Unary.EXP, as_float(self))

    def log(self) -> Self:
        return self.net.unary(Unary.LOG, as_float(self))

    def isnan(self) -> Self:
        return self.net.unary(Unary.ISNAN, self.widened())

    def materialized(self) -> Self:
        """The same floats, behind layers that TensorRT does not look through when it fuses."""
        return self.net.where(self.isnan(), math.nan, self)

    def isinf(self) -> Self:
        return self.net.unary(Unary.ISINF, self.widened())

    def eq(self, other: Self | Plain) -> Self:
        return self.net.elementwise(Elementwise.EQUAL, self, other)

    def __lt__(self, other: Self | Plain) -> Self:
        return self.net.elementwise(Elementwise.LESS, self, other)

    def __gt__(self, other: Self | Plain) -> Self:
        return self.net.elementwise(Elementwise.GREATER, self, other)

    def __le__(self, other: Self | Plain) -> Self:
        return (self < other) | self.eq(other)  # Not the negation of >, which NaN would pass.

    def __ge__(self, other: Self | Plain) -> Self:
        return (self > other) | self.eq(other)

    def __add__(self, other: Self | Plain) -> Self:
        return self.net.elementwise(Elementwise.SUM, self, other)

    def __sub__(self, other: Self | Plain) -> Self:
        return self.net.elementwise(Elementwise.SUB, self, other)

    def __mul__(self, other: Self | Plain) -> Self:
        return self.net.elementwise(Elementwise.PROD, self, other)

    def __truediv__(self, other: Self | Plain) -> Self:
        whole = not result_dtype(self, self.net.tensor(other)).is_floating_point
        return self.net.elementwise(Elementwise.DIV, self.widened() if whole else self, other)

    def __floordiv__(self, other: Self | Plain) -> Self:
        return self.net.elementwise(Elementwise.FLOOR_DIV, self, other)

    def __and__(self, other: Self | Plain) -> Self:
        return self.net.elementwise(Elementwise.AND, self, other)

    def __or__(self, other: Self | Plain) -> Self:
        return self.net.elementwise(Elementwise.OR, self, other)

    def __xor__(self, other: Self | Plain) -> Self:
        return self.net.elementwise(Elementwise.XOR, self, other)

    __radd__ = __add__
    __rmul__ = __mul__
    __rand__ = __and__
    __ror__ = __or__

    def __rsub__(self, other: Self | Plain) -> Self:
        return self.net.tensor(other) - self

    def __rtruediv__(self, other: Self | Plain) -> Self:
        return self.net.tensor(other) / self

    def __abs__(self) -> Self:
        return self.abs()

    def __neg__(self) -> Self:
        return self.net.unary(Unary.NEG, self) if self.dtype.is_floating_point else 0 - self

    def __invert__(self) -> Self:
        return self.net.unary(Unary.NOT, self)

    def __bool__(self) -> bool:
        raise Unsupported("a tensor's values are not known when the engine is built")

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}, {list(self.shape)})"


def _listed(first: Any, more: tuple[Any, ...]) -> list[Any]:
    """A shape or an order, given as one sequence or as several arguments."""
    return [first, *more] if isinstance(first, int | Size) else list(first)


T = TypeVar("T", bound=BaseTensor)


def as_float(x: T) -> T:
    return x if x.dtype.is_floating_point else x.widened()


def result_dtype(*tensors: BaseTensor) -> torch.dtype:
    """PyTorch's promotion: numbers yield to 0-d tensors of their kind, and those to the rest."""
    dimensioned = [each.dtype for each in tensors if each.ndim]
    zero_d = [each.dtype for each in tensors if not each.ndim and not each.is_number]
    numbers = [each.dtype for each in tensors if each.is_number]
    numbers = [torch.float32 if dtype.is_floating_point else dtype for dtype in numbers]
    tiers = [functools.reduce(torch.promote_types, t) for t in (dimensioned, zero_d, numbers) if t]
    return max(tiers, key=lambda dtype: 2 if dtype.is_floating_point else dtype != torch.bool)
