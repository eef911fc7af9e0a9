"""Runs a graph in PyTorch on the CPU, to fold constants and to look at its values."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from poros_py.graph.metadata import attribute_of, block_of
from poros_py.graph.symbols import Sizes, Symbolic, evaluate
from poros_py.graph.types import tensor_types

Block = Callable[..., Any]
Visitor = Callable[[Node, Any], None]
_CPU = torch.device("cpu")


def run_branch(condition: Any, then: Block, otherwise: Block, operands: Sequence[Any]) -> Any:
    return (then if condition else otherwise)(*operands)


def run_loop(test: Block, body: Block, carried: Sequence[Any], operands: Sequence[Any]) -> Any:
    while test(*carried, *operands):
        carried = body(*carried, *operands)
    return carried


# PyTorch's own would refuse blocks whose results alias their operands or change size.
CONTROL_FLOW: Mapping[Any, Block] = {
    torch.ops.higher_order.cond: run_branch,
    torch.ops.higher_order.while_loop: run_loop,
}


def run_node(
    node: Node,
    values: Mapping[Node, Any],
    sizes: Sizes,
    control_flow: Mapping[Any, Block] = CONTROL_FLOW,
) -> Any:
    def resolve(argument: Any) -> Any:
        if isinstance(argument, Node):
            return values[argument]
        if isinstance(argument, Symbolic):
            return evaluate(argument.expr, sizes)
        return _CPU if isinstance(argument, torch.device) else argument

    args, kwargs = map_aggregate((node.args, node.kwargs), resolve)
    if node.op == "output":
        return args[0]
    assert callable(node.target)
    return control_flow.get(node.target, node.target)(*args, **kwargs)


def run_graph(
    graph: Graph,
    inputs: Sequence[Any],
    sizes: Sizes,
    visit: Visitor,
    control_flow: Mapping[Any, Block] = CONTROL_FLOW,
    attribute: Callable[[Node], Any] = attribute_of,
) -> Any:
    """Shows `visit` each node's value. Assertions and writes to inputs and state are left out."""

    def run_block(block: Graph, *operands: Any, found: Sizes | None = None) -> Any:
        return run_graph(block, operands, found or sizes, visit, control_flow, attribute)

    values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    last_user = {operand: node for node in graph.nodes for operand in node.all_input_nodes}
    for node in graph.nodes:
        if block := block_of(node):
            values[node] = functools.partial(run_block, block)
        elif node.op == "get_attr":
            values[node] = attribute(node)
        elif node.op == "call_function" and (node.users or tensor_types(node)):
            values[node] = run_node(node, values, sizes, control_flow)
            visit(node, values[node])
        for operand in node.all_input_nodes:
            if last_user[operand] is node and node.op != "output":
                values.pop(operand, None)
    return run_node(graph.output_node(), values, sizes)
