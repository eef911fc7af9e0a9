"""How far a compiled model may be from its source, and the precision that "auto" starts from."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from poros_py.capture.captured_model import CapturedModel
from poros_py.graph.origin import origin_of
from poros_py.graph.types import draws_random_numbers, tensor_types
from poros_py.overrides import Overrides
from poros_py.verification.comparison import Tolerance, excess

TOLERANCES = {
    "exact": Tolerance(),
    "fp32": Tolerance(atol=1e-6, max_error=1e-3, relative_l2=2e-4, strays=1e-4),
    "tf32": Tolerance(atol=1e-4, max_error=5e-2, relative_l2=2e-2, strays=2e-2),
    "fp16": Tolerance(atol=1e-4, max_error=1e-1, relative_l2=2e-2, strays=2e-2),
    "bf16": Tolerance(atol=1e-3, max_error=3e-1, relative_l2=1e-1, strays=1e-1),
}
ANY_VALUES = Tolerance(atol=math.inf, strays=1.0)
AUTO_TOLERANCE = 1e-2
_QUANTIZES = re.compile(
    r"(pd_op|aten|quantized_decomposed)[.:]+_?(\w+_)?(quantize_|fake_quant|fused_moving_avg_obs)"
)


def coarsest_precision(captured: CapturedModel, index: int = 0) -> str:
    """The precision to judge a variant by: the option, unless its own dtypes are coarser."""
    own, asked = own_precision(captured.nodes[index]), captured.options.precision
    for name in ("bf16", "fp16"):
        if name in (own, "fp16" if asked == "auto" else asked):
            return name
    return own if own == "exact" else asked or own


def own_precision(nodes: Sequence[Node]) -> str:
    """The coarsest that the source itself computes in."""
    if _quantizes_activations(nodes):
        return "bf16"  # It has 8 bits too: a value that rounds the other way changes all after it.
    dtypes = {x.dtype for node in nodes for x in tensor_types(node)}
    has_floats = any(each.is_floating_point or each.is_complex for each in dtypes)
    return _own_half(nodes) or ("fp32" if has_floats else "exact")


def _own_half(nodes: Sequence[Node]) -> str | None:
    dtypes = {each.dtype for node in nodes for each in tensor_types(node)}
    return "bf16" if torch.bfloat16 in dtypes else "fp16" if torch.float16 in dtypes else None


def _quantizes_activations(nodes: Sequence[Node]) -> bool:
    """Whether an op rounds values that depend on the inputs. Rounded weights are exact."""
    computed: set[Node] = set()
    for node in nodes:
        if node.op == "placeholder" or not computed.isdisjoint(node.all_input_nodes):
            computed.add(node)
    return any(_QUANTIZES.match(origin_of(node).op) for node in computed)


def tolerance_of(
    captured: CapturedModel, index: int, tolerances: Mapping[str, Tolerance] = TOLERANCES
) -> Tolerance:
    """The variant's: the one that the user set, or else that of its precision in the table."""
    own, bound = own_precision(captured.nodes[index]), captured.options.tolerance
    if captured.options.precision == "auto" and bound is None and tolerances is TOLERANCES:
        bound = max(AUTO_TOLERANCE, TOLERANCES[own].relative_l2)
    if bound is None:
        return tolerances[coarsest_precision(captured, index)]
    return tolerances[own] if own == "exact" else _bounded(bound, TOLERANCES[own].atol)


def _bounded(bound: float, floor: float) -> Tolerance:
    return Tolerance(0.0, min(floor, bound / 200), 5 * bound, relative_l2=bound, strays=bound)


def first_tolerance(captured: CapturedModel, index: int, final: Tolerance) -> Tolerance:
    """The one to try for. "auto" allows no absolute error, which would hide an underflow."""
    narrows = captured.options.precision == "auto" and not _own_half(captured.nodes[index])
    return dataclasses.replace(final, atol=0.0) if narrows else final


def least_bound(actual: Any, expected: Any, start: float = 1e-6) -> float:
    """A round `tolerance` from `start` on that the result meets with room to spare, or else 1."""
    bounds = (float(f"{digit}e{power}") for power in range(-12, 0) for digit in (1, 2, 5))
    floor = TOLERANCES["fp32"].atol
    met = (x for x in bounds if x >= start and excess(actual, expected, _bounded(x, floor)) <= 0.5)
    return next(met, 1.0)


def loosest_of(captured: CapturedModel, index: int) -> Tolerance:
    """What a result may always be off by, on values other than the user's own."""
    if captured.options.precision == "auto" or captured.options.tolerance is not None:
        return TOLERANCES[own_precision(captured.nodes[index])]
    return TOLERANCES[coarsest_precision(captured, index)]


def first_overrides(captured: CapturedModel, index: int) -> Overrides:
    """The variant's overrides, with a precision to start from if that is "auto"."""
    overrides = captured.overrides[index]
    if captured.options.precision != "auto" or overrides.precision is not None:
        return overrides
    is_random = draws_random_numbers(captured.variants[index].graph)  # Its values go unverified.
    precision = _own_half(captured.nodes[index]) or ("fp32" if is_random else "fp16")
    return dataclasses.replace(overrides, precision=precision)
