"""What a Paddle value is while a program runs: a tensor, a list, or numbers that are known.

Paddle computes shapes, axes and scalars with tensor ops. Keeping their results as Python numbers
and symbolic sizes is what lets one graph serve a range of shapes.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from poros_py.errors import PorosError

MAX_KNOWN_ELEMENTS = 16
"""Longer constants are data, not shapes."""
MAX_UNROLLED_STEPS = 64


@dataclass(frozen=True)
class Ratio:
    """A float computed from symbolic sizes, as a fraction with a positive denominator."""

    numerator: int
    denominator: int


@dataclass(frozen=True)
class Known:
    """A small tensor whose elements are Python numbers, symbolic sizes or ratios of them."""

    array: np.ndarray[Any, np.dtype[np.object_]]
    dtype: torch.dtype

    @classmethod
    def of(cls, items: Iterable[Any], shape: Sequence[int], dtype: torch.dtype) -> "Known":
        return cls(np.fromiter((_stored(i, dtype) for i in items), object).reshape(shape), dtype)

    @property
    def items(self) -> list[Any]:
        return list(self.array.flat)

    @property
    def is_constant(self) -> bool:
        return all(is_number(item) for item in self.items)


@dataclass(frozen=True)
class Stacked:
    """A vector of integers, kept apart so that those that are known stay known."""

    parts: list[Any]


SUCCESSORS = WeakTensorKeyDictionary()
"""For an integer tensor computed as `i + 1`, the tensor `i`."""

Value: TypeAlias = Tensor | Known | Stacked | list[Any] | None
Scalar: TypeAlias = Tensor | float
"""A number where it is known, and otherwise a 0-d tensor."""
Index: TypeAlias = Tensor | int


def is_number(item: object) -> bool:
    """Whether `item` is a plain Python number, so that testing it adds no guard."""
    return type(item) in (bool, int, float, complex)


def _stored(item: Any, dtype: torch.dtype) -> Any:
    """`item` as a tensor of `dtype` would hold it."""
    if not is_number(item):
        return item
    if dtype == torch.bool:
        return bool(item)
    if dtype == torch.float32:
        with np.errstate(over="ignore"):
            return float(np.float32(item))
    if isinstance(item, complex):
        return item
    if dtype.is_floating_point or dtype.is_complex:
        return float(item)
    limits = torch.iinfo(dtype)
    if isinstance(item, float):  # Saved as a double, the largest int64 rounds up past its range.
        return int(min(max(item, limits.min), limits.max))
    return (item - limits.min) % (limits.max - limits.min + 1) + limits.min


def as_tensors(value: Value, device: torch.device) -> Any:
    if isinstance(value, list):
        return [as_tensors(item, device) for item in value]
    if isinstance(value, Stacked):
        return torch.stack(as_tensors(value.parts, device))
    if not isinstance(value, Known):
        return value
    items, shape = value.items, value.array.shape
    if len(items) == 1 or (value.is_constant and len({repr(item) for item in items}) == 1):
        return _filled(shape, items[0], value.dtype, device)
    if value.is_constant:
        return torch.tensor(items, dtype=value.dtype, device=device).reshape(shape)
    return torch.stack([_filled((), item, value.dtype, device) for item in items]).reshape(shape)


def _filled(shape: Sequence[int], item: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(item, Ratio):
        return _filled(shape, item.numerator, dtype, device) / item.denominator
    return torch.full(shape, item, dtype=dtype, device=device)


def as_scalars(value: Value, device: torch.device) -> list[Any]:
    """The elements in order: numbers where they are known, and otherwise 0-d tensors."""
    if isinstance(value, list):
        return [scalar for item in value for scalar in as_scalars(item, device)]
    if isinstance(value, Stacked):
        return as_scalars(value.parts, device)
    if isinstance(value, Known):
        return [
            _filled((), item, value.dtype, device) if isinstance(item, Ratio) else item
            for item in value.items
        ]
    if value is None:
        return []
    if not value.dim():
        return [value]
    return [value.reshape(())] if math.prod(value.shape) == 1 else list(value.flatten().unbind())


def as_int(scalar: Any) -> int:
    """Reads a tensor where it must, which makes the size depend on data."""
    if isinstance(scalar, Tensor):
        return scalar.to(torch.int64).item()  # type: ignore[return-value]
    return int(scalar) if is_number(scalar) else scalar


def as_float(scalar: Any) -> float:
    if not is_number(scalar):
        raise PorosError("a float that it needs depends on the inputs; make that a constant")
    return float(scalar)
