"""Removes the in-place ops that nothing can observe, far quicker than tracing again."""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from poros_py.graph.torch_private import OpOverload, pytree, schema_of, storage_id


def remove_unobserved_writes(graph: Graph) -> bool:
    """Works on a graph as PyTorch traced it. True if no write is left; else changes nothing."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    sharing: dict[int, list[Node]] = defaultdict(list)
    replacements = {}
    for node in graph.nodes:
        if isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable:
            replacements[node] = _out_of_place(node.target)
            if replacements[node] is None or not _is_unobserved(node, sharing, position):
                return False
            sharing[storage_id(node.meta["val"])].clear()
        for value in pytree.tree_leaves(node.meta.get("val")):
            if isinstance(value, torch.Tensor) and value.layout == torch.strided:
                sharing[storage_id(value)].append(node)
    for node, target in replacements.items():
        node.target = target
    return True


def _out_of_place(op: OpOverload) -> Any:
    schema = schema_of(op)
    name = schema.name.removeprefix("aten::")
    if not name.endswith("_") or torch.Tag.nondeterministic_seeded in op.tags:
        return None
    if name in ("resize_", "resize_as_"):
        return None  # It reads the storage, whose layout only this trace knows.
    packet = getattr(torch.ops.aten, name.removesuffix("_"), None)
    twin = getattr(packet, schema.overload_name or "default", None)
    if twin is None or _parameters(twin) != _parameters(op):
        return None
    return twin


def _parameters(op: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in schema_of(op).arguments]


def _is_unobserved(write: Node, sharing: dict[int, list[Node]], position: dict[Node, int]) -> bool:
    """Whether the memory is the graph's own, and is read from here on only through the result."""
    result = write.meta["val"]
    holders = sharing[storage_id(result)]
    if any(holder.op != "call_function" for holder in holders):
        return False
    if any(position[user] > position[write] for holder in holders for user in holder.users):
        return False
    # In place, the result keeps the target's dtype; out of place, it is promoted.
    operands = [operand.meta.get("val") for operand in write.all_input_nodes]
    return torch.Tag.pointwise not in write.target.tags or all(  # type: ignore[union-attr]
        operand.dtype in (result.dtype, torch.bool)
        for operand in operands
        if isinstance(operand, torch.Tensor)
    )
