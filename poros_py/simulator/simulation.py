"""The simulator's entry point."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from poros_py.errors import PorosError
from poros_py.network.reading import read_inputs, read_layers, read_outputs
from poros_py.network.records import Layer, NetworkRecord, mismatch
from poros_py.network.weight_parts import WeightParts
from poros_py.simulator.schedule import schedule


class Simulation:
    """A strongly typed TensorRT network, read into plain data and callable on CPU tensors.

    `weights` maps a constant layer's index in the network to its value, which is shared, not
    copied. Constants missing from it are read back from their layers.
    """

    def __init__(self, network: Any, weights: Mapping[int, torch.Tensor]) -> None:
        if isinstance(network, NetworkRecord):
            if network.why_not_simulated:
                raise PorosError(network.why_not_simulated)
            self.layers, outputs = network.layers, network.outputs
            self._inputs = [each for each in network.inputs if each.name not in network.bound]
            bound = [_constant(name, parts) for name, parts in network.bound.items()]
        else:
            self.layers, self._inputs = read_layers(network, weights), read_inputs(network)
            outputs, bound = read_outputs(network), []
        self._block = schedule(
            [*self.layers, *bound], [x.name for x in self._inputs], list(outputs)
        )

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if len(inputs) != len(self._inputs):
            raise PorosError(f"the network takes {len(self._inputs)} inputs, not {len(inputs)}")
        values = {}
        for declared, value in zip(self._inputs, inputs, strict=True):
            if difference := mismatch(value, declared.shape, declared.dtype):
                raise PorosError(f"input {declared.name!r} is {difference}")
            values[declared.name] = value
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
            values = self._block.run(values)
            return [
                values[name].clone(memory_format=torch.contiguous_format)
                for name in self._block.results
            ]


def _constant(name: str, parts: WeightParts) -> Layer:
    """A layer that computes the parts each time that they are read, so that they are not held."""
    shapes, dtypes = (parts.shape,), (torch.float32,)
    return Layer(name, "", "WEIGHT_PARTS", {"parts": parts}, (), (), (name,), shapes, dtypes, {})
