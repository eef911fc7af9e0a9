"""One compiled graph, with the sizes that it serves."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from poros_py.errors import PorosError
from poros_py.graph.guards import Guard
from poros_py.graph.signature import Layout
from poros_py.graph.symbols import Sizes
from poros_py.graph.torch_private import storage_id
from poros_py.runtime.engine import Engine
from poros_py.runtime.schedule import Schedule, SoleEngine


@dataclass(frozen=True)
class Route:
    schedule: Schedule
    outputs: Layout
    guards: tuple[Guard, ...]
    device: torch.device
    engines: tuple[Engine, ...]
    written_inputs: tuple[int, ...]
    borrowed_outputs: tuple[int, ...]
    """Results that no engine made, which may be, or be views of, the compiled model's weights."""
    owned_storages: tuple[torch.Tensor, ...]

    @functools.cached_property
    def _sole_engine(self) -> SoleEngine | None:
        return self.schedule.sole_engine()

    def __call__(self, inputs: Sequence[torch.Tensor], sizes: Sizes, home: torch.device) -> Any:
        """Runs on the route's device. The results go to `home`, where the caller's tensors are."""
        # An engine takes inputs from any device, and records no gradients.
        if self._sole_engine and home == self.device:
            return self.outputs.fill(self._sole_engine(sizes, inputs))
        if self.written_inputs:
            self._refuse_aliases(inputs)
        here = [each if each.device == self.device else each.to(self.device) for each in inputs]
        with torch.no_grad():
            results = list(self.schedule(sizes, *here))
            for index in self.written_inputs:
                if here[index] is not inputs[index]:
                    inputs[index].copy_(here[index])
            if self.borrowed_outputs:
                self._hand_over(results)
        if home != self.device:
            moved = {id(ours): theirs for ours, theirs in zip(here, inputs, strict=True)}
            for index, result in enumerate(results):
                if isinstance(result, torch.Tensor):
                    if id(result) not in moved:
                        moved[id(result)] = result.to(home)
                        here.append(result)  # Keeps its id from being reused.
                    results[index] = moved[id(result)]
        return self.outputs.fill(results)

    def _hand_over(self, results: list[Any]) -> None:
        owned = set(map(storage_id, self.owned_storages))
        for index in self.borrowed_outputs:
            if isinstance(result := results[index], torch.Tensor) and storage_id(result) in owned:
                results[index] = result.clone()

    def _refuse_aliases(self, inputs: Sequence[torch.Tensor]) -> None:
        for index in self.written_inputs:
            for other, tensor in enumerate(inputs):
                if other != index and _overlap(inputs[index], tensor):
                    raise PorosError(
                        f"the model writes to input {index}, which shares memory with input "
                        f"{other}; it was compiled for separate tensors, so pass a clone"
                    )


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    def end(tensor: torch.Tensor) -> int:
        reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (reach + 1) * tensor.element_size()

    if first.device != second.device or not first.numel() or not second.numel():
        return False
    return first.data_ptr() < end(second) and second.data_ptr() < end(first)
