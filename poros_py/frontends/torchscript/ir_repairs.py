"""Completes a parsed graph: arguments that an older PyTorch lacked, and names for its inputs."""

import collections
from typing import Any

import torch

from poros_py.frontends.torchscript.reading import schema_named
from poros_py.frontends.torchscript.torch_private import schemas_named


def add_defaults(graph: torch.Graph, node: torch.Node) -> None:
    """Gives a node that fits no schema the default of each argument that it leaves out."""
    given = node.inputsSize()
    schemas = sorted(schemas_named(node.kind()), key=lambda each: len(each.arguments))
    for schema in schemas:
        rest = schema.arguments[given:]
        if not rest or not all(each.has_default_value() and not each.is_out for each in rest):
            continue
        with graph.insert_point_guard(node):
            for argument in rest:
                node.addInput(_constant(graph, argument.default_value, argument.type))
        if schema_named(node.schema()) is not None:
            return
        while node.inputsSize() > given:
            node.removeInput(given)


def _constant(graph: Any, value: Any, script_type: Any) -> Any:
    if not isinstance(value, list):
        return graph.insertConstant(value)
    if script_type.kind() == "OptionalType":
        script_type = script_type.getElementType()
    items = [graph.insertConstant(item) for item in value]
    return (
        graph.insertNode(graph.create("prim::ListConstruct", items)).output().setType(script_type)
    )


def unique_names(names: list[str], values: list[torch.Value]) -> list[str]:
    """Names that tell the inputs apart: `%x.1` and `%x.2`, both x in a schema, are x_1 and x_2."""
    counts = collections.Counter(names)
    unique: list[str] = []
    for name, value in zip(names, values, strict=True):
        if counts[name] > 1:
            name = value.debugName().replace(".", "_")
            while name in unique or counts[name] == 1:
                name += "_"
        unique.append(name)
    return unique
