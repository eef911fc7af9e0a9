"""One graph's steps in order: engines, PyTorch ops, branches and loops. No code is generated."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx.node import map_aggregate

from poros_py.graph.symbols import Sizes, Symbolic, evaluate
from poros_py.graph.torch_private import true_float32
from poros_py.runtime.engine import Engine

SoleEngine = Callable[[Sizes, Sequence[Any]], list[Any]]


@dataclass(frozen=True)
class Value:
    """Stands in a step's arguments for the input or result of this name."""

    name: str


def without_tf32(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with true_float32():
        return op(*args, **kwargs)


@dataclass
class Step:
    call: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[str, ...]
    """An engine has one for each output; any other step has one."""
    frees: list[str] = field(default_factory=list)


@dataclass
class Schedule:
    inputs: tuple[str, ...]
    steps: list[Step]
    outputs: Any

    def __post_init__(self) -> None:
        needed = set(_names(self.outputs))
        for step in reversed(self.steps):
            touched = {*_names((step.args, step.kwargs)), *step.results}
            step.frees = sorted(touched - needed)
            needed |= touched

    def sole_engine(self) -> SoleEngine | None:
        """The same call with no steps to interpret, where one engine does all of it."""
        if len(self.steps) != 1 or type((step := self.steps[0]).call) is not Engine:
            return None
        if any(type(each) is not Value for each in (*step.args, *self.outputs)):
            return None
        if any(each.name not in step.results for each in self.outputs):
            return None
        takes = [self.inputs.index(each.name) for each in step.args]
        gives = [step.results.index(each.name) for each in self.outputs]

        def call(sizes: Sizes, inputs: Sequence[Any]) -> list[Any]:
            results = step.call(sizes, *[inputs[index] for index in takes])
            return [results[index] for index in gives]

        return call

    def __call__(self, sizes: Sizes, *inputs: Any) -> Any:
        values = dict(zip(self.inputs, inputs, strict=True))

        def resolve(argument: Any) -> Any:
            kind = type(argument)
            if kind is Value:
                return values[argument.name]
            if kind is Symbolic:
                return evaluate(argument.expr, sizes)
            return functools.partial(argument, sizes) if kind is Schedule else argument

        for step in self.steps:
            if type(step.call) is Engine:
                values.update(
                    zip(step.results, step.call(sizes, *map(resolve, step.args)), strict=True)
                )
            else:
                args, kwargs = map_aggregate((step.args, step.kwargs), resolve)
                values[step.results[0]] = step.call(*args, **kwargs)
            for name in step.frees:
                del values[name]
        return map_aggregate(self.outputs, resolve)


def _names(arguments: Any) -> Sequence[str]:
    leaves: list[Any] = []
    map_aggregate(arguments, leaves.append)
    return [leaf.name for leaf in leaves if type(leaf) is Value]
