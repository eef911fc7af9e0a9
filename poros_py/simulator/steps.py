"""What runs: blocks of steps, where a step is a layer, a loop or a conditional."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Protocol

import torch
from torch import Tensor

from poros_py.errors import first_line
from poros_py.network.records import DYNAMIC, Layer, mismatch
from poros_py.simulator.layers import EVALUATORS, Fault

Values = dict[str, Tensor]


class Step(Protocol):
    @property
    def reads(self) -> Sequence[str]: ...

    @property
    def writes(self) -> Sequence[str]: ...

    def run(self, values: Values) -> Sequence[Tensor]: ...


def tensors_read(*layers: Layer, slots: slice = slice(None)) -> list[str]:
    return [name for layer in layers for name in layer.inputs[slots] if name is not None]


def _operand(layer: Layer, slot: int, values: Values) -> Tensor:
    name = layer.inputs[slot] if slot < len(layer.inputs) else None
    if name is None:
        raise layer.error(f"input {slot} is not set")
    return values[name]


def _checked(layer: Layer, result: Tensor, slot: int = 0) -> Tensor:
    if difference := mismatch(result, layer.shapes[slot], layer.dtypes[slot]):
        raise layer.error(f"the result is {difference}")
    return result


class Block:
    """Steps in order. Each value is dropped after its last use."""

    def __init__(self, steps: list[Step], results: list[str]) -> None:
        self.steps = steps
        self.results = results
        written = {name for step in steps for name in step.writes}
        read = [name for step in steps for name in step.reads]
        self.reads = [name for name in dict.fromkeys(read + results) if name not in written]
        last_use = {
            name: index for index, step in enumerate(steps) for name in (*step.writes, *step.reads)
        }
        self._expired: list[list[str]] = [[] for _ in steps]
        for name in last_use.keys() - set(results):
            self._expired[last_use[name]].append(name)

    def run(self, outer: Values) -> Values:
        values = {name: outer[name] for name in self.reads}
        for step, expired in zip(self.steps, self._expired, strict=True):
            values.update(zip(step.writes, step.run(values), strict=True))
            for name in expired:
                del values[name]
        return values


@dataclass(frozen=True)
class Evaluation:
    layer: Layer

    @property
    def reads(self) -> Sequence[str]:
        return tensors_read(self.layer)

    @property
    def writes(self) -> Sequence[str]:
        return self.layer.outputs

    def run(self, values: Values) -> Sequence[Tensor]:
        layer = self.layer
        if layer.type not in EVALUATORS:
            raise layer.error("the simulator does not know this type of layer; run it on a GPU")
        operands = [None if name is None else values[name] for name in layer.inputs]
        try:
            results = EVALUATORS[layer.type](layer, *operands)
        except (Fault, RuntimeError, IndexError) as error:  # The last two are PyTorch's refusals.
            raise layer.error(first_line(error)) from error
        return [_checked(layer, result, slot) for slot, result in enumerate(results)]


@dataclass(frozen=True)
class Conditional:
    """Runs only the branch that is taken."""

    condition: Layer
    outputs: list[Layer]
    branches: list[Block]  # In the order of an output layer's inputs: true, then false.

    @property
    def reads(self) -> Sequence[str]:
        captured = [name for branch in self.branches for name in branch.reads]
        return tensors_read(self.condition) + captured

    @property
    def writes(self) -> Sequence[str]:
        return [layer.outputs[0] for layer in self.outputs]

    def run(self, values: Values) -> Sequence[Tensor]:
        taken = 0 if _operand(self.condition, 0, values) else 1
        results = self.branches[taken].run(values)
        return [_checked(layer, _operand(layer, taken, results)) for layer in self.outputs]


@dataclass(frozen=True)
class Loop:
    limits: dict[str, Layer]  # By kind: COUNT, WHILE.
    recurrences: list[Layer]
    iterators: list[Layer]
    outputs: list[Layer]
    test: Block  # Computes the WHILE limit.
    body: Block  # Computes the recurrences' next values and the values to concatenate.

    @property
    def reads(self) -> Sequence[str]:
        entries = self.recurrences + self.iterators
        counts = [layer for kind, layer in self.limits.items() if kind == "COUNT"]
        own = {layer.outputs[0] for layer in entries}
        return [
            *tensors_read(*entries, *counts, slots=slice(1)),
            *tensors_read(*self.outputs, slots=slice(1, 2)),
            *(name for name in self.test.reads + self.body.reads if name not in own),
        ]

    @property
    def writes(self) -> Sequence[str]:
        return [layer.outputs[0] for layer in self.outputs]

    def run(self, values: Values) -> Sequence[Tensor]:
        state = {name: values[name] for name in self.reads}
        state |= {layer.outputs[0]: _operand(layer, 0, values) for layer in self.recurrences}
        scans: dict[Layer, list[Tensor]] = {
            layer: [] for layer in self.outputs if layer["kind"] != "LAST_VALUE"
        }
        counted = self.limits.get("COUNT")
        for trip in range(int(_operand(counted, 0, values))) if counted else count():
            if "WHILE" in self.limits:
                tested = self._run_trip(self.test, state, trip)
                if not _operand(self.limits["WHILE"], 0, tested):
                    break
            results = self._run_trip(self.body, state, trip)
            for layer, scan in scans.items():
                scan.append(_operand(layer, 0, results))
            state |= {layer.outputs[0]: _recur(layer, state, results) for layer in self.recurrences}
        return [
            _checked(layer, _concatenate(layer, scans[layer], int(_operand(layer, 1, values))))
            if layer in scans
            else _checked(layer, _operand(layer, 0, state))
            for layer in self.outputs
        ]

    def _run_trip(self, block: Block, state: Values, trip: int) -> Values:
        used = [layer for layer in self.iterators if layer.outputs[0] in block.reads]
        return block.run(state | {layer.outputs[0]: _iterate(layer, state, trip) for layer in used})


def _iterate(layer: Layer, state: Values, trip: int) -> Tensor:
    sequence = _operand(layer, 0, state)
    length = sequence.shape[layer["axis"]]
    if trip >= length:
        raise layer.error(f"the loop runs past the end of an axis of {length}")
    return _checked(layer, sequence.select(layer["axis"], -1 - trip if layer["reverse"] else trip))


def _recur(layer: Layer, state: Values, results: Values) -> Tensor:
    before, after = state[layer.outputs[0]], _operand(layer, 1, results)
    if before.shape != after.shape:
        raise layer.error(f"the shape changes from {list(before.shape)} to {list(after.shape)}")
    return _checked(layer, after)


def _concatenate(layer: Layer, scan: list[Tensor], length: int) -> Tensor:
    axis, dtype, reverse = layer["axis"], layer.dtypes[0], layer["kind"] == "REVERSE"
    if length < len(scan) or (reverse and length > len(scan)):
        raise layer.error(f"the length is {length} but the loop ran {len(scan)} times")
    shape = list(scan[0].shape if scan else layer.input_shapes[0] or ())
    if DYNAMIC in shape:
        raise layer.error("the simulator cannot size a dynamic output of a loop that never ran")
    # TensorRT leaves the elements past the last trip undefined, so make them conspicuous.
    unwritten = torch.nan if dtype.is_floating_point else 111
    result = torch.full([length, *shape], unwritten).to(dtype)
    if scan:
        result[: len(scan)] = torch.stack(scan[::-1] if reverse else scan)
    return result.movedim(0, axis)
