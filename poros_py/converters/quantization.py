"""Fake quantization, quantize and dequantize, and matmuls of int8.

Each is float32 arithmetic in the order of PyTorch's kernel, which decides how a near tie rounds.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from poros_py.converters.float32_matmul import float32_matmul
from poros_py.network.registry import Function, decomposition, library_decomposition

aten = torch.ops.aten

MAX_EXACT_TERMS = 512
"""So many products of two int8 add up to at most 2**23, which float32 holds."""


def _values_and_mask(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


# PyTorch cannot trace these with dynamic shapes, for want of a meta kernel.
for _op, _fake in {
    aten.fake_quantize_per_tensor_affine_cachemask: _values_and_mask,
    aten.fake_quantize_per_channel_affine_cachemask: _values_and_mask,
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams: _values_and_mask,
    aten._fake_quantize_learnable_per_tensor_affine: lambda x, *_: torch.empty_like(x),
    aten._fake_quantize_learnable_per_channel_affine: lambda x, *_: torch.empty_like(x),
}.items():
    with contextlib.suppress(RuntimeError):  # This release has one.
        torch.library.register_fake(_op.default, _fake)


def _float32(x: Tensor) -> Tensor:
    """A cast, even of float32, since that keeps what follows out of half precision."""
    return x.to(torch.float32, copy=True)


def _along(values: Tensor, axis: int, x: Tensor) -> Tensor:
    return values.reshape([-1] + [1] * (x.ndim - 1 - axis % x.ndim))


def _single(value: Any) -> Any:
    return value.reshape(()) if isinstance(value, Tensor) else value


def _fake_quantized(x: Tensor, scale: Tensor, zero: Any, low: int, high: int) -> tuple[Tensor, ...]:
    """The nearest level's value, and whether that level is within the limits."""
    scale = scale.float()
    scaled = _float32(x) * scale.reciprocal()
    is_fractional = isinstance(zero, Tensor) and zero.is_floating_point()
    level = (scaled + zero).round() if is_fractional else scaled.round() + zero
    bounded = torch.where(level > low, level, low).clamp(max=high)  # NaN is the lowest level.
    return ((bounded - zero) * scale).to(x.dtype), level == bounded


@decomposition(aten.fake_quantize_per_tensor_affine_cachemask.default)
def fake_quantize_and_mask(x: Tensor, scale: Any, zero: Any, low: int, high: int) -> Any:
    scale = _single(scale) if isinstance(scale, Tensor) else torch.full((), scale)
    return _fake_quantized(x, scale, _single(zero), low, high)


@decomposition(aten.fake_quantize_per_tensor_affine)
def fake_quantize(*args: Any) -> Any:
    return fake_quantize_and_mask(*args)[0]


