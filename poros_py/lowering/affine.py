"""Folds the batch norms, scales and shifts after a convolution into its weights."""

from typing import Any

import torch
from torch.fx import Graph, Node

from poros_py.graph.types import (
    HALF_DTYPES,
    add_constant,
    constant_of,
    named_arguments,
    remove_dead_nodes,
    type_of,
)
from poros_py.lowering.precision import HALF_PRECISIONS
from poros_py.lowering.rewrites.matching import is_ours

aten = torch.ops.aten
_CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution, aten._convolution)
_NORMS = (aten.batch_norm.default, aten._native_batch_norm_legit_no_training.default)
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
Affine = tuple[Any, Any]
"""A scale and a shift in float64, each for all channels or for each."""


def fold_affine(graph: Graph, precision: str | None) -> None:
    """Folds scales and shifts into the convolutions before them.

    Not in true float32, where rounding the weights again would be the largest error left.
    """
    for node in list(graph.nodes):
        if getattr(node.target, "overloadpacket", None) in _CONVOLUTIONS and is_ours(node):
            is_half = type_of(node).dtype in HALF_DTYPES
            if precision != "fp32" and (precision or is_half):
                _fold(node, HALF_PRECISIONS.get(precision))
    remove_dead_nodes(graph)


def _fold(conv: Node, half: torch.dtype | None) -> None:
    """Folds what follows one convolution into its weights.

    `half` is the dtype that float32 weights are going to be cast to.
    """
    given = named_arguments(conv)
    kernel, bias = constant_of(given["weight"]), _value(given["bias"], 0.0)
    if kernel is None or bias is None or given.get("transposed"):
        return
    if len(type_of(conv).shape) != kernel.ndim:
        return
    last, scale, shift = conv, torch.ones(len(kernel), dtype=torch.float64), bias
    while (step := _step_after(last)) is not None:
        last, (factor, offset) = step
        scale, shift = scale * factor, shift * factor + offset
    if last is conv:
        return
    folded = kernel * scale.float().reshape(-1, *[1] * (kernel.ndim - 1))
    weights = [folded.to(kernel.dtype), (shift + torch.zeros_like(scale)).to(kernel.dtype)]
    limits = torch.finfo(half if half and kernel.dtype == torch.float32 else kernel.dtype)
    typical = folded.norm() / folded.numel() ** 0.5
    is_finite = all(end.isfinite() for each in weights for end in each.aminmax())
    if typical >= limits.smallest_normal and is_finite:
        with conv.graph.inserting_before(conv):
            given["weight"], given["bias"] = (add_constant(conv.graph, each) for each in weights)
        conv.args, conv.kwargs = tuple(given.values()), {}
        last.replace_all_uses_with(conv)


def _step_after(x: Node) -> tuple[Node, Affine] | None:
    """The only use of `x`, if that scales and shifts its channels by constants."""
    if len(x.users) != 1 or not is_ours(user := next(iter(x.users))):
        return None
    result = user
    if isinstance(type_of(user), list):
        result = next(iter(user.users))
        if len(user.users) > 1 or result.args[1] != 0:
            return None
    if type_of(result) != type_of(x):
        return None
    read = _of_norm if user.target in _NORMS else _of_arithmetic
    affine = read(user, x) if user.target in (*_NORMS, *_ARITHMETIC) else None
    return None if affine is None else (result, affine)


def _of_norm(norm: Node, x: Node) -> Affine | None:
    given = named_arguments(norm)
    mean, variance = _value(given["running_mean"]), _value(given["running_var"])
    weight, bias = _value(given["weight"], 1.0), _value(given["bias"], 0.0)
    if given.get("training") or any(each is None for each in (mean, variance, weight, bias)):
        return None
    scale = weight / (variance + given["eps"]).sqrt()
    return scale, bias - mean * scale


def _of_arithmetic(node: Node, x: Node) -> Affine | None:
    first, second = node.args[:2]
    commutes = node.target in (aten.add.Tensor, aten.mul.Tensor)
    other = _value(second if first is x else first if commutes else None)
    if other is None or named_arguments(node).get("alpha", 1) != 1:
        return None
    shape = [1] * (len(type_of(x).shape) - other.ndim) + list(other.shape)
    if other.numel() != shape[1]:
        return None
    other = other.flatten()
    if node.target in (aten.add.Tensor, aten.sub.Tensor):
        return 1.0, other if commutes else -other
    return other if commutes else 1 / other, 0.0


def _value(operand: Any, default: float | None = None) -> Any:
    """The operand's value in float64, or None if it is not a constant."""
    value = default if operand is None else operand
    value = constant_of(value) if isinstance(value, Node) else value
    is_known = isinstance(value, torch.Tensor | int | float)
    return torch.as_tensor(value, dtype=torch.float64) if is_known else None
