"""`run_bounded`: the op of a lowered graph that runs a block whose sizes depend on data."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy

from poros_py.graph.types import TensorType

Source = tuple[sympy.Symbol, int, int, int, int]
"""A size, the operand and the axis that it is read from, and its least and greatest value."""


def run_bounded(
    lowered: Callable[..., Any],
    captured: Callable[..., Any],
    operands: Sequence[Any],
    *,
    sources: Sequence[Source],
    types: Sequence[TensorType | None],
    known: Sequence[tuple[sympy.Symbol, int]],
) -> Any:
    """Runs the lowered block if the operands fit its types and ranges, else the captured ops.

    `known` holds the sizes of the model's inputs that the types or the block need.
    """
    sizes = dict(known)
    for symbol, position, axis, low, high in sources:
        shape = operands[position].shape
        if len(shape) <= axis or not low <= shape[axis] <= high:
            return captured(*operands)
        sizes[symbol] = shape[axis]
    for operand, type in zip(operands, types, strict=True):
        if type is not None and operand.shape != type.shape_at(sizes):
            return captured(*operands)
    return lowered(*operands, found=sizes)
