"""Matmuls and convolutions in true float32, on a TensorRT that uses TF32 whatever its flags say."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from poros_py.network.size import Size
from poros_py.network.tensor import Tensor

MAX_TERMS = 2560
"""Tensor cores truncate as they add, which costs 2.4e-9 of the result for each term of a sum."""
MAX_PIECES = 16
MAX_SHORT_TERMS = 256
"""Short sums cost little and come first in a network, so their every bit is kept."""

_FLOAT16 = torch.finfo(torch.float16)
_BFLOAT16_MAX = torch.finfo(torch.bfloat16).max

Product = Callable[[Tensor, Tensor], Tensor]


class Summed(NamedTuple):
    """The axis of each operand that a product sums over, and the terms for each step along it."""

    first: int
    second: int
    terms: int = 1


def exact_matmul(product: Product, a: Tensor, b: Tensor, summed: Summed) -> Tensor:
    """`product(a, b)` without the error of TF32, which keeps 11 bits of each operand.

    A high part passes through that whole and a low part holds the rest; low times low is
    negligible. The other three are one longer product.
    """
    if a.dtype != torch.float32 or not a.net.exact_float32:
        return product(a, b)
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    first = a.net.concat([a_low, a_high, a_high], summed.first)
    second = a.net.concat([b_high, b_low, b_high], summed.second)
    return _in_pieces(_unfused(product), first, second, summed)


def exact_convolution(product: Product, x: Tensor, kernel: Tensor, groups: int) -> Tensor:
    """Likewise, with high parts so short that tensor cores add their products without loss.

    Truncation shrinks every sum alike, and the batch norms of a deep network amplify that.
    """
    if x.dtype != torch.float32 or not x.net.exact_float32:
        return product(x, kernel)
    product = _unfused(product)
    (x_high, x_rest), (high, rest) = _leading_bits(x), _leading_bits_by_output(kernel)
    middle, low = _split(rest)
    whole = _constant_sum(high, middle)
    summed = Summed(1, 1, int(Size.product(kernel.shape[2:])))
    pairs = [(x_high, low), (x_high, middle), (x_rest, whole)]
    if kernel.shape[1] * summed.terms <= MAX_SHORT_TERMS:
        x_middle, x_low = _leading_bits(x_rest)
        pairs = [(x_low, whole), (x_middle, middle), *pairs[:2], (x_middle, high)]
    if groups > 1:
        return functools.reduce(operator.add, [product(*pair) for pair in [*pairs, (x_high, high)]])
    corrections = product(*(_joined(parts) for parts in zip(*pairs, strict=True)))
    return corrections + _in_pieces(product, x_high, high, summed)


def _unfused(product: Product) -> Product:
    """TensorRT fuses sums of matmuls or convolutions, and gets them wrong."""
    return lambda a, b: product(a, b).materialized()


def _constant_sum(a: Tensor, b: Tensor) -> Tensor:
    return a + b if a.value is None or b.value is None else a.net.constant(a.value + b.value)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    values = [part.value for part in parts if part.value is not None]
    net = parts[0].net
    return net.constant(torch.cat(values, 1)) if len(values) == len(parts) else net.concat(parts, 1)


def _in_pieces(product: Product, a: Tensor, b: Tensor, summed: Summed) -> Tensor:
    if not a.shape[summed.first].is_static:
        return product(a, b)
    length = int(a.shape[summed.first])
    pieces = min(math.ceil(length * summed.terms / MAX_TERMS), MAX_PIECES)
    width = math.ceil(length / pieces)
    spans = [(start, min(width, length - start)) for start in range(0, length, width)]
    parts = (product(a.slice(summed.first, *s), b.slice(summed.second, *s)) for s in spans)
    return functools.reduce(operator.add, parts)


def _split(x: Tensor) -> tuple[Tensor, Tensor]:
    # An infinity stays in the low part, beside a high part of its sign, so it makes no NaN.
    net = x.net
    if x.value is not None:
        rounded = ((x.value.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(x.dtype)
        high = torch.where(x.value.abs() < _BFLOAT16_MAX, rounded, x.value.sign())
        return net.constant(high), net.constant(x.value - high)
    # float16 has TF32's 11 bits; beyond its range bfloat16 has float32's range, with 8.
    size = x.abs()
    sign = x.maximum(-1.0).minimum(1.0)
    coarse = net.where(size < _BFLOAT16_MAX, x, sign).to(torch.bfloat16).widened()
    in_range = (size > _FLOAT16.smallest_normal) & (size < _FLOAT16.max)
    high_part = net.where(in_range, x.to(torch.float16).widened(), coarse)
    return high_part, x - high_part


def _leading_bits(x: Tensor) -> tuple[Tensor, Tensor]:
    """Eight bits, and the rest."""
    finite = x.net.where(x.abs() < _BFLOAT16_MAX, x, x.maximum(-1.0).minimum(1.0))
    high = finite.to(torch.bfloat16).widened()
    return high, x - high


def _leading_bits_by_output(kernel: Tensor) -> tuple[Tensor, Tensor]:
    """Whole multiples of 1/256 of each output's largest weight, and the rest."""
    if kernel.value is None:
        return _leading_bits(kernel)
    finite = torch.where(kernel.value.abs() < 2.0**127, kernel.value, kernel.value.sign())
    largest = finite.abs().amax(list(range(1, finite.ndim)), keepdim=True)
    step = (largest.log2().ceil() - 8).clamp(min=-126).exp2()
    high = (finite / step).round() * step
    return kernel.net.constant(high), kernel.net.constant(kernel.value - high)
