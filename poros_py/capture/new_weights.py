"""A captured model with other values for its named weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from poros_py.capture.captured_model import CapturedModel
from poros_py.errors import PorosError
from poros_py.graph.metadata import annotate, attribute_of, make_state, names_of, state_of
from poros_py.graph.types import TensorType, all_nodes, copy_graph, type_of


def with_weights(captured: CapturedModel, weights: Mapping[str, Any]) -> CapturedModel:
    """A copy with the new values. It shares the tensors that get none."""
    graphs = [copy_graph(variant.graph) for variant in captured.variants]
    nodes = [node for graph in graphs for node in all_nodes(graph) if names_of(node)]
    _refuse_unknown(weights, {name for node in nodes for name in names_of(node)}, captured)
    replacements: dict[int, torch.Tensor] = {}
    for node in nodes:
        if given := {name: weights[name] for name in names_of(node) if name in weights}:
            if (key := id(attribute_of(node))) not in replacements:
                replacements[key] = _checked(given, type_of(node)).detach().to("cpu", copy=True)
            is_state = state_of(node) is not None
            annotate(node, constant=replacements[key])
            if is_state:
                make_state(node)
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
