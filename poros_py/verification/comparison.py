"""The one comparison of results: structure, shape, dtype, NaN positions and values."""

import math
from collections import namedtuple
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from poros_py.graph.torch_private import pytree
from poros_py.graph.types import dtype_name

MIN_ELEMENTS_ON_GPU = 2**20
"""The CPU compares fewer before the GPU has loaded its kernels."""
_BYTES_AN_ELEMENT = 256
"""Four times what a comparison holds at once, since other processes may share the GPU."""


@dataclass(frozen=True)
class Tolerance:
    """How far a result may be from the expected one.

    An element may be off by `atol + rtol * |expected| + max_error * largest magnitude`.
    """

    rtol: float = 0.0
    atol: float = 0.0
    max_error: float = 0.0
    relative_l2: float = math.inf
    strays: float = 0.0
    """The share of integers and bools that may differ, as near ties in an argmax do."""


def mismatches(actual: Any, expected: Any, tolerance: Tolerance) -> Iterator[str]:
    """One line for each result that differs."""
    ours, our_tree = pytree.tree_flatten_with_path(actual)
    theirs, their_tree = pytree.tree_flatten_with_path(expected)
    if _outline(our_tree) != _outline(their_tree):
        yield f"the result is nested as {_sketch(actual)}, not as {_sketch(expected)}"
        return
    for (path, got), (_, wanted) in zip(ours, theirs, strict=True):
        if difference := _difference(got, _as_torch(wanted), tolerance):
            yield f"output{pytree.keystr(path)} {difference}"


def errors(actual: Any, expected: Any) -> tuple[float, float]:
    """The largest difference over the largest magnitude, and the relative L2 error, at worst."""
    worst = (0.0, 0.0)
    for got, wanted in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        wanted = _as_torch(wanted)
        if not isinstance(wanted, torch.Tensor) or not wanted.numel():
            continue
        if wanted.is_floating_point() or wanted.is_complex():
            gap, size = _gaps(*_widened(got, wanted))
            measured = _ratio(gap.max(), size.max()), _ratio(gap.norm(), size.norm())
            worst = max(worst[0], measured[0]), max(worst[1], measured[1])
    return worst


def excess(actual: Any, expected: Any, tolerance: Tolerance) -> float:
    """The worst error as a multiple of what the tolerance allows. Above 1 there is a mismatch."""
    if any(mismatches(actual, expected, Tolerance(atol=math.inf, strays=1.0))):
        return math.inf
    shares = [0.0]
    for got, wanted in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        wanted = _as_torch(wanted)
        if isinstance(wanted, float):
            got, wanted = torch.tensor([got, wanted], dtype=torch.float64)
        if not isinstance(wanted, torch.Tensor) or not wanted.numel():
            continue
        if wanted.is_floating_point() or wanted.is_complex():
            gap, size = _gaps(*_widened(got, wanted))
            shares.append(float((gap / _allowed(size, tolerance)).where(gap > 0, 0.0).max()))
            if not math.isinf(tolerance.relative_l2):
                floor = tolerance.atol * math.sqrt(gap.numel())
                shares.append(_ratio(gap.norm(), floor + tolerance.relative_l2 * size.norm()))
        else:
            wrong = (got.cpu() != wanted.cpu()).double().mean()
            shares.append(_ratio(wrong, torch.tensor(tolerance.strays)))
    return max(shares)


def _allowed(size: torch.Tensor, limit: Tolerance) -> torch.Tensor:
    return limit.atol + limit.rtol * size + limit.max_error * size.max()


def _outline(tree: Any) -> Any:
    """The structure, less what tells one named tuple class from its namesake."""
    if tree.is_leaf():
        return None
    is_tuple = tree.type is namedtuple or issubclass(tree.type, tuple)
    return ("tuple" if is_tuple else (tree.type, tree.context)), list(
        map(_outline, tree.children())
    )


def _sketch(result: Any) -> str:
    return repr(pytree.tree_map(lambda _: "*", result))


