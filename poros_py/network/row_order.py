"""A barrier before a transpose of rows that a reshape has merged from a batch of sequences.

TensorRT keeps the results of attention with length before batch, also once the two are one axis.
It undoes that as late as it can, on the first axis. If it has fused a transpose into a matmul
before or after it, another axis may be first by then (ROW_ORDER_MISPLACED).
"""

from collections.abc import Sequence
from typing import Any

import sympy

from poros_py.graph.symbols import Dim
from poros_py.graph.torch_private import pytree
from poros_py.network.tensor import Tensor


class RowOrder:
    """Which of a network's tensors may have their rows in that order."""

    def __init__(self) -> None:
        self._attended: set[str] = set()
        """The names of the tensors that come from a softmax."""
        self._lengths: set[Dim] = set()
        """The numbers of queries that those had."""
        self._merged: set[Dim] = set()
        """The numbers of rows that reshapes have made from several sequences."""

    def note(self, kind: str, args: Sequence[Any], result: Tensor) -> None:
        """Takes in a new layer."""
        if kind in ("softmax", "attention") and result.ndim > 2:
            self._attended.add(result.raw.name)
            if not (length := result.shape[-2]).is_always(1):
                self._lengths.add(length.expr)
        elif self._attended and any(map(self._is_attended, pytree.tree_leaves(list(args)))):
            self._attended.add(result.raw.name)
            if kind == "shuffle" and self._merges(args[0], result):
                self._merged.add(result.shape[_long_axes(result)[0]].expr)

    def transposable(self, x: Tensor, order: Sequence[int]) -> Tensor:
        """The operand of a transpose, behind a barrier if its rows would be misplaced."""
        axes = _long_axes(x)
        if not self._is_attended(x) or not axes or not x.dtype.is_floating_point:
            return x
        moves_rows = next(axis for axis in order if axis in axes) != axes[0]
        return x.materialized() if moves_rows and x.shape[axes[0]].expr in self._merged else x

    def second_operand(self, x: Tensor) -> Tensor:
        """The same for a matmul's second operand, which TensorRT may transpose by itself."""
        return self.transposable(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])

    def _is_attended(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.value is None and x.raw.name in self._attended

    def _merges(self, x: Tensor, shuffled: Tensor) -> bool:
        before, after = ([each.shape[axis] for axis in _long_axes(each)] for each in (x, shuffled))
        if len(after) < 2 or any(after[0].is_always(size) for size in before):
            return False
        batches = (sympy.cancel(sympy.sympify(after[0].expr) / n) for n in self._lengths)
        return any(batch.is_integer and batch != 1 for batch in batches)


def _long_axes(x: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(x.shape) if not size.is_always(1)]
