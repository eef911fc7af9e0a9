"""A program with its engines loaded and its weights on the device, ready to be called."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate

from poros_py.errors import PorosError
from poros_py.graph.evaluation import CONTROL_FLOW
from poros_py.graph.symbols import Sizes, Symbolic, corner, evaluate
from poros_py.graph.torch_private import storage_id
from poros_py.graph.variant import Variant
from poros_py.program import Block, Program, Value, Weight
from poros_py.runtime.engine import Engine
from poros_py.runtime.float32 import without_tf32
from poros_py.runtime.program_graphs import ProgramGraphs, can_record


class Executable:
    """Runs one graph variant by interpreting its steps. No code is generated.

    `states` holds the live copy of each tensor that the model writes to, by the `id` of the
    graph's own. A model's variants share it.
    """

    def __init__(
        self,
        program: Program,
        engines: Sequence[Engine],
        variant: Variant,
        device: torch.device,
        states: dict[int, torch.Tensor],
    ) -> None:
        self.program, self.engines, self.device = program, tuple(engines), device
        self.outputs, self.guards = variant.outputs, variant.guards
        self._weights: dict[int, torch.Tensor] = {}
        for weight in program.block.weights():
            key, held = id(weight.value), states if weight.is_state else self._weights
            if key not in held:
                with torch.inference_mode(False):  # State must be writable outside it too.
                    held[key] = weight.value.to(device, copy=weight.is_state)
            self._weights[key] = held[key]
        self._sole: tuple[Engine, list[int], list[int]] | None = None
        if step := program.sole_step():
            takes = [program.block.inputs.index(each.name) for each in step.args]
            gives = [step.results.index(each.name) for each in program.block.outputs]
            self._sole = self.engines[step.op], takes, gives
        has_graphs = device.type == "cuda" and not self._sole and can_record(program)
        self._graphs = ProgramGraphs(program, self.engines) if has_graphs else None
        self._opt = corner(variant.ranges, "opt")

    def __call__(self, inputs: Sequence[torch.Tensor], sizes: Sizes, home: torch.device) -> Any:
        """Runs on its own device. The results go to `home`, where the caller's tensors are."""
        # An engine takes inputs from any device, records no gradients and knows no autocast.
        if self._sole and home == self.device:
            engine, takes, gives = self._sole
            made = engine(sizes, *[inputs[index] for index in takes])
            return self.outputs.fill([made[index] for index in gives])
        if torch.is_autocast_enabled(self.device.type):
            with torch.autocast(self.device.type, enabled=False):
                return self(inputs, sizes, home)
        if self.program.written_inputs:
            self._refuse_aliases(inputs)
        here = [each if each.device == self.device else each.to(self.device) for each in inputs]
        with torch.no_grad():
            run = functools.partial(self._results, sizes)
            results = self._graphs(run, here, sizes == self._opt) if self._graphs else run(here)
            for index in self.program.written_inputs:
                if here[index] is not inputs[index]:
                    inputs[index].copy_(here[index])
        if home != self.device:
            moved = {id(ours): theirs for ours, theirs in zip(here, inputs, strict=True)}
            for index, result in enumerate(results):
                if isinstance(result, torch.Tensor):
                    if id(result) not in moved:
                        moved[id(result)] = result.to(home)
                        here.append(result)  # Keeps its id from being reused.
                    results[index] = moved[id(result)]
        return self.outputs.fill(results)

    def _results(self, sizes: Sizes, inputs: Sequence[torch.Tensor]) -> list[Any]:
        results = list(self._run(self.program.block, sizes, *inputs))
        if self.program.borrowed_outputs:
            self._hand_over(results)
        return results

    def _run(self, block: Block, sizes: Sizes, *inputs: Any, found: Sizes | None = None) -> Any:
        values, sizes = dict(zip(block.inputs, inputs, strict=True)), found or sizes

        def resolve(argument: Any) -> Any:
            kind = type(argument)
            if kind is Value:
                return values[argument.name]
            if kind is Weight:
                if (key := id(argument.value)) not in self._weights:
                    self._weights[key] = argument.value.to(self.device)  # See `Block.weights`.
                return self._weights[key]
            if kind is Symbolic:
                return evaluate(argument.expr, sizes)
            if kind is torch.device:
                return self.device  # The trace holds the device that it was made on.
            return functools.partial(self._run, argument, sizes) if kind is Block else argument

        for step in block.steps:
            if type(op := step.op) is int:
                made = self.engines[op](sizes, *map(resolve, step.args))
                values.update(zip(step.results, made, strict=True))
                del made
            else:
                args, kwargs = map_aggregate((step.args, step.kwargs), resolve)
                if step.without_tf32 and self.device.type == "cuda":
                    op = functools.partial(without_tf32, op)
                values[step.results[0]] = CONTROL_FLOW.get(op, op)(*args, **kwargs)
            for name in step.frees:
                del values[name]
        return map_aggregate(block.outputs, resolve)

    def _hand_over(self, results: list[Any]) -> None:
        owned = set(map(storage_id, list(self._weights.values())))
        for index in self.program.borrowed_outputs:
            if isinstance(result := results[index], torch.Tensor) and storage_id(result) in owned:
                results[index] = result.clone()

    def _refuse_aliases(self, inputs: Sequence[torch.Tensor]) -> None:
        for index in self.program.written_inputs:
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
