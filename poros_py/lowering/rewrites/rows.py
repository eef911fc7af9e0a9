"""A classifier reads one token, so the work on the others after the last attention is unused."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from poros_py.graph.types import named_arguments, type_of
from poros_py.lowering.rewrites.matching import Rewriter, is_half, is_ours, shape_of

aten = torch.ops.aten
_POINTWISE = (
    *(aten.add.Tensor, aten.mul.Tensor, aten.gelu.default, aten.relu.default, aten.silu.default),
    *(aten.alias.default, aten.clone.default),
)


def unused_rows(rewriter: Rewriter, node: Node) -> bool:
    """Takes the row first, and then does the ops that treat each row alone."""
    if node.target is not aten.select.int:
        return False
    x, dim, index = named_arguments(node).values()
    shape = shape_of(x)
    if not isinstance(index, int) or dim % len(shape) == len(shape) - 1:
        return False
    region = _region(node, shape[:-1])
    if not any(each.target is aten.linear.default and is_half(each) for each in region):
        return False
    operands = {x: None for each in region for x in each.all_input_nodes if x not in region}
    rowed = [each for each in operands if len(shape_of(each)) == len(shape)]

    def on_one_row(*tensors: Tensor) -> Tensor:
        values: dict[Node, Any] = dict(zip(operands, tensors, strict=True))
        values.update({each: values[each].select(dim % len(shape), index) for each in rowed})
        for each in region:
            args, kwargs = torch.fx.node.map_arg((each.args, each.kwargs), values.__getitem__)
            values[each] = each.target(*args, **kwargs)  # type: ignore[operator]
        return values[x]  # type: ignore[no-any-return]

    return rewriter.replace(node, on_one_row, *operands)


def _region(select: Node, rows: tuple[Any, ...]) -> list[Node]:
    """In order, the ops on each row alone whose results lead only to the selection."""
    inside, frontier = {select}, set(select.all_input_nodes)
    while frontier:
        frontier.remove(node := max(frontier))
        if inside.issuperset(node.users) and _treats_rows_alone(node, rows):
            inside.add(node)
            frontier.update(node.all_input_nodes)
    return sorted(inside - {select})


def _treats_rows_alone(node: Node, rows: tuple[Any, ...]) -> bool:
    if not is_ours(node) or isinstance(type_of(node), list) or shape_of(node)[:-1] != rows:
        return False
    operands = node.all_input_nodes
    if node.target is aten.linear.default:
        return len(rows) > 1 and all(len(shape_of(each)) <= 2 for each in operands[1:])
    if node.target is aten.layer_norm.default:
        return len(named_arguments(node)["normalized_shape"]) == 1
    is_cast = node.target is aten._to_copy.default
    shapes = map(shape_of, operands)
    return (is_cast or node.target in _POINTWISE) and all(
        len(s) <= 1 or s[:-1] == rows for s in shapes
    )
