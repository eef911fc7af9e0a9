"""Constants, sizes, copies and lists."""

import math
from typing import Any

import torch
from torch import Tensor

from poros_py.frontends.paddle.registry import paddle_rule
from poros_py.frontends.paddle.rules.elementwise import in_dtype
from poros_py.frontends.paddle.values import (
    MAX_KNOWN_ELEMENTS,
    Known,
    Scalar,
    Value,
    as_int,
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
    overwritten: Value = None, *, shape: list[int], dtype: torch.dtype, values: list[float]
) -> Known:
    return Known.of(values, shape, dtype)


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
) -> Tensor:
    bounds: tuple[Any, Any, Any] = (start, end, step)
    if not any(isinstance(bound, Tensor) for bound in bounds):
        return torch.arange(*bounds, dtype=dtype, device=device)
    count = as_int(torch.as_tensor((end - start) / step).ceil().clamp(min=0))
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
