"""The type of each value in the graph, and what its nodes hold and do."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from poros_py.graph.metadata import annotate, block_of, metadata
from poros_py.graph.symbols import Dim, Sizes, evaluate
from poros_py.graph.torch_private import OpOverload, pytree, schema_of

HALF_DTYPES = (torch.float16, torch.bfloat16)
MASK_DTYPES = (torch.bool, torch.uint8)


@dataclass(frozen=True)
class TensorType:
    dtype: torch.dtype
    shape: tuple[Dim, ...]

    @property
    def is_static(self) -> bool:
        return all(isinstance(dim, int) for dim in self.shape)

    @property
    def symbols(self) -> set[sympy.Symbol]:
        return {s for dim in self.shape if not isinstance(dim, int) for s in dim.free_symbols}

    def shape_at(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(evaluate(dim, sizes) for dim in self.shape)

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}[{', '.join(map(str, self.shape))}]"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def type_of(node: Node) -> Any:
    """A `TensorType`, a list of types, or None for what is neither."""
    return metadata(node).get("type")


def tensor_types(node: Node) -> list[TensorType]:
    return [leaf for leaf in pytree.tree_leaves(type_of(node)) if isinstance(leaf, TensorType)]


def constant_of(node: Node) -> torch.Tensor | None:
    """The value of a weight. A buffer that the model writes to is not one."""
    return metadata(node).get("constant")


def add_constant(graph: Graph, value: torch.Tensor, name: str = "constant") -> Node:
    node = graph.create_node("get_attr", "constant", name=name)
    annotate(node, constant=value, type=TensorType(value.dtype, tuple(value.shape)))
    return node


def all_nodes(graph: Graph) -> Iterator[Node]:
    """The nodes of the graph and of the blocks of its branches and loops."""
    for node in graph.nodes:
        if block := block_of(node):
            yield from all_nodes(block)
        yield node


def is_random(node: Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    arguments = named_arguments(node)
    switches = [
        arguments[name]
        for name in ("train", "training", "dropout_p", "dropout")
        if name in arguments
    ]
    return all(switch or switch is None for switch in switches)


def draws_random_numbers(graph: Graph) -> bool:
    """Whether the graph draws random numbers and uses them."""
    return any(node.users and is_random(node) for node in all_nodes(graph))


def named_arguments(node: Node) -> dict[str, Any]:
    """The arguments of an ATen node by the names in its schema, defaults included."""
    assert isinstance(node.target, OpOverload)
    return {
        argument.name: node.args[position]
        if position < len(node.args)
        else node.kwargs.get(argument.name, argument.default_value)
        for position, argument in enumerate(schema_of(node.target).arguments)
    }


def put_values(node: Node, values: Mapping[Node, Any]) -> None:
    """Gives the node these numbers in place of the operands that compute them."""
    node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda x: values.get(x, x))


def remove_dead_nodes(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if node.op in ("call_function", "get_attr") and not node.users and not has_effect(node):
            graph.erase_node(node)


def has_effect(node: Node) -> bool:
    """Whether the node matters even if nothing uses its result: a write or an assertion."""
    if isinstance(node.target, OpOverload):
        schema = schema_of(node.target)
        return bool(schema.is_mutable or not schema.returns or is_random(node))
    return node.op == "call_function" and any(
        has_effect(inner)
        for operand in node.all_input_nodes
        if (block := block_of(operand))
        for inner in block.nodes
    )


def copy_graph(graph: Graph) -> Graph:
    """A copy that passes may change. Nodes keep their names; weights are shared."""
    copied = Graph()
    nodes: dict[Node, Node] = {}
    for node in graph.nodes:
        nodes[node] = copied.node_copy(node, nodes.__getitem__)
        if block := block_of(node):
            annotate(nodes[node], block=copy_graph(block))
    return copied
