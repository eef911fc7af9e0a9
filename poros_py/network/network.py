"""The layers that converters build from, with PyTorch's promotion and broadcasting done once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from poros_py.errors import Unsupported
from poros_py.graph.types import HALF_DTYPES, dtype_name
from poros_py.network.binding import Elementwise, Reduction, trt
from poros_py.network.definition import Definition, trt_dtype
from poros_py.network.epilogues import is_batch_of_single_rows
from poros_py.network.float32 import Summed, exact_matmul
from poros_py.network.quantized import dequantized, is_quantized_weight
from poros_py.network.short_reductions import needs_padding, padded
from poros_py.network.size import Size, SizeLike, broadcast
from poros_py.network.tensor import Axes, Operand, Tensor, result_dtype

MAX_TOP_K = 3840

_COMPARISONS = (Elementwise.EQUAL, Elementwise.LESS, Elementwise.GREATER)
_LOGICAL = (Elementwise.AND, Elementwise.OR, Elementwise.XOR)
_ON_BOOLS = {
    Elementwise.SUM: Elementwise.OR,
    Elementwise.MAX: Elementwise.OR,
    Elementwise.PROD: Elementwise.AND,
    Elementwise.MIN: Elementwise.AND,
}
_ON_HOST: dict[str, Callable[..., torch.Tensor]] = {
    "SUM": torch.add,
    "SUB": torch.sub,
    "PROD": torch.mul,
    "DIV": lambda a, b: a.div(b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "FLOOR_DIV": lambda a, b: (a / b).floor() if a.is_floating_point() else a // b,
    "MAX": torch.maximum,
    "MIN": torch.minimum,
    "EQUAL": torch.eq,
    "LESS": torch.lt,
    "GREATER": torch.gt,
    "AND": torch.logical_and,
    "OR": torch.logical_or,
    "NOT": torch.logical_not,
    "ABS": torch.abs,
    "FLOOR": torch.floor,
    "SQRT": torch.sqrt,
    "SELECT": torch.where,
}
_MAX_BROADCAST_ON_HOST = 2**14


class Network(Definition):
    """What a converter is given. `add` reaches any layer that has no method here."""

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if x.value is not None and dtype.itemsize > 1 and is_quantized_weight(x.value):
            return dequantized(self, x.value, dtype)
        if x.value is not None:
            return self.constant(x.value.to(dtype))
        if dtype == x.dtype:
            return Tensor(self, dtype, x.shape, x.raw)
        if x.dtype == torch.uint8 and dtype != torch.float32:
            return x.widened().to(dtype)  # TensorRT casts uint8 to floats only.
        if dtype in (torch.uint8, torch.int8):
            raise Unsupported(f"TensorRT does not cast to {dtype_name(dtype)} as PyTorch does")
        if dtype == torch.bool:
            return ~x.eq(0)
        if (guarded := self.epilogues.guarded_cast(x, dtype)) is not None:
            return guarded
        return self.add("cast", x, trt_dtype(dtype), shape=x.shape, dtype=dtype)

    def aligned(self, *tensors: Tensor) -> list[Tensor]:
        """The tensors at one rank, which TensorRT needs in order to broadcast."""
        rank = max(tensor.ndim for tensor in tensors)
        return [tensor.with_rank(rank) for tensor in tensors]

    def elementwise(self, operation: Any, first: Operand, second: Operand) -> Tensor:
        a, b = self.tensor(first), self.tensor(second)
        dtype = working = result_dtype(a, b)
        if operation in _COMPARISONS:
            # An int32 tensor compares with any Python int; bools have no order in TensorRT.
            too_wide = dtype == torch.int32 and not (_survives(a, dtype) and _survives(b, dtype))
            working = torch.int64 if too_wide else torch.int32 if dtype == torch.bool else dtype
            dtype = torch.bool
        elif dtype == torch.bool:
            operation = _ON_BOOLS.get(operation, operation)
        elif operation in _LOGICAL:
            raise Unsupported("TensorRT has no bitwise operations on integers")
        elif dtype in HALF_DTYPES and not (_survives(a, dtype) and _survives(b, dtype)):
            working = torch.float32  # PyTorch does not round a number to half before it is used.
        is_extreme = operation in (Elementwise.MAX, Elementwise.MIN)
        loses_nan = is_extreme and _may_be_nan(b)
        a, b = (self.epilogues.guarded_operand(x.to(working), operation) for x in (a, b))
        a, b = self.aligned(a, b)
        shape = broadcast(a.shape, b.shape)
        if (folded := self._folded(operation.name, shape, a, b)) is not None:
            return folded.to(dtype)
        if _decides(operation, a) or _decides(operation, b):
            # TensorRT fails to build `x & False` and `x | True` (CONSTANT_LOGIC_FAILS).
            return self.full(shape, operation == Elementwise.OR, torch.bool)
        produced = torch.bool if dtype == torch.bool else working
        # MAXIMUM_LOSES_NAN: it keeps the first operand's in float32, and else the second's.
        operands = (b, a) if is_extreme and working in HALF_DTYPES else (a, b)
        result = self.add("elementwise", *operands, operation, shape=shape, dtype=produced)
        if loses_nan:
            result = self.where(b.isnan(), b, result)
        return result.to(dtype)

    def unary(self, operation: Any, x: Tensor) -> Tensor:
        x = x.to(result_dtype(x))
        if (folded := self._folded(operation.name, x.shape, x)) is not None:
            return folded
        produced = torch.bool if operation.name in ("ISNAN", "ISINF") else x.dtype
        x = self.epilogues.guarded_operand(x, operation)
        return self.add("unary", x, operation, shape=x.shape, dtype=produced)

    def activation(self, x: Tensor, kind: Any, **parameters: Any) -> Tensor:
        """An activation layer. `parameters` are TensorRT's `alpha` and `beta`."""
        x = self.epilogues.guarded_operand(x, kind)
        return self.add("activation", x, kind, shape=x.shape, **parameters)

    def where(self, condition: Tensor, then: Operand, otherwise: Operand) -> Tensor:
        a, b = self.tensor(then), self.tensor(otherwise)
        dtype = result_dtype(a, b)
        condition, a, b = self.aligned(condition.to(torch.bool), a.to(dtype), b.to(dtype))
        shape = broadcast(condition.shape, a.shape, b.shape)
        if (folded := self._folded("SELECT", shape, condition, a, b)) is not None:
            return folded
        return self.add("select", condition, a, b, shape=shape, dtype=dtype)

    def _folded(self, operation: str, shape: Sequence[Size], *operands: Tensor) -> Tensor | None:
        """Arithmetic on constants is done now, so one formula serves static and varying sizes."""
        values = [each.value for each in operands if each.value is not None]
        if operation not in _ON_HOST or len(values) < len(operands):
            return None
        if Size.product(shape) > max(_MAX_BROADCAST_ON_HOST, *(each.numel() for each in values)):
            return None
        return self.constant(_ON_HOST[operation](*values))

    def reduce(self, operation: Any, x: Tensor, dims: Axes, keepdim: bool = False) -> Tensor:
        """A reduction in the tensor's own dtype: widen fp16 or bf16 before a sum."""
        axes = x.axes(dims)
        if not axes:
            return x
        if x.dtype == torch.bool and operation in (Reduction.MAX, Reduction.MIN):
            return self.reduce(operation, x.to(torch.int32), axes, keepdim).to(torch.bool)
        kept = [(1 if axis in axes else size) for axis, size in enumerate(x.shape)]
        shape = [size for axis, size in enumerate(kept) if keepdim or axis not in axes]
        if all(x.shape[axis].is_always(1) for axis in axes):
            return x.reshape(shape)
        if x.value is not None and operation == Reduction.PROD and len(axes) == 1:
            return self.constant(x.value.prod(axes[0], keepdim, dtype=x.dtype))
        count = Size.product(x.shape[axis] for axis in axes)
        if needs_padding(self, count):
            if operation == Reduction.AVG:  # Widened, as the sum can overflow where the mean fits.
                return (self.reduce(Reduction.SUM, x.widened(), axes, keepdim) / count).to(x.dtype)
            x = padded(self.reductions.reducible(x), axes[0], operation)
        return self.add("reduce", x, operation, axes_mask(axes), keepdim, shape=shape)

    def softmax(self, x: Tensor, dim: int) -> Tensor:
        axis, length = x.axis(dim), x.shape[dim]
        if length.max > 1 and needs_padding(self, length):
            x = padded(self.reductions.reducible(x), axis, Reduction.MAX)
        return self.add("softmax", x, shape=x.shape, axes=axes_mask([axis])).slice(axis, 0, length)

    def top_k(
        self, x: Tensor, k: SizeLike, dim: int, largest: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The values, and their indices as int32."""
        if x.ndim == 1:  # TensorRT wants two axes.
            values, indices = self.top_k(x.unsqueeze(0), k, 1, largest)
            return values.squeeze(0), indices.squeeze(0)
        k, shape = Size.of(k), x.shape_with(dim, k)
        if k.max > MAX_TOP_K:
            raise Unsupported(f"k can reach {k.max}; TensorRT allows {MAX_TOP_K}")
        operation = trt.TopKOperation.MAX if largest else trt.TopKOperation.MIN
        varying = {} if k.is_static else {1: self.tensor(k).to(torch.int32)}
        layer = self.layer("topk", x, operation, k.max, axes_mask(x.axes(dim)), inputs=varying)
        values = self.wrap(layer, shape=shape, dtype=x.dtype)
        return values, self.wrap(layer, 1, shape=shape, dtype=torch.int32)

    def concat(self, tensors: Sequence[Tensor], dim: int) -> Tensor:
        dtype = result_dtype(*tensors)
        parts = [tensor.to(dtype) for tensor in tensors]
        if len(parts) == 1:
            return parts[0]
        axis = parts[0].axis(dim)
        shape = parts[0].shape_with(axis, sum(part.shape[axis] for part in parts))
        return self.add("concatenation", parts, shape=shape, dtype=dtype, axis=axis)

    def slice(
        self,
        x: Tensor,
        starts: Sequence[SizeLike],
        shape: Sequence[SizeLike],
        steps: Sequence[SizeLike],
        mode: Any = None,
        fill: Operand | None = None,
    ) -> Tensor:
        """TensorRT's slice: element i is `x[start + i * step]`; `mode` says what lies outside."""
        # A step means nothing on an axis of 1, but TensorRT may apply it (STEP_MOVES_ABOVE_SUM).
        steps = [1 if Size.of(n).is_always(1) else s for n, s in zip(shape, steps, strict=True)]
        parts = [list(map(Size.of, part)) for part in (starts, shape, steps)]
        whole = zip(*parts, x.shape, strict=True)
        if all(a.expr == 0 and n.is_always(size) and s.expr == 1 for a, n, s, size in whole):
            return x
        fixed = [[int(size) if size.is_static else 0 for size in part] for part in parts]
        inputs = {
            slot: self.sizes.vector(part)
            for slot, part in enumerate(parts, start=1)
            if not all(size.is_static for size in part)
        }
        if x.value is not None and not inputs and mode is fill is None and 0 not in fixed[2]:
            return self.constant(_sliced(x.value, *fixed))
        if fill is not None:
            mode, inputs[4] = trt.SampleMode.FILL, self.tensor(fill).to(x.dtype)
        mode = trt.SampleMode.STRICT_BOUNDS if mode is None else mode
        return self.add("slice", x, *fixed, shape=shape, inputs=inputs, mode=mode)

    def pad(
        self,
        x: Tensor,
        before: Sequence[SizeLike],
        after: Sequence[SizeLike],
        mode: Any = None,
        fill: Operand | None = None,
    ) -> Tensor:
        """Pads the last axes, in their own order, by `mode` or with `fill`. Less than 0 crops."""
        untouched = [0] * (x.ndim - len(before))
        before, after = [*untouched, *before], [*untouched, *after]
        shape = [size + a + b for size, a, b in zip(x.shape, before, after, strict=True)]
        steps = [1] * x.ndim
        if fill is None:
            return self.slice(x, [-amount for amount in before], shape, steps, mode)
        front, back = ([_never_empty(Size.of(n)) for n in side] for side in (before, after))
        wider = [size + a + b for size, a, b in zip(x.shape, front, back, strict=True)]
        filled = self.slice(x, [-amount for amount in front], wider, steps, fill=fill)
        return self.slice(filled, [a - b for a, b in zip(front, before, strict=True)], shape, steps)

    def gather(self, x: Tensor, dim: int, indices: Tensor) -> Tensor:
        """The elements at `indices`, whose shape takes the place of one axis."""
        shape = x.shape_with(dim, *indices.shape)
        return self.add("gather", x, indices, x.axis(dim), shape=shape)

    def full(self, shape: Sequence[SizeLike], value: Operand, dtype: torch.dtype) -> Tensor:
        return self.tensor(value).to(dtype).expand(shape)

    def arange(self, length: SizeLike, dtype: torch.dtype = torch.int64) -> Tensor:
        """0, 1, ... up to `length`."""
        length = Size.of(length)
        if length.max <= 2**16:
            return self.constant(torch.arange(length.max).to(dtype)).slice(0, 0, length)
        start, step = self.constant(0, torch.int64), self.constant([1], torch.int64)
        return self.add(
            "fill",
            [1],
            trt.FillOperation.LINSPACE,
            trt_dtype(torch.int64),
            shape=[length],
            dtype=torch.int64,
            inputs={0: self.sizes.vector([length]), 1: start, 2: step},
        ).to(dtype)

    def matmul(
        self, a: Tensor, b: Tensor, transpose_b: bool = False, widened: bool = False
    ) -> Tensor:
        """A matmul, each of rank 2 or more, whose leading axes broadcast.

        With `widened`, a matmul of fp16 or bf16 is float32.
        """
        if not a.dtype.is_floating_point:
            raise Unsupported(f"TensorRT does not multiply matrices of {dtype_name(a.dtype)}")
        if a.shape[-1].is_always(0):
            raise Unsupported("an operand is empty")
        a, b = self.aligned(a, self.row_order.second_operand(b))
        columns = b.shape[-2] if transpose_b else b.shape[-1]
        shape = [*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], columns]
        plain = trt.MatrixOperation.NONE
        second = trt.MatrixOperation.TRANSPOSE if transpose_b else plain

        needs_barrier = is_batch_of_single_rows(a, b, self.ranges, self.pinned)

        def product(x: Tensor, y: Tensor) -> Tensor:
            result = self.add("matrix_multiply", x, plain, y, second, shape=shape)
            return result.materialized() if needs_barrier else result

        if widened and a.dtype in HALF_DTYPES:
            return product(a.widened(), b.widened())  # TF32 holds fp16 or bf16 exactly.
        return exact_matmul(product, a, b, Summed(-1, -1 if transpose_b else -2))


