"""Ops on known values, done in Python so that shape arithmetic never becomes tensor ops."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from poros_py.frontends.paddle.registry import NotFoldable, fold
from poros_py.frontends.paddle.values import MAX_KNOWN_ELEMENTS, Known, Ratio, is_number

_FOLDED_DTYPES = (torch.bool, torch.int32, torch.int64, torch.float32, torch.float64)
_MAX_EXACT_TERM = 1024
"""A size times a fraction with terms this small is exact in float32."""


def _each(function: Callable[..., Any], *operands: Known, to: torch.dtype | None = None) -> Known:
    dtype = operands[0].dtype
    if any(x.dtype != dtype for x in operands) or not {dtype, to or dtype} <= set(_FOLDED_DTYPES):
        raise NotFoldable
    arrays = np.broadcast_arrays(*(x.array for x in operands))
    try:
        results = map(function, *(array.flat for array in arrays))
        return Known.of(results, arrays[0].shape, to or dtype)
    except (ArithmeticError, ValueError):  # Infinities and NaN are left to the tensor ops.
        raise NotFoldable from None


def _exact(item: Any) -> Ratio:
    """A float as a fraction, provided that float32 has not rounded it."""
    if isinstance(item, Ratio):
        if is_number(item.denominator) and item.denominator.bit_count() == 1:
            return item
    elif max(map(abs, (terms := Fraction(item).as_integer_ratio()))) <= _MAX_EXACT_TERM:
        return Ratio(*terms)
    raise NotFoldable


def _factor(item: Any) -> Ratio:
    """The value as an exact factor of a size.

    Also a float such as 0.1, if its error is less than the product's rounding removes.
    """
    if isinstance(item, float):
        meant = Fraction(item).limit_denominator(_MAX_EXACT_TERM)
        is_small = abs(meant.numerator) <= _MAX_EXACT_TERM
        if is_small and abs(Fraction(item) - meant) <= abs(meant) / 2**25:
            return Ratio(*meant.as_integer_ratio())
    return _exact(item)


def _has_ratio(*items: Any) -> bool:
    return any(isinstance(item, Ratio) for item in items)


def _add(a: Any, b: Any) -> Any:
    if not _has_ratio(a, b):
        return a + b
    a, b = _exact(a), _exact(b)
    numerator = a.numerator * b.denominator + b.numerator * a.denominator
    return Ratio(numerator, a.denominator * b.denominator)


def _multiply(a: Any, b: Any) -> Any:
    if not _has_ratio(a, b):
        return a * b
    a, b = _factor(a), _factor(b)
    return Ratio(a.numerator * b.numerator, a.denominator * b.denominator)


def _divide(a: Any, b: Any) -> Any:
    if is_number(a) and is_number(b):
        return a / b if isinstance(a, float) else math.trunc(Fraction(a, b))
    if not _has_ratio(a, b):
        return _truncate(_ratio(a, b))
    a, b = _exact(a), _exact(b)
    return _ratio(a.numerator * b.denominator, a.denominator * b.numerator)


def _ratio(numerator: int, denominator: int) -> Ratio:
    if not statically_known_true(denominator > 0):
        raise NotFoldable
    return Ratio(numerator, denominator)


def _floor(x: Any) -> Any:
    return Ratio(x.numerator // x.denominator, 1) if isinstance(x, Ratio) else x // 1


def _ceil(x: Any) -> Any:
    if isinstance(x, Ratio):
        return Ratio((x.numerator + x.denominator - 1) // x.denominator, 1)
    return -(-x // 1)


def _truncate(x: Ratio) -> Any:
    if statically_known_true(x.numerator >= 0):
        return x.numerator // x.denominator
    above, below = torch.sym_max(x.numerator, 0), torch.sym_max(-x.numerator, 0)
    return above // x.denominator - below // x.denominator


def _on_integers(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def apply(a: Any, b: Any) -> Any:
        if isinstance(a, Ratio | float):
            raise NotFoldable
        return function(a, b)

    return apply


def _decided(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], bool]:
    def apply(a: Any, b: Any) -> bool:
        # Symbolic sizes are traced as if never 0 or 1, so what they seem to prove is not trusted.
        if not (is_number(a) and is_number(b)):
            raise NotFoldable
        return bool(compare(a, b))

    return apply


def _fold_binary(op: str, function: Callable[..., Any], to: torch.dtype | None = None) -> None:
    @fold(op)
    def binary(x: Known, y: Known) -> Known:
        return _each(function, x, y, to=to)


for _op, _function in {
    "add": _add,
    "subtract": lambda a, b: _add(a, _multiply(b, -1)),
    "multiply": _multiply,
    "divide": _divide,
    "floor_divide": _on_integers(operator.floordiv),
    "remainder": _on_integers(operator.mod),
    "maximum": _on_integers(torch.sym_max),
    "minimum": _on_integers(torch.sym_min),
}.items():
    _fold_binary(_op, _function)

for _op, _function in {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less_than": operator.lt,
    "less_equal": operator.le,
    "greater_than": operator.gt,
    "greater_equal": operator.ge,
    "logical_and": lambda a, b: a and b,
    "logical_or": lambda a, b: a or b,
}.items():
    _fold_binary(_op, _decided(_function), torch.bool)


@fold("logical_not")
def logical_not(x: Known) -> Known:
    if not x.is_constant:
        raise NotFoldable
    return _each(operator.not_, x, to=torch.bool)


@fold("floor")
def floor(x: Known) -> Known:
    return _each(_floor, x) if x.dtype.is_floating_point else x


@fold("ceil")
def ceil(x: Known) -> Known:
    return _each(_ceil, x) if x.dtype.is_floating_point else x


@fold("scale")
def scale(x: Known, factor: float, *, bias: float, bias_after_scale: bool) -> Known:
    steps = [(_multiply, factor), (_add, bias)]
    for function, number in steps if bias_after_scale else reversed(steps):
        if number != (0 if function is _add else 1):
            x = _each(function, x, Known.of([float(number)], (), x.dtype))
    return x


@fold("increment")
def increment(x: Known, *, value: float) -> Known:
    return scale(x, 1, bias=value, bias_after_scale=True)


@fold("cast")
def cast(x: Known, *, dtype: torch.dtype) -> Known:
    def convert(item: Any) -> Any:
        if is_number(item):
            return item
        if dtype == torch.bool:
            raise NotFoldable
        if isinstance(item, Ratio):
            return item if dtype == x.dtype else _truncate(item) if is_integer else _exact(item)
        return item if is_integer else Ratio(item, 1)

    is_integer = not dtype.is_floating_point
    return _each(convert, x, to=dtype)


@fold("prod")
def prod(x: Known, axis: list[int], *, keepdim: bool) -> Known:
    if x.array.ndim != 1 or x.dtype not in (torch.int32, torch.int64):
        raise NotFoldable
    return Known.of([math.prod(x.items)], (1,) if keepdim else (), x.dtype)


@fold("reshape")
def reshape(x: Known, shape: list[int]) -> Known:
    if 0 in shape:
        raise NotFoldable
    return Known(x.array.reshape(shape), x.dtype)


@fold("squeeze")
def squeeze(x: Known, axes: list[int]) -> Known:
    ones = tuple(axis for axis in axes if x.array.ndim and x.array.shape[axis] == 1)
    return Known(x.array.squeeze(ones if axes else None), x.dtype)


@fold("unsqueeze")
def unsqueeze(x: Known, axes: list[int]) -> Known:
    for axis in axes:
        x = Known(np.expand_dims(x.array, axis), x.dtype)
    return x


@fold("stack")
def stack(parts: list[Known], *, axis: int) -> Known:
    return Known(np.stack([part.array for part in parts], axis), parts[0].dtype)


@fold("concat")
def concat(parts: list[Known], axis: int) -> Known:
    if sum(part.array.size for part in parts) > MAX_KNOWN_ELEMENTS:
        raise NotFoldable
    return Known(np.concatenate([part.array for part in parts], axis), parts[0].dtype)


def _vector(x: Known) -> list[Any]:
    """Shapes are vectors, so nothing of another rank is worth taking apart."""
    if x.array.ndim != 1:
        raise NotFoldable
    return x.items


def _from_vector(items: list[Any], x: Known) -> Known:
    return Known.of(items, (len(items),), x.dtype)


@fold("slice")
def slice_(x: Known, starts: list[int], ends: list[int], *, decrease_axis: list[int]) -> Known:
    if decrease_axis:
        return Known.of([_vector(x)[starts[0]]], (), x.dtype)
    return _from_vector(_vector(x)[starts[0] : ends[0]], x)


@fold("strided_slice")
def strided_slice(x: Known, starts: list[int], ends: list[int], steps: list[int]) -> Known:
    return _from_vector(_vector(x)[starts[0] : ends[0] : steps[0]], x)


@fold("gather")
def gather(x: Known, index: Known, axis: int) -> Known:
    if not index.is_constant:
        raise NotFoldable
    return Known.of((_vector(x)[i] for i in index.items), index.array.shape[:1], x.dtype)


@fold("split_with_num")
def split_with_num(x: Known, axis: int, *, num: int) -> list[Known]:
    return [Known(part, x.dtype) for part in np.split(x.array, num, axis)]


@fold("unbind", "unstack")
def unbind(x: Known) -> list[Known]:
    return [Known.of([item], (), x.dtype) for item in _vector(x)]


@fold("set_value_with_tensor")
def set_value_with_tensor(
    x: Known, value: Known, starts: list[int], ends: list[int], steps: list[int]
) -> Known:
    items = _vector(x)
    if len(starts) != 1 or (starts, ends) == ([-1], [0]):
        raise NotFoldable
    for count, index in enumerate(range(len(items))[starts[0] : ends[0] : steps[0]]):
        items[index] = value.items[count % value.array.size]
    return _from_vector(items, x)


@fold("set_value")
def set_value(
    x: Known, starts: list[int], ends: list[int], steps: list[int], *, values: list[float]
) -> Known:
    return set_value_with_tensor(x, _from_vector(values, x), starts, ends, steps)
