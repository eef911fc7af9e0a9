"""Computes in the engine a selection that the model only returns, such as `boxes[scores > 0.5]`.

TensorRT-RTX cannot build a size that depends on data. So the engine gives the picked rows first,
padded to the mask's size, and their count. The host waits once for each mask, and cuts.
"""

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from poros_py.graph.metadata import Place, annotate, key_of, reason_of
from poros_py.graph.origin import origin_of
from poros_py.graph.types import TensorType, remove_dead_nodes, tensor_types, type_of
from poros_py.lowering.legalizer import Legalizer
from poros_py.network.translation import BY_DATA

aten = torch.ops.aten

MAX_POSITIONS, MAX_ELEMENTS = 2**16, 2**22
"""In the mask and in the padded result. The engine's work grows with them, not with the count."""


def convert_returned_selections(graph: Graph, legalizer: Legalizer) -> None:
    """Only for static shapes: a selection mixes rows, which would cost the engine its ladder."""
    if legalizer.ranges:
        return
    found: dict[Node, tuple[Node, Node] | None] = {}
    for node in [each for each in graph.nodes if isinstance(type_of(each), TensorType)]:
        maker = node.all_input_nodes[0] if node.target is operator.getitem else node
        if not reason_of(maker).endswith(BY_DATA) or not _is_only_returned(maker):
            continue
        if not (selection := _selection(maker, node)):
            continue
        mask, axis, function, operands = selection
        count, shape = math.prod(type_of(mask).shape), type_of(node).shape
        padded = TensorType(type_of(node).dtype, (*shape[:axis], count, *shape[axis + 1 :]))
        if not 0 < count <= MAX_POSITIONS or not 0 < math.prod(padded.shape) <= MAX_ELEMENTS:
            continue
        if mask not in found:
            types = TensorType(torch.int64, (count,)), TensorType(torch.int64, ())
            made = _converted(node, legalizer, _positions, (mask,), *types)
            found[mask] = made and (made[0], _on_host(node, aten.item.default, None, made[1]))
        if not (picks := found[mask]):
            continue
        if made := _converted(node, legalizer, function, (picks[0], *operands), padded):
            cut = (made[0], axis, 0, picks[1])
            node.replace_all_uses_with(
                _on_host(node, aten.narrow_copy.default, type_of(node), *cut)
            )
    if found:
        remove_dead_nodes(graph)


def _is_only_returned(node: Node) -> bool:
    """Whether nothing reads it but the output, and assertions on its size."""
    return all(
        user.op == "output"
        or ((user.target is operator.getitem or not tensor_types(user)) and _is_only_returned(user))
        for user in node.users
    )


def _selection(node: Node, result: Node) -> tuple[Node, int, Any, tuple[Any, ...]] | None:
    """The mask, the result's axis of picks, and what makes the result from their positions."""
    operands = node.all_input_nodes
    if not all(isinstance(x, TensorType) and x.is_static for x in map(type_of, operands)):
        return None
    if node.target in (aten.nonzero.default, aten.argwhere.default):
        return operands[0], 0, _coordinates, (list(type_of(operands[0]).shape),)
    if node.target in (aten.nonzero_numpy.default, aten.where.default):
        return (
            operands[0],
            0,
            _coordinate,
            (list(type_of(operands[0]).shape) or [1], result.args[1]),
        )
    if node.target is aten.masked_select.default:
        if type_of(operands[0]).shape == type_of(operands[-1]).shape:
            return operands[-1], 0, _rows, (operands[0], 0, len(type_of(operands[0]).shape))
    elif node.target is aten.index.Tensor:
        indices: Any = node.args[1]
        (axis, mask), *others = ((n, x) for n, x in enumerate(indices) if x is not None)
        if not others and type_of(mask).dtype == torch.bool and type_of(mask).shape:
            return mask, axis, _rows, (operands[0], axis, len(type_of(mask).shape))
    return None


def _positions(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The flat positions of the picks, padded with the last position, and their count."""
    counts = (mask != 0).flatten().cumsum(0)
    positions = torch.searchsorted(counts, torch.arange(len(counts)), right=True)
    return positions.clamp(max=len(counts) - 1), counts[-1]


def _coordinates(positions: Tensor, shape: list[int]) -> Tensor:
    return torch.stack([_coordinate(positions, shape, axis) for axis in range(len(shape))], 1)


def _coordinate(positions: Tensor, shape: list[int], axis: int) -> Tensor:
    return positions // math.prod(shape[axis + 1 :]) % shape[axis]


def _rows(positions: Tensor, x: Tensor, axis: int, rank: int) -> Tensor:
    flat = x.reshape(*x.shape[:axis], len(positions), *x.shape[axis + rank :])
    return flat.index_select(axis, positions)


def _converted(
    like: Node, legalizer: Legalizer, function: Any, args: tuple[Any, ...], *types: TensorType
) -> Any:
    """The nodes of the function's results, ahead of `like`. None unless all of it converts."""
    stand_ins = [_on_host(like, function, type) for type in types]
    for each in stand_ins:
        annotate(each, place=Place.ENGINE)
    holder = _on_host(like, tuple, None, stand_ins)
    results = holder.args[0] if legalizer.replace(stand_ins, function, args) else None
    for each in (holder, *stand_ins):
        like.graph.erase_node(each)
    return results


def _on_host(like: Node, op: Any, type: TensorType | None, *args: Any) -> Node:
    with like.graph.inserting_before(like):
        node = like.graph.call_function(op, args)
    annotate(node, type=type, place=Place.HOST, key=key_of(like), origin=origin_of(like))
    return node
