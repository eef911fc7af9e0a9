"""Folds a batch norm into the convolution before it, while the weights are still exact."""

from typing import Any

import torch
from torch.fx import Graph, Node

from poros_py.graph.placement import Place, place_of
from poros_py.graph.types import add_constant, constant_of, named_arguments, remove_dead_nodes
from poros_py.network.registry import is_built_in

aten = torch.ops.aten

_CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution)


def fold_batch_norms(graph: Graph) -> None:
    for norm in graph.find_nodes(op="call_function", target=aten.batch_norm.default):
        conv = norm.args[0]
        is_convolution = getattr(conv.target, "overloadpacket", None) in _CONVOLUTIONS
        if is_convolution and len(conv.users) == 1 and _is_ours(conv) and _is_ours(norm):
            _fold(conv, norm)
    remove_dead_nodes(graph)


def _is_ours(node: Node) -> bool:
    weights = node.all_input_nodes[1:]
    constant = all(constant_of(weight) is not None for weight in weights)
    return constant and place_of(node) is Place.ENGINE and is_built_in(node.target)


def _fold(conv: Node, norm: Node) -> None:
    given, statistics = named_arguments(conv), named_arguments(norm)
    kernel = constant_of(given["weight"])
    assert kernel is not None
    is_batched = len(conv.meta["type"].shape) == kernel.ndim
    if given.get("transposed") or statistics["training"] or not is_batched:
        return

    def value(operand: Any, default: float = 0.0) -> Any:
        return default if operand is None else operand.meta["constant"].double()

    deviation = (value(statistics["running_var"]) + statistics["eps"]).sqrt()
    scale = value(statistics["weight"], 1.0) / deviation
    shift = (value(given["bias"]) - value(statistics["running_mean"])) * scale
    weights = [
        (kernel * scale.reshape(-1, *[1] * (kernel.ndim - 1))).to(kernel.dtype),
        (shift + value(statistics["bias"])).to(kernel.dtype),
    ]
    if all(weight.isfinite().all() for weight in weights):
        with conv.graph.inserting_before(conv):
            given["weight"], given["bias"] = (add_constant(conv.graph, each) for each in weights)
        conv.args, conv.kwargs = tuple(given.values()), {}
        norm.replace_all_uses_with(conv)
