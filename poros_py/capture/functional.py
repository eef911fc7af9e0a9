"""Takes the in-place ops out of an exported program, where that needs no second trace."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from poros_py.capture.torch_private import is_vmap_call
from poros_py.graph.in_place import remove_unobserved_writes
from poros_py.graph.torch_private import OpOverload, schema_of, storage_id

aten = torch.ops.aten

_SCOPES = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
_NORMS = (aten.batch_norm.default, aten.instance_norm.default, aten.native_batch_norm.default)
_DROPOUTS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
_DROPOUTS += tuple(getattr(aten, f"{each.__name__}_") for each in _DROPOUTS)


def made_functional(program: ExportedProgram) -> bool:
    """Takes the writes out of the program, in place. False if it must be traced again instead."""
    modules = [each for each in program.graph_module.modules() if isinstance(each, GraphModule)]
    nodes = [node for module in modules for node in module.graph.nodes]
    if any(map(is_vmap_call, nodes)) or _reveal_aliases(nodes) or any(map(_needs_retracing, nodes)):
        return False
    return all(remove_unobserved_writes(module.graph) for module in modules)


def _needs_retracing(node: Node) -> bool:
    """Whether only a second trace makes the node functional.

    A scope holds a graph of its own; a norm in training writes, though its schema denies it.
    """
    return bool(updated_statistics(node)) or getattr(node.target, "__name__", "") in _SCOPES


def updated_statistics(node: Node) -> tuple[Any, ...]:
    """The running mean and variance, if the node is a norm in training."""
    is_training = node.target in _NORMS and node.args[3] is not None and node.args[5]
    return node.args[3:5] if is_training else ()


def _reveal_aliases(nodes: list[Node]) -> bool:
    """Turns idle dropouts into aliases, and says whether one of them is then written to.

    A dropout that drops nothing returns its operand, but is traced as a copy of it.
    """
    shared: set[int] = set()
    is_written = False
    for node in nodes:
        if not isinstance(node.target, OpOverload):
            continue
        if node.target.overloadpacket in _DROPOUTS and not all(node.args[1:]):
            node.target, node.args = aten.alias.default, node.args[:1]
            shared.update(storage_id(each.meta["val"]) for each in (node, *node.all_input_nodes))
        elif schema_of(node.target).is_mutable:
            operands = [each.meta.get("val") for each in node.all_input_nodes[:1]]
            tensors = [each for each in operands if isinstance(each, torch.Tensor)]
            is_written |= not shared.isdisjoint(map(storage_id, tensors))
    return is_written
