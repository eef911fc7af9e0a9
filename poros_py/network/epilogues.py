"""Keeps out of a matmul's or convolution's epilogue what TensorRT would compute wrongly there.

It fuses the pointwise layers after one into its kernel, also across reshapes and transposes. There:

- A cast to fp16 or bf16 and back gives garbage if it comes last (EPILOGUE_ENDS_IN_TWO_CASTS).
- A cast to integers rounds to the nearest (EPILOGUE_ROUNDS_TO_INTEGERS).
- A ReLU or GELU may move into the matmul, and the bias before it is lost (EPILOGUE_LOSES_BIAS).
- After a batched matmul of single rows, a scalar is misread (EPILOGUE_MISREADS_SCALAR).

The first and third get two negations, which are exact and cost no kernel. The others get a barrier.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import sympy
import torch

from poros_py.graph.symbols import corner
from poros_py.graph.types import HALF_DTYPES
from poros_py.network.records import HEAVY_LAYERS
from poros_py.network.tensor import Tensor

if TYPE_CHECKING:
    from poros_py.network.definition import Definition

_POINTWISE = ("ELEMENTWISE", "UNARY", "ACTIVATION", "PARAMETRIC_RELU", "SCALE", "SELECT", "CAST")
_VIEWS = ("SHUFFLE", "IDENTITY", "SLICE")
_MOVING = ("RELU", "GELU_ERF", "GELU_TANH", "ERF", "TANH")
"""TensorRT finds a written-out GELU by the last two."""


class Epilogues:
    """The tensors of a network that may be computed in an epilogue."""

    def __init__(self) -> None:
        self._heads: dict[str, set[str]] = {}
        """By the name of each, the kinds of layer whose epilogue that may be."""
        self._casts: set[str] = set()
        """The names of those that a cast computes."""

    def note(self, kind: str, args: Sequence[Any], result: Tensor) -> None:
        """Takes in a new layer."""
        kind, name = kind.upper().removesuffix("_ND"), result.raw.name
        operands = [x.raw.name for x in args if isinstance(x, Tensor) and self._heads_of(x)]
        if kind in HEAVY_LAYERS:
            self._heads[name] = {kind}
        elif operands and kind in (*_POINTWISE, *_VIEWS):
            self._heads[name] = set().union(*(self._heads[each] for each in operands))
            if kind == "CAST" or (kind in _VIEWS and operands[0] in self._casts):
                self._casts.add(name)

    def guarded_cast(self, x: Tensor, dtype: torch.dtype) -> Tensor | None:
        """The cast of a tensor, if a bare layer would not do."""
        if not self._heads_of(x) or not x.dtype.is_floating_point:
            return None
        if not dtype.is_floating_point:
            apart = x.materialized()
            del self._heads[apart.raw.name]
            return apart.to(dtype)
        if x.dtype in HALF_DTYPES and x.raw.name in self._casts:
            return -(-x).to(dtype)
        return None

    def guarded_operand(self, x: Tensor, function: Any) -> Tensor:
        """The operand of an activation or a unary layer, apart from the matmul before it."""
        may_move = function.name in _MOVING and "MATRIX_MULTIPLY" in self._heads_of(x)
        return operator.neg(-x) if may_move else x

    def _heads_of(self, x: Tensor) -> set[str]:
        return self._heads.get(x.raw.name, set()) if x.value is None else set()


def is_batch_of_single_rows(net: Definition, a: Tensor, b: Tensor) -> bool:
    """Whether a matmul is one at a shape with a static engine's kernels, which alone fuse."""
    if b.ndim != 3 or b.shape[0].max <= 1:
        return False
    rows, opt = sympy.sympify(a.shape[1].expr), corner(net.ranges, "opt")
    # The batch ladder pins a size at 1 too, unless the rows meet each other in the second operand.
    batches = rows.free_symbols - sympy.sympify(b.numel().expr).free_symbols
    at_a_rung = (rows.subs({**opt, batch: 1}) for batch in batches if net.ranges[batch].min <= 1)
    return 1 in net.static_values(a.shape[1]) or 1 in at_a_rung
