"""Constants, sizes, copies and lists."""

import math
from typing import Any

import torch
from torch import Tensor

from poros_py.frontends.control_flow import branch
from poros_py.frontends.paddle.arrays import require
from poros_py.frontends.paddle.registry import paddle_rule
from poros_py.frontends.paddle.rules.elementwise import in_dtype
from poros_py.frontends.paddle.values import (
    MAX_KNOWN_ELEMENTS,
    MAX_UNROLLED_STEPS,
    Known,
    Scalar,
    Value,
    as_int,
    as_tensors,
    is_number,
)


@paddle_rule("builtin.combine")
def combine(*parts: Value) -> list[Value]:
    return list(parts)


@paddle_rule("builtin.split")
def unpack(parts: Value) -> tuple[Value, ...]:
    if not isinstance(parts, list):
        raise TypeError("its operand is not a list")
    return tuple(parts)


@paddle_rule("builtin.slice")
def pick(parts: Value, *, index: int) -> Value:
    return unpack(parts)[index]


@paddle_rule("assign", "assign_out_", "share_data")
def assign(x: Value, overwritten: Value = None) -> Value:
    # No rule writes into a tensor, so a copy can be the value itself.
    return x


@paddle_rule("assign_value")
def assign_value(
    overwritten: Value = None, *, shape: list[int], dtype: torch.dtype, values: list[Any]
) -> Known:
    # A complex number is saved as a pair.
    return Known.of((complex(*x) if isinstance(x, list) else x for x in values), shape, dtype)


@paddle_rule("full_int_array")
def full_int_array(*, value: list[int], dtype: torch.dtype) -> Known:
    return Known.of(value, (len(value),), dtype)


@paddle_rule("full_with_tensor")
def full_with_tensor(
    value: Scalar, shape: list[int], *, dtype: torch.dtype, device: torch.device
) -> Tensor | Known:
    if isinstance(value, Tensor):
        return value.to(dtype).expand(shape)
    is_small = all(map(is_number, shape)) and math.prod(shape) <= MAX_KNOWN_ELEMENTS
    if is_small and (is_number(value) or dtype in (torch.int32, torch.int64)):
        return Known.of([value] * math.prod(shape), shape, dtype)
    number: Any = in_dtype(value, dtype)
    return torch.full(shape, number, dtype=dtype, device=device)


@paddle_rule("full")
def full(
    *, shape: list[int], value: float, dtype: torch.dtype, device: torch.device
) -> Tensor | Known:
    return full_with_tensor(value, shape, dtype=dtype, device=device)


@paddle_rule("full_like")
def full_like(x: Tensor, value: Scalar, *, dtype: torch.dtype | None) -> Tensor | Known:
    return full_with_tensor(value, list(x.shape), dtype=dtype or x.dtype, device=x.device)


@paddle_rule("full_batch_size_like")
def full_batch_size_like(
    x: Tensor,
    *,
    shape: list[int],
    dtype: torch.dtype,
    value: float,
    input_dim_idx: int,
    output_dim_idx: int,
) -> Tensor | Known:
    sizes = list(shape)
    sizes[output_dim_idx] = x.shape[input_dim_idx]
    return full_with_tensor(value, sizes, dtype=dtype, device=x.device)


@paddle_rule("arange")
def arange(
    start: Scalar, end: Scalar, step: Scalar, *, dtype: torch.dtype, device: torch.device
) -> Tensor | Known:
    bounds: tuple[Any, Any, Any] = (start, end, step)
    is_counting = all(type(bound) is int for bound in bounds) and not dtype.is_floating_point
    if is_counting and 0 < len(steps := range(*bounds)) <= MAX_UNROLLED_STEPS:
        # `for i in range(n)` is saved as a loop over such a tensor.
        return Known.of(steps, (len(steps),), dtype)
    if not any(isinstance(bound, Tensor) for bound in bounds):
        return torch.arange(*bounds, dtype=dtype, device=device)
    count = as_int(torch.as_tensor((end - start) / step).ceil().clamp(min=0))
    torch._check(count >= 0)
    return (torch.arange(count, device=device) * step + start).to(dtype)


@paddle_rule("linspace")
def linspace(
    start: Scalar, stop: Scalar, count: int, *, dtype: torch.dtype, device: torch.device
) -> Tensor:
    steps = torch.arange(count, dtype=torch.promote_types(dtype, torch.float32), device=device)
    start, stop = in_dtype(start, dtype), in_dtype(stop, dtype)
    gaps: Any = torch.sym_max(count - 1, 1)
    values: Tensor = steps * (stop - start) / gaps + start
    return values.to(dtype)


@paddle_rule("eye")
def eye(rows: int, columns: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
    row = torch.arange(rows, device=device)[:, None]
    return (row == torch.arange(rows if columns == -1 else columns, device=device)).to(dtype)


@paddle_rule("shape")
def shape32(x: Tensor) -> Known:
    return Known.of(x.shape, (x.dim(),), torch.int32)


@paddle_rule("shape64")
def shape64(x: Tensor) -> Known:
    return Known.of(x.shape, (x.dim(),), torch.int64)


@paddle_rule("numel")
def numel(x: Tensor) -> Known:
    return Known.of([math.prod(x.shape)], (), torch.int64)


@paddle_rule("is_empty")
def is_empty(x: Tensor) -> Tensor:
    return torch.full((), x.numel(), device=x.device) == 0


@paddle_rule("empty")
def empty(shape: list[int], *, dtype: torch.dtype, device: torch.device) -> Tensor | Known:
    # Zeros, so that a result never depends on what was in memory.
    return full_with_tensor(0, shape, dtype=dtype, device=device)


@paddle_rule("empty_like")
def empty_like(x: Tensor, *, dtype: torch.dtype | None) -> Tensor | Known:
    return full_like(x, 0, dtype=dtype)


@paddle_rule("logspace")
def logspace(
    start: Scalar,
    stop: Scalar,
    count: int,
    base: Scalar,
    *,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    start, stop, base = (in_dtype(each, dtype) for each in (start, stop, base))
    return torch.pow(base, linspace(start, stop, count, dtype=torch.float64, device=device)).to(
        dtype
    )


@paddle_rule("range_v2")
def closed_range(
    start: Scalar, end: Scalar, step: Scalar, *, dtype: torch.dtype, device: torch.device
) -> Tensor:
    count = as_int((end - start) / step) + 1
    torch._check(count >= 0)
    return (torch.arange(count, device=device) * step + start).to(dtype)


@paddle_rule("assert")
def assert_(condition: Tensor, shown: Value) -> tuple[()]:
    require(condition.all(), "an assert of the Paddle program failed")
    return ()


@paddle_rule("select_input")
def select_input(index: Value, first: Value, second: Value, *, device: torch.device) -> Value:
    """A legacy `if` is translated to one `if` for each side, and this choice between them."""
    if isinstance(index, Known) and index.is_constant:
        return second if index.items[0] else first
    mask, *sides = as_tensors([index, first, second], device)
    chosen: Tensor = branch(mask.reshape(()) != 0, lambda _, b: (b,), lambda a, _: (a,), sides)[0]
    return chosen
