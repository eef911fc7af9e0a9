"""All that a compiled model can be built again from. Its engines are only a cache of this."""

from dataclasses import dataclass, field

import torch

from poros_py.assembly.assembler import Overrides
from poros_py.graph.inputs import Input
from poros_py.graph.signature import Signature
from poros_py.graph.variant import Variant
from poros_py.options import Options
from poros_py.report import Agreement


@dataclass(frozen=True)
class Recipe:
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
