"""Matmuls and convolutions in true float32, despite TF32_IGNORES_FLAG, and float32 sums."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from poros_py.network.binding import IS_RTX, trt
from poros_py.network.size import Size
from poros_py.network.tensor import Tensor
from poros_py.network.weight_parts import WeightParts, step_by_output

MAX_TERMS = 2560
"""Tensor cores truncate as they add, which costs 2.4e-9 of the result for each term of a sum."""
MAX_PIECES = 16
MAX_SHORT_TERMS = 256
"""Short sums cost little and come first in a network, so their every bit is kept."""

_FLOAT16 = torch.finfo(torch.float16)
_BFLOAT16_MAX = torch.finfo(torch.bfloat16).max

Product = Callable[[Tensor, Tensor], Tensor]
Span = Callable[..., Tensor]
"""Gives an operand whole, or the piece at a start and a length along its summed axis."""


class Summed(NamedTuple):
    """The axis of each operand that a matmul sums over."""

    first: int
    second: int


def exact_matmul(product: Product, a: Tensor, b: Tensor, summed: Summed) -> Tensor:
    """`product(a, b)` without the error of TF32, which keeps 11 bits of each operand.

    A high part passes through that whole and a low part holds the rest; low times low is
    negligible. The other three are one longer matmul, which avoids SHARED_MATMUL_OPERAND.
    An fp16 matmul accumulates in float32 if the network asks for that.
    """
    if a.dtype == torch.float16 and a.net.accumulates_fp32:
        return _accumulated_in_float32(product, a, b)
    if not _needs_split(a):
        return product(a, b)
    first = _Operand(a, ("low", "high", "high"), summed.first, _matmul_parts)
    second = _Operand(b, ("high", "low", "high"), summed.second, _matmul_parts)
    return _in_pieces(_unfused(product), first.span, second.span, 3 * a.shape[summed.first], 1)


def exact_convolution(product: Product, x: Tensor, kernel: Tensor, groups: int) -> Tensor:
    """A convolution, with high parts so short that tensor cores add their products without loss.

    Truncation shrinks every sum alike, and the batch norms of a deep network amplify that.
    """
    if not _needs_split(x):
        return product(x, kernel)
    product = _unfused(product)
    x_high, x_rest = _leading_bits(x)
    parts, terms = functools.cache(_kernel_parts), int(Size.product(kernel.shape[2:]))
    pairs = [(x_high, "last"), (x_high, "middle"), (x_rest, "whole")]
    if kernel.shape[1] * terms <= MAX_SHORT_TERMS:
        x_middle, x_low = _leading_bits(x_rest)
        pairs = [(x_low, "whole"), (x_middle, "middle"), *pairs[:2], (x_middle, "leading")]

    def weights(*names: str) -> Span:
        return _Operand(kernel, names, 1, parts).span

    if groups > 1:
        products = [product(data, weights(name)()) for data, name in [*pairs, (x_high, "leading")]]
        return functools.reduce(operator.add, products)
    data, names = zip(*pairs, strict=True)
    corrections = product(x.net.concat(data, 1), weights(*names)())

    def channels(*span: int) -> Tensor:
        return x_high.slice(1, *span) if span else x_high

    return corrections + _in_pieces(product, channels, weights("leading"), x.shape[1], terms)


def _accumulated_in_float32(product: Product, a: Tensor, b: Tensor) -> Tensor:
    """An fp16 matmul between casts, which TensorRT makes one fp16 kernel with float32 sums.

    A weight is cast by a layer too. Were it a float32 constant, matmuls of one input would be
    merged first, into a TF32 kernel that reads twice the bytes.
    """
    wide = (x.net.add("cast", x, trt.float32, shape=x.shape, dtype=torch.float32) for x in (a, b))
    result = product(*wide).to(torch.float16)
    return result.materialized() if a.net.has_loop else result  # CAST_MATMUL_AFTER_LOOP


def _needs_split(x: Tensor) -> bool:
    """Classic TensorRT needs none: it obeys the builder's flag."""
    return IS_RTX and x.dtype == torch.float32 and x.net.exact_float32


class _Operand:
    """The named parts of a tensor, joined along an axis. `parts` computes them in the engine."""

    def __init__(
        self,
        x: Tensor,
        names: Sequence[str],
        axis: int,
        parts: Callable[[Tensor], dict[str, Tensor]],
    ) -> None:
        self._net, self._axis = x.net, x.axis(axis)
        self._whole: WeightParts | Tensor
        if (value := x.value) is None:
            self._whole = _joined(x, names, axis, parts)
        else:
            step = value.new_ones(()) if "high" in names else step_by_output(value)
            length = len(names) * value.shape[axis]
            self._whole = WeightParts(value, step, tuple(names), self._axis, 0, length)

    def span(self, *span: int) -> Tensor:
        """All of it, or what lies at a start and a length along the axis."""
        if isinstance(whole := self._whole, Tensor):
            return whole.slice(self._axis, *span) if span else whole
        return self._net.weight(whole._replace(start=span[0], length=span[1]) if span else whole)


def _joined(
    x: Tensor, names: Sequence[str], axis: int, parts: Callable[[Tensor], dict[str, Tensor]]
) -> Tensor:
    """The parts as one tensor, and a copy of it for each later matmul of the same operand.

    TensorRT would merge those matmuls, which leads to READS_UNWRITTEN_MEMORY.
    """
    key, joined = (x.raw.name, *names, axis), x.net.split_operands
    if key in joined:
        joined[key] = joined[key].materialized()
    else:
        found = parts(x)
        joined[key] = x.net.concat([found[name] for name in names], axis)
    return joined[key]


def _unfused(product: Product) -> Product:
    """The same matmul or convolution, kept out of FUSED_SUM_OF_MATMULS."""
    return lambda a, b: product(a, b).materialized()


def _in_pieces(product: Product, a: Span, b: Span, size: Size, terms: int) -> Tensor:
    """A matmul or convolution as a sum of shorter ones.

    `size` is the length of the summed axis, each step along which adds `terms` terms.
    """
    if not size.is_static:
        return product(a(), b())
    length = int(size)
    pieces = min(math.ceil(length * terms / MAX_TERMS), MAX_PIECES)
    width = math.ceil(length / pieces)
    spans = [(start, min(width, length - start)) for start in range(0, length, width)]
    return functools.reduce(operator.add, (product(a(*span), b(*span)) for span in spans))


def _matmul_parts(x: Tensor) -> dict[str, Tensor]:
    return dict(zip(("high", "low"), _split(x), strict=True))


def _kernel_parts(kernel: Tensor) -> dict[str, Tensor]:
    leading, rest = _leading_bits(kernel)
    middle, last = _split(rest)
    return {"leading": leading, "middle": middle, "last": last, "whole": leading + middle}


def _split(x: Tensor) -> tuple[Tensor, Tensor]:
    # An infinity stays in the low part, beside a high part of its sign, so it makes no NaN.
    net = x.net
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
