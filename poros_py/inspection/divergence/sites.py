"""Puts a step, and the gap between two values, in the words of the model's own framework."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from poros_py.frontends.paddle.interpreter import PaddleModule
from poros_py.frontends.source import Source
from poros_py.graph.origin import UNKNOWN, origin_of
from poros_py.inspection.describing import printable, value_text
from poros_py.inspection.divergence import measures
from poros_py.inspection.divergence.causes import attributes, is_default
from poros_py.inspection.divergence.records import Site, without_folders
from poros_py.inspection.divergence.steps import Run, Step

SourceAttributes = Mapping[str, Mapping[str, Any]]
"""The attributes of each source op, by its `Origin.call`."""

_MAX_LOOKBACK = 32
# fmt: off
_BOOKKEEPING = frozenset({
    "fix_seed", "is_test", "mkldnn_data_type", "momentum", "name", "onednn_data_type",
    "op_callstack", "op_device", "op_namescope", "op_role", "op_role_var", "origin_id",
    "persistable", "place", "seed", "stop_gradient", "struct_name", "trainable", "use_cudnn",
    "use_mkldnn", "use_onednn", "with_quant_attr",
})
# fmt: on


def source_attributes(source: Source) -> SourceAttributes:
    """The attributes of a Paddle model's ops, which their ATen ops may not show."""
    if not isinstance(source.traceable, PaddleModule):
        return {}
    return {
        str(op.position): {
            name: value
            for name, value in op.attributes.items()
            if name not in _BOOKKEEPING and value not in ([], None, "")
            if not (name.startswith("out_") and value == -1)
        }
        for op in source.traceable.program.body.walk()
    }


def site_of(step: Step, known: SourceAttributes, run: Run) -> Site:
    if step.name == "output" and step.live_operands:
        step = step.operands[0].maker
    if step.name in ("input", "output"):
        return Site(step.name, "", "")
    step = step.operands[0] if step.name == "getitem" else step.whole or step
    origin = origin_of(step.node)
    given = known.get(origin.call)
    if given is None:
        given = {k: v for k, v in attributes(step, run).items() if not is_default(step, k, v)}
    return Site(
        printable(origin.op),
        printable(str(step.node.target)),
        location_of(step),
        printable(_layer_of(step)),
        {printable(name): value_text(value) for name, value in given.items()},
    )


def location_of(step: Step) -> str:
    location = origin_of(step.node).location
    return "" if location == UNKNOWN else printable(location)


def place_of(step: Step) -> str:
    """The line without its code, and the layer."""
    line = without_folders(location_of(step)).partition(": ")[0]
    return printable(" ".join(filter(None, (_layer_of(step), line and f"at {line}"))))


def _layer_of(step: Step) -> str:
    if module := origin_of(step.node).module:
        return f"in {module}"
    if step.weight_names:
        return f"with {step.weight_names[0]}"
    for _ in range(_MAX_LOOKBACK):
        if not step.live_operands:
            break
        step = max(step.live_operands, key=lambda each: each.index)
        if step.weight_names:
            return f"after {step.weight_names[0]}"
    return ""


def gap_between(ours: Any, theirs: Any) -> tuple[str, float | None]:
    """How far apart two values are, in words and as a relative L2 error."""
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple) and ours and theirs:
        return gap_between(ours[0], theirs[0])
    if not measures.is_dense(ours) or not measures.is_dense(theirs):
        return f"A gives {value_text(ours)} and B {value_text(theirs)}", None
    if ours.shape != theirs.shape:
        return f"the shape is {list(ours.shape)} in A and {list(theirs.shape)} in B", None
    if ours.is_complex() != theirs.is_complex():
        return "one is complex and the other real", None
    x, y = measures.as_real(ours), measures.as_real(theirs)
    for kind, test in (("NaN", torch.isnan), ("infinite", torch.isinf)):
        if (test(x) != test(y)).any():
            counts = [int(test(each).sum()) for each in (x, y)]
            return (
                f"{counts[0]} of {x.numel()} elements are {kind} in A, and {counts[1]} in B",
                None,
            )
    error = measures.error(y, x)
    measured = error if math.isfinite(error) else None
    if not ours.is_floating_point() and not ours.is_complex():
        return f"{int((ours != theirs).sum())} of {x.numel()} elements differ", measured
    largest = float((x - y).nan_to_num(0, math.inf, math.inf).abs().max()) if x.numel() else 0.0
    peak = float(x.nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0.0
    relative = "" if measured is None else f"relative L2 {measured:.1e}; "
    return f"{relative}up to {largest:.2g}, in values up to {peak:.2g}", measured