def axes_mask(axes: Sequence[int]) -> int:
    return sum(1 << axis for axis in axes)


def _survives(x: Tensor, dtype: torch.dtype) -> bool:
    """Whether a cast to the dtype is sure to lose nothing."""
    if x.dtype == dtype or x.ndim or x.dtype == torch.bool:
        return True
    return x.value is not None and x.value.to(dtype).item() == x.value.item()


def _decides(operation: Any, x: Tensor) -> bool:
    """Whether the result is the same whatever the other operand is."""
    if operation not in (Elementwise.AND, Elementwise.OR) or x.value is None:
        return False
    return bool((x.value == (operation == Elementwise.OR)).all())


def _may_be_nan(x: Tensor) -> bool:
    return x.dtype.is_floating_point and (x.value is None or bool(x.value.isnan().any()))


def _never_empty(amount: Size) -> Size:
    """An amount of padding that is 0 at all shapes or at none (EMPTY_PADDING_CRASHES)."""
    return amount.at_least(1) if amount.max > 0 else amount


def _sliced(value: torch.Tensor, *spans: list[int]) -> torch.Tensor:
    for axis, (start, length, step) in enumerate(zip(*spans, strict=True)):
        first = min(start, start + (length - 1) * step)
        span = slice(first, first + length * abs(step), abs(step))
        value = value[(*[slice(None)] * axis, span)]
        value = value.flip(axis) if step < 0 else value
    return value
