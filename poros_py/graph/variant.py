"""A captured graph, with the sizes that it holds for."""

from dataclasses import dataclass

import torch
from torch.fx import Graph

from poros_py.graph.guards import Guard
from poros_py.graph.signature import Layout
from poros_py.graph.symbols import Ranges


@dataclass(frozen=True)
class Variant:
    """A graph for one way that a model behaves within the range of its inputs."""

    graph: Graph
    """Functional ATen ops, but for `copy_` at the end into the inputs and buffers it writes."""
    outputs: Layout
    ranges: Ranges
    guards: tuple[Guard, ...]
    written: tuple[torch.Tensor, ...]
    """The source model's own tensors that a call of it writes to."""
    sets_variables: bool = False
    """Whether a call of the source sets Python variables, such as a cache."""