@decomposition(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def fake_quantize_if(x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, *limits: int) -> Any:
    values, mask = fake_quantize_and_mask(x, scale, zero, *limits)
    return torch.where(_single(enabled) == 0, x, values), mask | (_single(enabled) == 0)


@decomposition(aten.fake_quantize_per_channel_affine_cachemask.default)
def fake_quantize_channels_and_mask(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int
) -> Any:
    return _fake_quantized(x, _along(scale, axis, x), _along(zero, axis, x), low, high)


@decomposition(aten.fake_quantize_per_channel_affine.default)
def fake_quantize_channels(*args: Any) -> Any:
    return fake_quantize_channels_and_mask(*args)[0]


@decomposition(aten._fake_quantize_learnable_per_tensor_affine.default)
def learned_fake_quantize(
    x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, *_: float
) -> Any:
    return fake_quantize(x, scale, zero.round().clamp(low, high).int(), low, high)


@decomposition(aten._fake_quantize_learnable_per_channel_affine.default)
def learned_fake_quantize_channels(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int, *_: float
) -> Any:
    return fake_quantize_channels(x, scale, zero.round().clamp(low, high).int(), axis, low, high)


def _decomposed(op: str, *overloads: str) -> Callable[[Function], Function]:
    """Registers for an op of the namespace that PT2E quantization writes."""
    names = (f"quantized_decomposed.{op}.{each}" for each in ("default", *overloads))
    return library_decomposition(*names)


@_decomposed("fake_quant_per_channel")
def fake_quant_per_channel(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int
) -> Tensor:
    scale, zero = _along(scale.float(), axis, x), _along(zero.int(), axis, x)
    return (((_float32(x) * scale.reciprocal()).round() + zero).clamp(low, high) - zero) * scale


@_decomposed("quantize_per_tensor", "tensor", "tensor2")
def quantize(x: Tensor, scale: Any, zero: Any, low: Any, high: Any, dtype: torch.dtype) -> Any:
    inverse, zero, low, high = map(_single, (1.0 / scale, zero, low, high))
    return ((_float32(x) * inverse).round() + zero).clamp(low, high).to(dtype)


@_decomposed("dequantize_per_tensor", "tensor", "tensor2")
def dequantize(x: Tensor, scale: Any, zero: Any, *_: Any, out_dtype: Any = None) -> Any:
    dtype = out_dtype or torch.float32
    return ((x.to(dtype) - _single(zero)) * _single(scale)).to(dtype)


@_decomposed("quantize_per_channel")
def quantize_channels(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    scaled = _float32(x) * _along(scale, axis, x).reciprocal()
    return (scaled.round() + _along(zero, axis, x)).clamp(low, high).to(dtype)


def _dequantized(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """Where the zero point has the dtype of `x`, the difference wraps, as in PyTorch."""
    wraps = zero is not None and torch.result_type(x, zero).itemsize < 4
    whole = x if zero is None else x - zero if wraps or x.itemsize > 2 else x.float() - zero.float()
    return whole.float() * scale.float()


@_decomposed("dequantize_per_channel")
def dequantize_channels(
    x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, *_: Any, out_dtype: Any = None
) -> Tensor:
    zero = None if zero is None else _along(zero, axis, x)
    return _dequantized(x, _along(scale, axis, x), zero).to(out_dtype or torch.float32)


@_decomposed("quantize_per_token")
def quantize_tokens(
    x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    x = x.to(x.dtype, copy=True)
    steps = x * scale.reciprocal()
    # This clamp changes no result. It keeps the GPU from rounding the product and the sum as one.
    return (steps.clamp(min=torch.finfo(steps.dtype).min) + zero).round().clamp(low, high).to(dtype)


@_decomposed("dequantize_per_token")
def dequantize_tokens(
    x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, _: Any, out_dtype: torch.dtype
) -> Tensor:
    return _dequantized(x, scale, zero).to(out_dtype)


@_decomposed("quantize_per_channel_group")
def quantize_groups(
    x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, dtype: torch.dtype, size: int
) -> Tensor:
    groups = x.reshape(-1, min(size, x.shape[-1]))
    scale, zero = scale.reshape(-1, 1), zero.reshape(-1, 1)
    return quantize_tokens(groups, scale, zero, low, high, dtype).reshape(x.shape)


@_decomposed("dequantize_per_channel_group")
def dequantize_groups(x: Tensor, scale: Tensor, zero: Tensor | None, *settings: Any) -> Tensor:
    *_, size, out_dtype = settings
    groups = x.reshape(-1, min(size, x.shape[-1]))
    zero = None if zero is None else zero.reshape(-1, 1)
    return _dequantized(groups, scale.reshape(-1, 1), zero).reshape(x.shape).to(out_dtype)


@decomposition(aten._weight_int8pack_mm.default)
def int8_weight_matmul(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return F.linear(x, _dequantized(weight, scale[:, None], None).to(x.dtype))


@decomposition(aten._int_mm.default)
def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Exact: sums short enough for float32, which are then added in int32."""
    pieces = zip(a.split(MAX_EXACT_TERMS, 1), b.split(MAX_EXACT_TERMS), strict=True)
    sums: list[Tensor] = [float32_matmul(x.float(), y.float()).int() for x, y in pieces]
    return functools.reduce(torch.add, sums)
