"""Compares whatever the user's code returns: tensors, text, images, and objects that hold them."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from poros_py.graph.objects import is_object, parts_of
from poros_py.verification.comparison import Tolerance, mismatches

Values = dict[str, Any]
"""The leaves of a result, by their paths."""

_MAX_ROWS = 2000
_MAX_COLUMNS = 64


def values_of(result: Any, name: str = "result") -> Values:
    """A copy on the host of each tensor, array, number and string. The rest is known by type."""
    return dict(_leaves(result, name, {}))


def _leaves(value: Any, path: str, seen: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            yield from _leaves(value.unbind(), path, seen)
        else:
            yield path, value.detach().to("cpu", copy=True).to_dense()
    elif isinstance(value, bool | int | float | complex | str | bytes | None):
        yield path, value
    elif hasattr(value, "__array_interface__"):
        array = numpy.array(value)
        yield path, torch.from_numpy(array) if array.dtype.kind in "biufc" else array.tolist()
    else:
        yield f"the type of {path}", type(value).__name__
        if id(value) not in seen and not isinstance(value, torch.nn.Module):
            if is_object(value):
                seen[id(value)] = value
            parts = dict(value) if isinstance(value, dict) else parts_of(value) or {}
            for key, part in parts.items():
                yield from _leaves(part, f"{path}[{key!r}]", seen)


def differences(actual: Values, expected: Values, tolerance: Tolerance) -> dict[str, str]:
    """How each leaf that differs does."""
    found = dict.fromkeys(sorted(actual.keys() ^ expected.keys()), "is missing or extra")
    for path in unequal(actual, expected):
        for mismatch in mismatches(actual[path], expected[path], tolerance):
            found[path] = mismatch.removeprefix("output").strip()
    return found


def unequal(actual: Values, expected: Values) -> list[str]:
    """The paths in both, but for tensors that are the same, as most of a cache is."""

    def is_same(ours: Any, theirs: Any) -> bool:
        are_tensors = isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor)
        return are_tensors and ours.dtype == theirs.dtype and ours.equal(theirs)

    return [x for x in expected if x in actual and not is_same(actual[x], expected[x])]


def summary(found: dict[str, str]) -> str:
    return "; ".join(f"{path} {how}" for path, how in list(found.items())[:2])


def exact_in_choices(tolerance: Tolerance) -> Tolerance:
    return dataclasses.replace(tolerance, strays=0.0)


def is_a_choice(actual: Any, expected: Any, tolerance: Tolerance) -> bool:
    """Whether two leaves differ as a near tie makes them: in tokens, in count, or in some rows."""
    if not isinstance(actual, torch.Tensor) or not isinstance(expected, torch.Tensor):
        return not isinstance(expected, float)
    if actual.shape != expected.shape or not expected.is_floating_point():
        return True
    if expected.ndim != 2 or len(expected) > _MAX_ROWS or expected.shape[1] > _MAX_COLUMNS:
        return False
    gaps = torch.cdist(actual.double(), expected.double(), p=torch.inf)
    is_found = gaps.amin(1) <= tolerance.atol + tolerance.max_error * expected.abs().max()
    return bool(is_found.double().mean() >= 0.9)
