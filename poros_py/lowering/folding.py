"""Computes, at compile time, what does not depend on the inputs."""

import math
import operator
from typing import Any

import torch
from torch.fx import Node

from poros_py.graph.evaluation import run_node
from poros_py.graph.symbols import Symbolic
from poros_py.graph.torch_private import OpOverload, pytree
from poros_py.graph.types import (
    TensorType,
    add_constant,
    constant_of,
    has_effect,
    tensor_types,
    type_of,
)
from poros_py.network.quantized import is_quantized_weight

aten = torch.ops.aten

_FILLED = (
    *(aten.new_zeros.default, aten.new_ones.default, aten.new_full.default),
    *(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default),
)
MAX_GROWTH = 2**20
"""Elements by which a result may exceed its operands: a broadcast is cheaper left to the engine."""
MAX_EVALUATED = 2**27


def fold(node: Node) -> bool:
    """Replaces the node by a constant, if it is one."""
    types = tensor_types(node)
    if not types or not all(each.is_static for each in types):
        return False
    if not isinstance(node.target, OpOverload) and node.target is not operator.getitem:
        return False
    volume = sum(math.prod(each.shape) for each in types)
    if volume == 0 and isinstance(type_of(node), TensorType):
        return _replace(node, torch.empty(types[0].shape, dtype=types[0].dtype))
    values: dict[Node, Any] = {operand: constant_of(operand) for operand in node.all_input_nodes}
    held = sum(value.numel() for value in values.values() if value is not None)
    if volume > MAX_GROWTH + held:
        return False
    # These read no value of their operand. A mask that is built on one folds whole.
    if node.target in _FILLED and all(user.op == "call_function" for user in node.users):
        like: Any = node.args[0]
        values[like] = torch.empty(types[0].shape, dtype=type_of(like).dtype)
    if any(value is None for value in values.values()) or not _is_pure(node):
        return False
    try:
        return _replace(node, run_node(node, values, {}))
    except (RuntimeError, IndexError):
        return False  # No CPU kernel, or a fault that the call should raise as the model's does.


def value_of(node: Node) -> torch.Tensor | None:
    """The node's value, if it depends on no input and only `MAX_GROWTH` kept it from folding."""
    needed, waiting = {node}, [node]
    while waiting:
        if constant_of(each := waiting.pop()) is None:
            if not isinstance(each.target, OpOverload) or not _is_pure(each):
                return None
            type = type_of(each)
            if not isinstance(type, TensorType) or not type.is_static:
                return None
            if math.prod(type.shape) > MAX_EVALUATED:
                return None
            waiting += set(each.all_input_nodes) - needed
            needed.update(each.all_input_nodes)
    values: dict[Node, Any] = {}
    try:
        for each in sorted(needed):
            known = constant_of(each)
            values[each] = run_node(each, values, {}) if known is None else known
    except (RuntimeError, IndexError):
        return None
    result: torch.Tensor = values[node]
    return result


def widens_quantized_weight(node: Node) -> bool:
    """Whether folding the node would store an 8-bit weight in a wider dtype."""
    weights = [each for each in map(constant_of, node.all_input_nodes) if each is not None]
    size = max((each.numel() for each in weights if is_quantized_weight(each)), default=0)
    return size > 0 and any(
        each.is_static and each.dtype.itemsize > 1 and math.prod(each.shape) >= size
        for each in tensor_types(node)
    )


def _is_pure(node: Node) -> bool:
    arguments = pytree.tree_leaves((node.args, node.kwargs))
    is_built_in = getattr(node.target, "namespace", "") in ("aten", "prims")
    return is_built_in and not has_effect(node) and Symbolic not in map(type, arguments)


def _replace(node: Node, value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        with node.graph.inserting_before(node):
            plain = value.resolve_conj().resolve_neg()  # An engine reads memory, not these flags.
            node.replace_all_uses_with(add_constant(node.graph, plain, node.name))
    else:
        for user in list(node.users):
            _replace(user, value[user.args[1]])
    node.graph.erase_node(node)
    return True
