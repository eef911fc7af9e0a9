"""Says how a dtype fails a value."""

from typing import Any

import torch

from poros_py.graph.types import dtype_name
from poros_py.inspection.divergence.measures import as_real, is_dense


def why_rounding_hurts(exact: Any, rounded: Any, dtype: torch.dtype | None) -> str:
    """Why an op gave `rounded` in `dtype`, and not `exact`."""
    if is_dense(exact) and is_dense(rounded) and dtype is not None and exact.numel():
        if not dtype.is_floating_point:
            return "rounding its operands changes the outcome of near ties"
        limits, name = torch.finfo(dtype), dtype_name(dtype)
        peak = float(as_real(exact).nan_to_num(0, 0, 0).abs().max())
        if peak > limits.max:
            return f"overflow: its values reach {peak:.3g}, and {name} ends at {limits.max:.5g}"
        if 0 < peak < limits.smallest_normal:
            return (
                f"underflow: its values are at most {peak:.3g}, and {name} loses digits "
                f"below {limits.smallest_normal:.3g}"
            )
        if (exact.isfinite() & ~rounded.isfinite()).any():
            return f"an operand overflows or vanishes in {name}, so the result is not finite"
    return "it magnifies the rounding of its operands, as a difference of nearly equal numbers does"
