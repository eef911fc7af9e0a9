"""Removes writes that nothing can observe, or that set a slice, far quicker than tracing again."""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from poros_py.graph.torch_private import OpOverload, pytree, schema_of, storage_id

aten = torch.ops.aten

DETACH = aten.detach_.default
"""It follows each `torch.tensor(...)`, and writes no value."""

_SCATTERS: dict[Any, Any] = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
}
_VIEWS = (*_SCATTERS, aten.alias.default)
_GIVE_BOOL = (
    "eq_",
    "ne_",
    "lt_",
    "le_",
    "gt_",
    "ge_",
    "less_",
    "greater_",
    "not_equal_",
    "logical_",
)
_NEVER_PROMOTE = ("copy_", "fill_", "index_", "masked_", "put_", "scatter_")


def remove_unobserved_writes(graph: Graph) -> bool:
    """Replaces every write in a graph as PyTorch traced it, or none. True if it did."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    # These may make a tensor that overlaps itself, or read the memory behind a view.
    has_strides = any("strided" in str(node.target) for node in graph.nodes)
    sharing: dict[int, list[Node]] = defaultdict(list)
    replacements, scattered = {}, []
    for node in graph.nodes:
        if node.target is DETACH:
            replacements[node] = aten.alias.default
        elif isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable:
            replacements[node] = _out_of_place(node.target)
            if replacements[node] is None or not _keeps_its_dtype(node):
                return False
            holders = sharing[storage_id(node.meta["val"])]
            if any(holder.op != "call_function" for holder in holders):
                return False
            read_later = [x for x in holders if any(position[u] > position[node] for u in x.users)]
            if not read_later:
                holders.clear()
            elif not has_strides and _sets_a_part(node, holders[0], read_later):
                scattered.append(node)
            else:
                return False
        for value in pytree.tree_leaves(node.meta.get("val")):
            if isinstance(value, torch.Tensor) and value.layout == torch.strided:
                sharing[storage_id(value)].append(node)
    for node, target in replacements.items():
        node.target = target
    for node in scattered:
        _scatter_back(node, position)
    return True


def _sets_a_part(write: Node, whole: Node, read_later: list[Node]) -> bool:
    """Whether it is `whole[1, 2:] = x`, after which only the whole and its slices are read."""
    part: Any = write.args[0]
    if part is whole or torch.Tag.inplace_view in getattr(write.target, "tags", ()):
        return False
    return all(_whole_behind(each) is whole for each in (part, *read_later))


def _whole_behind(part: Node) -> Node:
    while part.target in _VIEWS:
        part = part.all_input_nodes[0]
    return part


def _scatter_back(write: Node, position: dict[Node, int]) -> None:
    """Gives what reads the whole after the write a copy of it with the new part."""
    part: Any = write.args[0]
    updated = write
    while part.target in _VIEWS:
        whole, *where = part.args
        with write.graph.inserting_after(updated):
            if part.target in _SCATTERS:
                arguments = (whole, updated, *where)
                updated = write.graph.call_function(_SCATTERS[part.target], arguments, part.kwargs)
            else:  # Not an alias, which a later write would take for a view of this one's result.
                updated = write.graph.call_function(aten.clone.default, (updated,))
        updated.meta.update(write.meta, val=whole.meta["val"])
        position[updated], part = position[write], whole
    _read_from(updated, part, position)


def _read_from(new: Node, old: Node, position: dict[Node, int]) -> None:
    """Has what follows `new` read it in place of `old`, through views that are made again."""

    def is_read_later(node: Node) -> bool:
        return any(
            position[user] > position[new] or (user.target in _VIEWS and is_read_later(user))
            for user in node.users
        )

    old.replace_all_uses_with(new, lambda user: position[user] > position[new])
    for view in [each for each in old.users if each.target in _VIEWS and is_read_later(each)]:
        with new.graph.inserting_after(new):
            again = new.graph.node_copy(view, lambda each: new if each is old else each)
        position[again] = position[new]
        _read_from(again, view, position)


def _out_of_place(op: OpOverload) -> Any:
    schema = schema_of(op)
    name = schema.name.removeprefix("aten::")
    if not name.endswith("_") or torch.Tag.nondeterministic_seeded in op.tags:
        return None
    if name in ("resize_", "resize_as_"):
        return None  # It reads the storage, whose layout only this trace knows.
    twin_name = name.replace("__i", "__") if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(torch.ops.aten, twin_name, None)
    twin = getattr(packet, schema.overload_name or "default", None)
    if twin is None or _parameters(twin) != _parameters(op):
        return None
    return twin


def _parameters(op: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in schema_of(op).arguments]


def _keeps_its_dtype(write: Node) -> bool:
    """Whether the op gives the same dtype out of place.

    In place, the result keeps the target's dtype; out of place, it is promoted.
    """
    name, dtype = str(write.target).split(".")[1], write.meta["val"].dtype
    if name.startswith(_GIVE_BOOL):
        return bool(dtype == torch.bool)
    if name in ("cumsum_", "cumprod_"):
        return bool(dtype.is_floating_point or dtype == torch.int64)
    operands = [operand.meta.get("val") for operand in write.all_input_nodes]
    return name.startswith(_NEVER_PROMOTE) or all(
        operand.dtype in (dtype, torch.bool)
        for operand in operands
        if isinstance(operand, torch.Tensor)
    )
