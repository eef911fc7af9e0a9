"""Imports exported programs of one model, whose graphs share one copy of its weights."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node

from poros_py.errors import PorosError
from poros_py.frontends.source import Source
from poros_py.graph.importing import Importer
from poros_py.graph.metadata import annotate, attribute_of, block_of, make_state, names_of
from poros_py.graph.torch_private import storage_id
from poros_py.graph.types import TensorType, add_constant, all_nodes
from poros_py.graph.variant import Variant


class Weights:
    """The copies of a source's tensors that its graphs hold, and their names in the source."""

    def __init__(self, source: Source) -> None:
        self._model = source.name
        self._copies: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}
        self._names: dict[Any, list[str]] = defaultdict(list)
        for name, weight in source.weights.items():
            if torch.nn.parameter.is_lazy(weight):
                raise PorosError(f"{name} of {source.name} is not initialized; call the model once")
            if isinstance(weight, torch.Tensor):
                self._names[_memory_of(weight)].append(name)

    def names(self, weight: torch.Tensor) -> list[str]:
        return self._names.get(_memory_of(weight), [])

    def imported(
        self, program: ExportedProgram, importer: Importer, inputs: Sequence[TensorType]
    ) -> tuple[Graph, tuple[torch.Tensor, ...]]:
        """The program as our graph, and the source's tensors that it writes to."""
        signature = program.graph_signature
        targets = [
            None if spec.kind == OutputKind.USER_OUTPUT else spec.target
            for spec in signature.output_specs
        ]
        weights = {**program.state_dict, **program.constants}
        graph = Graph()
        operands: dict[Any, Node] = {}
        used: dict[str, torch.Tensor] = {}
        types = iter(inputs)
        for spec, traced in zip(signature.input_specs, program.graph.nodes, strict=False):
            if spec.kind == InputKind.USER_INPUT:
                node = operands[spec.arg.name] = graph.placeholder(spec.arg.name)
                annotate(node, type=next(types))
                continue
            weight = weights.get(spec.target or "")
            if not isinstance(weight, torch.Tensor):
                raise PorosError(
                    f"{self._model} prints or uses a custom class ({spec.arg.name}), "
                    "which cannot be compiled; take that out of its forward"
                )
            if is_used := bool(traced.users or spec.target in targets):
                used[str(spec.target)] = weight
            copy = self._copy(weight) if is_used else weight
            node = operands[spec.target] = add_constant(graph, copy, spec.arg.name)
            annotate(node, names=self.names(weight))
            if spec.target in targets:
                make_state(node)
        written = {name: weight for name, weight in used.items() if name in targets}
        self._refuse_overlaps(written, used)
        results = importer.copy(program.graph_module, list(operands.values()), graph)
        pairs = list(zip(targets, results, strict=True))
        for target, value in pairs:
            if target is not None:
                graph.call_function(torch.ops.aten.copy_.default, (operands[target], value))
        graph.output(tuple(value for target, value in pairs if target is None))
        return graph, tuple(written.values())

    def unused(self, variants: Sequence[Variant]) -> frozenset[str]:
        """The names of the weights that share no memory with one that a graph reads."""
        nodes = [node for each in variants for node in all_nodes(each.graph)]
        used = {name for node in nodes for name in names_of(node)}
        held = {id(attribute_of(x)) for x in nodes if x.op == "get_attr" and not block_of(x)}
        read = {memory[0] for memory, (_, copy) in self._copies.items() if id(copy) in held}
        idle = (names for (storage, *_), names in self._names.items() if storage not in read)
        return frozenset(name for names in idle for name in names) - used

    def _copy(self, weight: torch.Tensor) -> torch.Tensor:
        if (memory := _memory_of(weight)) not in self._copies:
            self._copies[memory] = weight, weight.detach().to("cpu", copy=True)
        return self._copies[memory][1]

    def _refuse_overlaps(
        self, written: dict[str, torch.Tensor], used: dict[str, torch.Tensor]
    ) -> None:
        for name, tensor in written.items():
            for other in used.keys() - {name}:
                if _overlap(tensor, used[other]):
                    known = (*self.names(tensor), f"a tensor of shape {list(tensor.shape)}")
                    raise PorosError(
                        f"{self._model} writes to {known[0]}, and also keeps another view of that "
                        "memory; take the view inside forward, or give it a clone of its own"
                    )


def _memory_of(weight: torch.Tensor) -> tuple[Any, ...]:
    if weight.layout != torch.strided:
        return (id(weight),)
    place = storage_id(weight), weight.storage_offset(), weight.shape, weight.stride()
    return *place, weight.dtype, weight.is_conj(), weight.is_neg()


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether some byte belongs to both."""
    if _memory_of(first)[0] != _memory_of(second)[0]:
        return False
    marks = torch.zeros(first.untyped_storage().nbytes(), dtype=torch.bool, device="cpu")

    def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
        width = tensor.element_size()
        strides = [step * width for step in tensor.stride()]
        offset = int(tensor.storage_offset()) * width
        return marks.as_strided((*tensor.shape, width), (*strides, 1), offset)

    bytes_of(first).fill_(True)
    return bool(bytes_of(second).any())
