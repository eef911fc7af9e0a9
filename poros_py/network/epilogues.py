"""Keeps out of a matmul's or convolution's epilogue what TensorRT would compute wrongly there.

It fuses the pointwise layers after one into its kernel, also across reshapes and transposes. There:

- A cast to fp16 or bf16 and back gives garbage if it comes last (EPILOGUE_ENDS_IN_TWO_CASTS).
- A ReLU or GELU that is multiplied moves into the matmul, whose bias is lost (EPILOGUE_LOSES_BIAS).
- A cast to integers rounds to the nearest (EPILOGUE_ROUNDS_TO_INTEGERS).
- After a batched matmul of single rows, a scalar is misread (EPILOGUE_MISREADS_SCALAR).

The first two get two negations, which are exact and cost no kernel. The others get a barrier.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch

from poros_py.graph.symbols import Ranges, Sizes, corner
from poros_py.graph.types import HALF_DTYPES
from poros_py.network.binding import Elementwise
from poros_py.network.tensor import Tensor

_CONVOLUTIONS = ("convolution_nd", "deconvolution_nd")
_POINTWISE = ("elementwise", "unary", "activation", "parametric_relu", "scale_nd", "cast")
_VIEWS = ("shuffle", "identity", "slice")
_MOVING = ("RELU", "GELU_ERF", "GELU_TANH")


class _Stage(NamedTuple):
    """Where in an epilogue a tensor is."""

    matmul_dtype: torch.dtype | None
    """None after a convolution."""
    is_cast: bool = False
    may_move: bool = False
    """Whether it is an activation that TensorRT's matmul has built in."""


class Epilogues:
    """The tensors of a network that may be computed in an epilogue."""

    def __init__(self) -> None:
        self._stages: dict[str, _Stage] = {}

    def note(self, kind: str, args: Sequence[Any], result: Tensor) -> None:
        """Takes in a new layer."""
        before = [stage for x in args if (stage := self._stage_of(x))]
        if kind == "matrix_multiply":
            stage = _Stage(result.dtype)
        elif kind in _CONVOLUTIONS:
            stage = _Stage(None)
        elif before and kind in _VIEWS:
            stage = before[0]
        elif before and kind in _POINTWISE:
            dtype = next(filter(None, (each.matmul_dtype for each in before)), None)
            may_move = kind == "activation" and args[1].name in _MOVING and dtype is not None
            stage = _Stage(dtype, kind == "cast", may_move)
        else:
            return
        self._stages[result.raw.name] = stage

    def guarded_cast(self, x: Tensor, dtype: torch.dtype) -> Tensor | None:
        """The cast of a tensor, if a bare layer would not do."""
        if not (stage := self._stage_of(x)) or not x.dtype.is_floating_point:
            return None
        if not dtype.is_floating_point:
            return x.materialized().to(dtype)
        return -(-x).to(dtype) if x.dtype in HALF_DTYPES and stage.is_cast else None

    def guarded_operand(self, x: Tensor, operation: Any) -> Tensor:
        """The operand of a pointwise layer, kept apart from it if a bias could be lost."""
        if not (stage := self._stage_of(x)):
            return x
        if operation.name in ("ERF", "TANH"):  # A written-out GELU, which moves in float32 alone.
            is_at_risk = stage.matmul_dtype == torch.float32
        else:
            is_at_risk = stage.may_move and isinstance(operation, Elementwise)
        return operator.neg(-x) if is_at_risk else x

    def _stage_of(self, x: Any) -> _Stage | None:
        return self._stages.get(x.raw.name) if isinstance(x, Tensor) and x.value is None else None


def is_batch_of_single_rows(a: Tensor, b: Tensor, ranges: Ranges, pinned: Sequence[Sizes]) -> bool:
    """Whether a matmul is one at a shape with a static engine's kernels, which alone fuse."""
    if b.ndim != 3 or b.shape[0].max <= 1:
        return False
    rows, opt = sympy.sympify(a.shape[1].expr), corner(ranges, "opt")
    # The batch ladder pins a size at 1 too, unless the rows meet each other in the second operand.
    batches = rows.free_symbols - sympy.sympify(b.numel().expr).free_symbols
    rungs = [{**opt, batch: 1} for batch in batches if ranges[batch].min <= 1]
    return any(rows.subs(sizes) == 1 for sizes in (opt, *pinned, *rungs))
