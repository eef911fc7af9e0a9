"""Padding for the reductions of a few elements, which TensorRT would unroll.

It unrolls them into slices, which a later reduction misreads (UNROLLED_REDUCTION_MISREADS). And a
chain such as Sinkhorn's iteration stalls the builder (BUILDER_IS_EXPONENTIAL).
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch

from poros_py.graph.symbols import corner, evaluate
from poros_py.network.binding import Reduction
from poros_py.network.size import Size

if TYPE_CHECKING:
    from poros_py.network.definition import Definition
    from poros_py.network.tensor import Tensor

MAX_UNROLLED = 6
_PADDED_LENGTH = 8


def needs_padding(net: Definition, count: Size) -> bool:
    """Whether a reduction of `count` elements must not be unrolled."""
    if count.max <= MAX_UNROLLED:
        return True
    # A pinned or warm shape gets the kernels of a static engine.
    return not isinstance(count.expr, int) and any(
        1 < evaluate(count.expr, sizes) <= MAX_UNROLLED
        for sizes in (corner(net.ranges, "opt"), *net.pinned)
        if count.expr.free_symbols <= sizes.keys()
    )


def padded(x: Tensor, axis: int, operation: Any) -> Tensor:
    """The tensor, lengthened on the axis by a value that leaves the reduction's result as it is."""
    size, fill = x.shape[axis], _identity(operation, x.dtype)
    after = [_PADDED_LENGTH - size.min, *[0] * (x.ndim - axis - 1)]
    return x.net.pad(x, [0] * len(after), after, fill=fill)


def _identity(operation: Any, dtype: torch.dtype) -> float:
    if operation in (Reduction.SUM, Reduction.PROD):
        return int(operation == Reduction.PROD)
    if dtype.is_floating_point:
        return -math.inf if operation == Reduction.MAX else math.inf
    return torch.iinfo(dtype).min if operation == Reduction.MAX else torch.iinfo(dtype).max
