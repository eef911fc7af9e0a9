"""A captured model with other values for its named weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from poros_py.capture.captured_model import CapturedModel
from poros_py.errors import PorosError
from poros_py.graph.types import TensorType, all_nodes, copy_graph


def with_weights(
    captured: CapturedModel, weights: Mapping[str, Any], states: Mapping[int, torch.Tensor]
) -> CapturedModel:
    """A copy with the new values. `states` has the present values of what the model writes to."""
    graphs = [copy_graph(variant.graph) for variant in captured.variants]
    nodes = [node for graph in graphs for node in all_nodes(graph) if node.op == "get_attr"]
    _refuse_unknown(
        weights, {name for node in nodes for name in node.meta.get("names", ())}, captured
    )
    replacements: dict[int, torch.Tensor] = {}
    for node in nodes:
        kind = "state" if "state" in node.meta else "constant"
        if (old := node.meta.get(kind)) is None:
            continue
        if id(old) not in replacements:
            given = {name: weights[name] for name in node.meta.get("names", ()) if name in weights}
            new = _checked(given, node.meta["type"]) if given else states.get(id(old), old)
            replacements[id(old)] = new if new is old else new.detach().to("cpu", copy=True)
        node.meta[kind] = replacements[id(old)]
    variants = [
        dataclasses.replace(variant, graph=graph)
        for variant, graph in zip(captured.variants, graphs, strict=True)
    ]
    verified = None if captured.verified is None else frozenset[str]()
    return dataclasses.replace(captured, variants=variants, verified=verified, agreement=[])


def _refuse_unknown(weights: Any, used: set[str], captured: CapturedModel) -> None:
    if not isinstance(weights, Mapping):
        raise PorosError(f"the weights are a {type(weights).__name__}; give a state dict")
    if unknown := [name for name in weights if name not in used | captured.unused_weights]:
        fix = f"use its own names, such as {min(used)!r}" if used else "compile it again"
        raise PorosError(f"{captured.name} has no weights named {unknown[:5]}; {fix}")


def _checked(given: Mapping[str, Any], expected: TensorType) -> torch.Tensor:
    values = {name: torch.as_tensor(value) for name, value in given.items()}
    first, *others = values.values()
    for name, value in values.items():
        if (found := TensorType(value.dtype, tuple(value.shape))) != expected:
            raise PorosError(f"{name} is {found}, not {expected}; for other shapes, compile again")
    if not all(other is first or other.cpu().equal(first.cpu()) for other in others):
        raise PorosError(f"{' and '.join(values)} were compiled as one weight; give them one value")
    return first