def _as_torch(value: Any) -> Any:
    return torch.tensor(value) if isinstance(value, numpy.ndarray) else value


def _difference(actual: Any, expected: Any, tolerance: Tolerance) -> str | None:
    if not isinstance(actual, torch.Tensor) or not isinstance(expected, torch.Tensor):
        if type(actual) is not type(expected):
            return f"is a {type(actual).__name__}, not a {type(expected).__name__}"
        if isinstance(expected, float):
            actual, expected = torch.tensor([actual, expected], dtype=torch.float64)
            return _difference(actual, expected, tolerance)
        return None if actual == expected else f"is {actual!r}, not {expected!r}"
    if actual.shape != expected.shape:
        return f"has shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    if actual.dtype != expected.dtype:
        return f"has dtype {dtype_name(actual.dtype)}, not {dtype_name(expected.dtype)}"
    if expected.numel() == 0:
        return None
    if expected.is_floating_point() or expected.is_complex():
        actual, expected = _widened(actual, expected)
        return _float_difference(actual, expected, tolerance)
    actual, expected = actual.cpu(), expected.cpu()
    wrong = actual != expected
    if int(wrong.sum()) <= tolerance.strays * wrong.numel():
        return None
    return _worst("differs", wrong, (actual.double() - expected.double()).abs(), actual, expected)


def _float_difference(actual: torch.Tensor, expected: torch.Tensor, limit: Tolerance) -> str | None:
    gap, size = _gaps(actual, expected)
    if (wrong := actual.isnan() != expected.isnan()).any():
        return _worst("differs in being NaN", wrong, size, actual, expected)
    if (wrong := (actual.isinf() | expected.isinf()) & (actual != expected)).any():
        return _worst("differs in being infinite", wrong, size, actual, expected)
    if math.isinf(limit.atol):
        return None
    allowed = _allowed(size, limit)
    if (wrong := gap > allowed).any():
        return _worst("differs", wrong, gap - allowed, actual, expected)
    beyond_floor = (gap.norm() - limit.atol * math.sqrt(gap.numel())).clamp(min=0)
    if (error := _ratio(beyond_floor, size.norm())) > limit.relative_l2:
        return f"has a relative L2 error of {error:.3g}, above {limit.relative_l2:g}"
    return None


def _widened(actual: torch.Tensor, expected: torch.Tensor) -> list[torch.Tensor]:
    """Both in float64. Large ones stay on their GPU, if it has room."""
    count = actual.numel() * (1 + actual.is_complex())
    stays = actual.is_cuda and count >= MIN_ELEMENTS_ON_GPU
    stays = stays and count * _BYTES_AN_ELEMENT <= torch.cuda.mem_get_info(actual.device)[0]
    moved = (x.detach().to(actual.device if stays else "cpu") for x in (actual, expected))
    return [(torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).double() for x in moved]


def _gaps(actual: torch.Tensor, expected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each element's difference and magnitude; both 0 where the expected value is not finite."""
    finite = expected.isfinite()
    return (actual - expected).abs().where(finite, 0.0), expected.abs().where(finite, 0.0)


def _ratio(error: torch.Tensor, scale: torch.Tensor) -> float:
    return float(error / scale) if error else 0.0


def _worst(
    verb: str,
    wrong: torch.Tensor,
    badness: torch.Tensor,
    actual: torch.Tensor,
    expected: torch.Tensor,
) -> str:
    position = int(badness.where(wrong, -1.0).argmax())
    index = tuple(map(int, numpy.unravel_index(position, tuple(wrong.shape))))
    return (
        f"{verb} in {int(wrong.sum())} of {wrong.numel()} elements; the worst, at {list(index)}, "
        f"is {_shown(actual[index])}, not {_shown(expected[index])}"
    )


def _shown(element: torch.Tensor) -> str:
    return f"{element.item():.9g}" if element.is_floating_point() else str(element.item())
