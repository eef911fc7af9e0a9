"""All that a compiled model can be built again from. Its engines are only a cache of this."""

import functools
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from poros_py.graph.inputs import Input
from poros_py.graph.metadata import annotate, state_of
from poros_py.graph.signature import Signature
from poros_py.graph.types import all_nodes
from poros_py.graph.variant import Variant
from poros_py.options import Options
from poros_py.overrides import Overrides
from poros_py.report import Agreement


@dataclass(frozen=True)
class CapturedModel:
    """A model's graph variants, with the options and the overrides that they are lowered under."""

    name: str
    signature: Signature
    variants: list[Variant]
    overrides: list[Overrides]
    options: Options
    conditions: list[str]
    unused_weights: frozenset[str]
    """The names in the source's state dict that no graph reads."""
    home: torch.device
    """Where the results of a call without tensors go."""
    verified: frozenset[str] | None = None
    """The keys of the plans and kernels that were verified; None if that was not asked for."""
    agreement: list[Agreement] = field(default_factory=list)
    examples: list[torch.Tensor | Input] | None = None
    """What the user gave for each input. A file leaves it out, since it may be private data."""

    def __post_init__(self) -> None:
        for nodes in self.nodes:
            for key, node in enumerate(nodes):
                annotate(node, key=key)

    @property
    def states(self) -> list[torch.Tensor]:
        """The first value of each tensor that the model writes to."""
        found = (state_of(node) for variant in self.variants for node in variant.graph.nodes)
        return list(dict.fromkeys(each for each in found if each is not None))

    @functools.cached_property
    def nodes(self) -> list[list[Node]]:
        """Each variant's nodes. A node's key is its position."""
        return [list(all_nodes(variant.graph)) for variant in self.variants]
