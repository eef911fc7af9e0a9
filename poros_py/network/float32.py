"""Products in true float32, on a TensorRT that uses TF32 whatever the builder's flags say."""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch

from poros_py.network.tensor import Tensor

MAX_TERMS = 2560
"""Tensor cores truncate as they add, which costs 2.4e-9 of the result for each term of a sum."""
MAX_PIECES = 16

_FLOAT16 = torch.finfo(torch.float16)
_BFLOAT16_MAX = torch.finfo(torch.bfloat16).max

Product = Callable[[Tensor, Tensor], Tensor]


class Summed(NamedTuple):
    """The axis of each operand that a product sums over, and the terms for each step along it."""

    first: int
    second: int
    terms: int = 1


def exact_product(
    product: Product, a: Tensor, b: Tensor, summed: Summed | None, joined: bool = False
) -> Tensor:
    """`product(a, b)`, for a product linear in each, without the error of TF32.

    TF32 keeps 11 bits of each operand. A high part passes through that whole and a low part holds
    the rest; low times low is negligible. With `joined`, the three are one longer product.
    """
    if a.dtype != torch.float32 or not a.net.exact_float32:
        return product(a, b)
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)

    def apart(x: Tensor, y: Tensor) -> Tensor:
        return product(x, y).materialized()  # TensorRT fuses these sums, and gets them wrong.

    if joined and summed is not None:
        first = a.net.concat([a_low, a_high, a_high], summed.first)
        second = a.net.concat([b_high, b_low, b_high], summed.second)
        return _in_pieces(apart, first, second, summed)
    corrections = apart(a_low, b_high) + apart(a_high, b_low)
    return corrections + _in_pieces(apart, a_high, b_high, summed)


def _in_pieces(product: Product, a: Tensor, b: Tensor, summed: Summed | None) -> Tensor:
    if summed is None or not a.shape[summed.first].is_static:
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
