"""How far apart two values are, whatever their layouts."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import numpy
import torch
from torch import Tensor

MASK_MAGNITUDE = 5e3
"""Elements past this are measured apart from the rest, which a mask's -1e9 would drown."""
MAX_PERMUTED_RANK = 5
_SAMPLE = 512


def is_dense(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized


def as_real(value: Tensor) -> Tensor:
    return (torch.view_as_real(value.resolve_conj()) if value.is_complex() else value).double()


def error(actual: Any, expected: Any) -> float:
    """The relative L2 error; infinite if the shapes, or the NaNs and infinities, differ."""
    if not is_dense(actual) or not is_dense(expected):
        is_number = isinstance(actual, int | float) and isinstance(expected, int | float)
        return error(torch.tensor(actual), torch.tensor(expected)) if is_number else math.inf
    if actual.shape != expected.shape or actual.is_complex() != expected.is_complex():
        return math.inf
    if not any(each.is_floating_point() or each.is_complex() for each in (actual, expected)):
        # Integers have no rounding, so one that differs counts however large they are.
        wrong = int((actual != expected).sum())
        return wrong and max(wrong / expected.numel(), 0.1)
    actual, expected = as_real(actual), as_real(expected)
    gap, size = float((actual - expected).norm()), float(expected.norm())
    if math.isfinite(gap) and size < MASK_MAGNITUDE:
        return _ratio(gap, size)
    finite = expected.isfinite()
    if not (
        actual.isfinite() & finite | (actual == expected) | actual.isnan() & expected.isnan()
    ).all():
        return math.inf
    huge = expected.abs() >= MASK_MAGNITUDE
    parts = [(actual[part], expected[part]) for part in (finite & huge, finite & ~huge)]
    return max(_ratio(float((x - y).norm()), float(y.norm())) for x, y in parts)


def _ratio(gap: float, size: float) -> float:
    return gap and (gap / size if size and math.isfinite(size) else math.inf)


def moments(value: Tensor) -> tuple[float, float]:
    """Two numbers that no reordering of the elements changes."""
    real = as_real(value)
    if not math.isfinite(norm := float(real.norm())) or norm > 1e12:
        real = real.nan_to_num(0, 0, 0)
        real = real.where(real.abs() < 1e8, 0)
        norm = float(real.norm())
    return norm, float(real.norm(1))


def is_telling(value: Tensor) -> bool:
    """Whether another value is unlikely to equal this by accident, as dead ReLUs and masks do."""
    flat = as_real(value).flatten()
    for sample in (flat[:: max(len(flat) // _SAMPLE, 1) | 1], flat):
        sample = sample[sample.isfinite()]
        if len(flat) == 1:
            return bool(len(sample) and sample != sample.round())
        if len(sample.unique()) >= (2 if (sample != sample.round()).any() else 4):
            return True
    return False


def layouts(values: Iterable[Tensor], shape: Sequence[int]) -> Iterator[Tensor]:
    """Each of the values reshaped to `shape`, and each permutation of its axes that has it."""
    wanted, seen = [size for size in shape if size != 1], set()
    values = [each.squeeze() for each in values if each.numel() == math.prod(shape)]
    values.sort(key=lambda each: list(each.shape) != wanted)
    permuted = (
        each.permute(order)
        for each in values
        if each.ndim <= MAX_PERMUTED_RANK and sorted(each.shape) == sorted(wanted)
        for order in itertools.permutations(range(each.ndim))
        if [each.shape[axis] for axis in order] == wanted
    )
    fitting = [each for each in values if list(each.shape) == wanted]
    for each in itertools.chain(fitting, permuted, values):
        if (key := (each.data_ptr(), each.shape, each.stride())) not in seen:
            seen.add(key)
            yield each.reshape(tuple(shape))


def in_order_of(value: Tensor, like: Tensor) -> Tensor:
    """The elements of `value`, placed so that they rank as those of `like` do."""
    placed = torch.empty(like.numel(), dtype=value.dtype)
    placed[numpy.argsort(like.flatten().numpy())] = torch.from_numpy(
        numpy.sort(value.flatten().numpy())
    )
    return placed.reshape(like.shape)


def closest(
    values: Sequence[Tensor], like: Tensor, enough: float, may_sort: bool = True
) -> tuple[float, Tensor]:
    """The layout of a value that is nearest to `like`, and its error. `values` are its views."""
    best = math.inf, like
    for candidate in layouts(values, like.shape):
        if (measured := error(like, candidate)) <= enough:
            return measured, candidate
        best = min(best, (measured, candidate), key=lambda each: each[0])
    if may_sort and all(each.dtype in (torch.float64, torch.int64) for each in (like, values[0])):
        candidate = in_order_of(values[0], like)
        # Sorting always lessens an error a little, by swapping elements that are nearly equal.
        if (measured := error(like, candidate)) * 10 < best[0]:
            return measured, candidate
    return best


def same_elements(a: Any, b: Any, tolerance: float) -> bool:
    """Whether the two differ at most in their order."""
    if not is_dense(a) or not is_dense(b) or a.numel() != b.numel():
        return False
    a, b = (as_real(each).flatten().sort().values for each in (a, b))
    return error(b, a) <= tolerance
