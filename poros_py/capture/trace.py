"""What one call of a model does, from one value of its variables."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from poros_py.capture.numbering import Numbering
from poros_py.capture.session import Key, Phase, keys_of
from poros_py.capture.variables import Variable
from poros_py.graph.metadata import block_of, state_of
from poros_py.graph.types import all_nodes, has_effect, is_random, type_of
from poros_py.graph.variant import Variant


@dataclass(frozen=True, eq=False)
class Trace:
    """A graph that also takes the tensors of `before`, and also gives those of `after`."""

    variant: Variant
    before: Phase
    after: Phase
    used: Set[Variable]
    """Those of `before` whose tensors the call looked at, if only for their shapes."""
    aliases: list[set[Key | int]]
    """Tensors of `after` that share memory, with each other or with a weight's storage."""
    written: Set[Key | int]
    """The tensors of `before`, and the storages of weights, that it writes to in place."""

    @property
    def takes(self) -> dict[Key, Node]:
        keys = keys_of(self.before)
        inputs = self.variant.graph.find_nodes(op="placeholder")
        return dict(zip(keys, inputs[len(inputs) - len(keys) :], strict=True))

    @property
    def gives(self) -> dict[Key, Node]:
        outputs: Any = self.variant.graph.output_node().args[0]
        return dict(zip(keys_of(self.after), outputs[len(self.results) :], strict=True))

    @property
    def results(self) -> tuple[Any, ...]:
        outputs: Any = self.variant.graph.output_node().args[0]
        return tuple(outputs[: len(outputs) - len(keys_of(self.after))])

    @property
    def effects(self) -> list[Node]:
        return list(filter(has_effect, self.variant.graph.nodes))

    def reads(self, kept: Set[Key]) -> set[Key]:
        """The tensors of `before` that its results, its effects or the `kept` tensors need."""
        wanted = [*self.results, *self.effects, *(n for k, n in self.gives.items() if k in kept)]
        needed = _ancestors(wanted)
        return {key for key, node in self.takes.items() if node in needed}

    def constant_variables(self) -> set[Variable]:
        """The variables of `after` that depend on no input, written buffer or random number."""
        varying = set(self.variant.graph.find_nodes(op="placeholder")) - set(self.takes.values())
        for node in self.variant.graph.nodes:
            inner = all_nodes(block) if (block := block_of(node)) else [node]
            is_source = state_of(node) is not None or any(map(is_random, inner))
            reads_values = "_like" not in str(node.target) and ".new_" not in str(node.target)
            if is_source or (reads_values and not varying.isdisjoint(_data_operands(node))):
                varying.add(node)
        return self.after.keys() - {key[0] for key, node in self.gives.items() if node in varying}

    def numbered(
        self, numbering: Numbering, known: Mapping[Key, int]
    ) -> tuple[Any, dict[Key, int]]:
        """Value numbers for what the caller sees, and for the tensors of `after`.

        A tensor of `before` has the number in `known`, or else one of its own.
        """
        inputs = {
            node: known.get(key, numbering.named(key, type_of(node)))
            for key, node in self.takes.items()
        }
        values = numbering.values(self.variant.graph, inputs)
        seen = map_arg((self.results, self.effects), values.__getitem__)
        return (self.variant.outputs, seen), {key: values[n] for key, n in self.gives.items()}


def _data_operands(node: Node) -> list[Node]:
    """The operands, less one that only lends its dtype or shape."""
    lends = any(name in str(node.target) for name in (".type_as.", ".expand_as.", ".reshape_as."))
    return node.all_input_nodes[:1] if lends else node.all_input_nodes


def _ancestors(values: Iterable[Any]) -> set[Node]:
    found: set[Node] = set()
    pending = [value for value in values if isinstance(value, Node)]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found
