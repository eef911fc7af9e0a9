"""Compares two results. It shares no code with the verification that it checks."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

TOLERANCE = 1e-3


def tensors_in(result: Any) -> dict[str, torch.Tensor]:
    leaves = pytree.tree_leaves_with_path(result)
    return {pytree.keystr(path): x for path, x in leaves if isinstance(x, torch.Tensor)}


def difference(actual: Any, expected: Any, tolerance: float = TOLERANCE) -> str:
    """How the first output that differs does so; empty if none does.

    A float may be off by `tolerance` times its own size plus its tensor's usual size, which leaves
    out masks' huge values. Integers must be equal.
    """
    ours, theirs = tensors_in(actual), tensors_in(expected)
    if type(actual) is not type(expected) or ours.keys() != theirs.keys():
        kinds = type(actual).__name__, type(expected).__name__
        return f"it gives {kinds[0]} {list(ours)}, not {kinds[1]} {list(theirs)}"
    for path, wanted in theirs.items():
        rtol = atol = 0.0
        if wanted.is_floating_point() or wanted.is_complex():
            ordinary = wanted[(wanted.abs() < 1e4) & (wanted != 0)].abs()
            rtol, atol = tolerance, tolerance * float(ordinary.mean().nan_to_num())
        try:
            torch.testing.assert_close(ours[path], wanted, rtol=rtol, atol=atol)
        except AssertionError as error:
            return f"output{path}: {' '.join(str(error).split())}"
    return ""
