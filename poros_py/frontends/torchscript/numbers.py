"""Keeps symbolic the arithmetic on sizes that a traced graph does with 0-d tensors."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from poros_py.frontends.stand_ins import SYMBOLIC, Size
from poros_py.frontends.torchscript import scalars
from poros_py.frontends.torchscript.values import SCALARS, Number
from poros_py.graph.torch_private import for_real

TAKE_PYTHON_NUMBERS = frozenset({"add", "sub", "mul", "div", "floor_divide", "true_divide"})
_EXACT_FRACTION = 256
"""A size times a multiple of 1/256 is exact in float32, for sizes that occur."""
_WIDE = (torch.int32, torch.int64, torch.float32, torch.float64)
_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
}


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return a / b
    if isinstance(a, Size) and isinstance(b, Size):
        return a // b if rounding_mode == "floor" else scalars.truncated_quotient(a, b)
    return _ROUNDINGS[rounding_mode](a / b)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "div": _divide,
    "true_divide": _divide,
    "floor_divide": lambda a, b: _divide(a, b, "floor"),
    "remainder": scalars.ARITHMETIC["remainder"],
    **dict.fromkeys(("max", "maximum", "clamp_min"), torch.sym_max),
    **dict.fromkeys(("min", "minimum", "clamp_max"), torch.sym_min),
    **{name: scalars.ARITHMETIC[name] for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}


def fold(name: str, call: Callable[..., Any], arguments: tuple[Any, ...]) -> Number | None:
    """The result of an op whose tensors are all numbers, or None if it needs real tensors."""
    numbers = [argument for argument in arguments if isinstance(argument, Number)]
    if any(number.pinned is not None for number in numbers):
        return None
    values = [a.value if isinstance(a, Number) else a for a in arguments]
    if isinstance(values[0], list):
        return Number(values[0][values[2]], torch.int64) if name == "select" else None
    symbolic = any(isinstance(value, SYMBOLIC) for value in values)
    if symbolic and name not in (*_ARITHMETIC, *_ROUNDINGS, "to", "detach", "clone"):
        return None
    with for_real():
        sample = call(*map(_sample, arguments))
        if not isinstance(sample, torch.Tensor) or sample.dim() or sample.is_complex():
            return None
        dtype = sample.dtype
        if not symbolic:
            return Number(sample.item(), dtype)
    if name in _ARITHMETIC:
        return _arithmetic(name, values, dtype, any(number.rounded for number in numbers))
    if dtype not in _WIDE:
        return None
    if name in _ROUNDINGS:
        return Number(_ROUNDINGS[name](values[0]), dtype)
    if dtype.is_floating_point:
        return Number(values[0], dtype, numbers[0].rounded)
    return Number(scalars.to_int(values[0]), dtype)


def _arithmetic(name: str, values: list[Any], dtype: torch.dtype, rounded: bool) -> Number | None:
    """Arithmetic on numbers, in Python.

    Declines wherever the tensor's own rounding could change a size that is made from it.
    """
    constants = [value for value in values if isinstance(value, float)]
    if rounded or any(not (constant * _EXACT_FRACTION).is_integer() for constant in constants):
        return None
    if any(isinstance(value, bool | torch.SymBool) for value in values):
        return None
    if name in ("max", "min") and len(values) != 2:
        return None
    value = _ARITHMETIC[name](*values)
    return Number(value, dtype, "div" in name and isinstance(value, torch.SymFloat))


def _sample(argument: Any) -> Any:
    """A real value of the same type, from which PyTorch works out the result's dtype."""
    if isinstance(argument, Number):
        return Number(_sample(argument.value), argument.dtype)
    if isinstance(argument, SYMBOLIC):
        return {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}[type(argument)]
    return argument


def as_operand(name: str, number: Number, other: Any) -> Any:
    """A Python number where that gives the same result as the tensor, which engines like better."""
    plain = number.pinned is None and not number.rounded and isinstance(number.value, SCALARS)
    if plain and name.rstrip("_") in TAKE_PYTHON_NUMBERS:
        if number.dtype is None:
            return number.value
        if isinstance(other, torch.Tensor) and other.dim() and other.is_floating_point():
            return number.value
    return number.tensor()
