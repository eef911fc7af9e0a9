"""Runs a Paddle program as PyTorch calls, on real tensors or under `torch.export`."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from poros_py.errors import PorosError, first_line
from poros_py.frontends.control_flow import branch, loop
from poros_py.frontends.paddle.arrays import Listed, require
from poros_py.frontends.paddle.carrying import Captured, Carrier
from poros_py.frontends.paddle.program import OMITTED, Block, Op, Program
from poros_py.frontends.paddle.registry import FOLDS, RULES, NotFoldable, rule_name
from poros_py.frontends.paddle.values import (
    MAX_KNOWN_ELEMENTS,
    MAX_UNROLLED_STEPS,
    Known,
    Value,
    as_tensors,
)
from poros_py.frontends.source import DeclaredInput
from poros_py.graph.origin import coming_from
from poros_py.graph.torch_private import is_recording

_CONTROL_FLOW = ("pd_op.if", "pd_op.while")
_LAYERS_SHOWN = 3
_BY_DATA = "an axis or a size that it needs depends on a tensor's values; make that a constant"

Scope = dict[int, Value]


class PaddleModule(torch.nn.Module):
    """Takes the program's inputs by position or by name. Its weights are buffers."""

    def __init__(self, program: Program, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.training = False
        self.program = program
        self.constants: Scope = {OMITTED: None}
        self.buffer_names: dict[int, str] = {}
        for value, parameter in program.parameters.items():
            weight = weights[parameter.name]
            if weight.dtype in (torch.int32, torch.int64) and weight.numel() <= MAX_KNOWN_ELEMENTS:
                items = weight.flatten().tolist()
                self.constants[value] = Known.of(items, weight.shape, weight.dtype)
            else:
                spelled = "".join(c if c.isascii() and c.isalnum() else "_" for c in parameter.name)
                self.buffer_names[value] = f"p{value}_{spelled}"
                self.register_buffer(self.buffer_names[value], weight)

    def weights_by_saved_name(self) -> dict[str, Tensor]:
        names = self.buffer_names.items()
        return {self.program.parameters[value].name: getattr(self, name) for value, name in names}

    def forward(self, /, *args: Tensor, **kwargs: Tensor) -> Tensor | tuple[Tensor, ...]:
        names = [declared.name for declared in self.program.inputs]
        if len(args) > len(names) or sorted(kwargs) != sorted(names[len(args) :]):
            raise PorosError(
                f"{self.program.file} takes the inputs {names}, and got {len(args)} by position "
                f"and {list(kwargs)} by name; give each one once"
            )
        inputs = [*args, *(kwargs[name] for name in names[len(args) :])]
        for declared, given in zip(self.program.inputs, inputs, strict=True):
            _check_input(self.program.file, declared, given)
        weights = {value: getattr(self, name) for value, name in self.buffer_names.items()}
        device = next((t.device for t in (*inputs, *weights.values())), torch.device("cpu"))
        runner = _Runner(self.program, device)
        outputs = runner.tensors(runner.block(self.program.body, self.constants | weights, inputs))
        return outputs[0] if len(outputs) == 1 else outputs


def _check_input(file: str, declared: DeclaredInput, given: object) -> None:
    dims = declared.shape or ()
    if not isinstance(given, Tensor):
        found = f"a {type(given).__name__}"
    elif (given.dtype, given.dim()) != (declared.dtype, len(dims)) or any(
        fixed is not None and size != fixed for size, fixed in zip(given.shape, dims, strict=True)
    ):
        found = f"{given.dtype} {list(given.shape)}"
    else:
        return
    raise PorosError(
        f"{file} takes {declared.name} as {declared.dtype} {list(dims)}, not {found}; "
        "pass that, or save the model with None for each size that varies"
    )


def refuse_unknown_ops(program: Program) -> None:
    layers: dict[str, dict[str, None]] = defaultdict(dict)
    for op in program.body.walk():
        if op.name not in _CONTROL_FLOW and rule_name(op.name) not in RULES:
            layers[op.name][op.layer] = None
    if not layers:
        return
    listed = []
    for name, (*places,) in layers.items():
        more = f" and {len(places) - _LAYERS_SHOWN} more" if len(places) > _LAYERS_SHOWN else ""
        listed.append(f"{name} (at {', '.join(places[:_LAYERS_SHOWN])}{more})")
    raise PorosError(
        f"{program.file} has ops with no rule: {', '.join(listed)}; "
        "add a rule for each with @poros.paddle_rule"
    )


class _OpError(PorosError):
    """Names its op already, so the ops around it pass it on."""


@dataclass(frozen=True)
class _Runner:
    program: Program
    device: torch.device

    @property
    def file(self) -> str:
        return self.program.file

    def tensors(self, values: Sequence[Value]) -> tuple[Tensor, ...]:
        tensors = tuple(as_tensors(value, self.device) for value in values)
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            raise PorosError(f"{self.file} returns something that is no tensor; return tensors")
        return tensors

    def block(
        self, block: Block, outer: Scope, arguments: Sequence[Value], also: Sequence[int] = ()
    ) -> list[Value]:
        """Returns the block's results, and then the values of the ids in `also`."""
        scope = outer | dict(zip(block.arguments, arguments, strict=True))
        returned = (*block.results, *also)
        last_reader = {value: op for op in block.ops for value in op.reads if value not in returned}
        for op in block.ops:
            try:
                with coming_from(op.name, op.layer, str(op.position)):
                    self.op(op, scope)
            except (_OpError, torch.OutOfMemoryError):
                raise
            except Exception as error:  # A rule is any PyTorch code, and a file can ask anything.
                cause = _BY_DATA if "DataDependent" in type(error).__name__ else first_line(error)
                raise _OpError(
                    f"{self.file}: cannot run {op.name} at {op.layer}: {cause}"
                ) from error
            for value in op.reads:
                if last_reader.get(value) is op:
                    scope.pop(value, None)
        return self.look_up(returned, scope)

    def look_up(self, ids: Sequence[int], scope: Scope) -> list[Value]:
        if any(value not in scope for value in ids):
            raise _OpError(
                f"{self.file} uses a side result of an op, such as a norm's statistics, which its "
                "rule does not give; replace the rule with @poros.paddle_rule"
            )
        return [scope[value] for value in ids]

    def op(self, op: Op, scope: Scope) -> None:
        operands = self.look_up(op.operands, scope)
        if op.name in _CONTROL_FLOW:
            run = self.branch if op.name == "pd_op.if" else self.loop
            scope.update(zip((*op.results, *op.overwrites), run(op, scope, *operands), strict=True))
        else:
            results = self.apply(op, operands)
            results = results if isinstance(results, tuple) else (results,)
            scope.update(zip(op.results, results, strict=False))
            scope[OMITTED] = None  # An op may write in place to an operand that is left out.

    def apply(self, op: Op, operands: Sequence[Value]) -> Any:
        name = rule_name(op.name)
        if name in FOLDS:
            with suppress(NotFoldable):
                return FOLDS[name](operands, op.attributes, self.device)
        return RULES[name](operands, op.attributes, self.device)

    def branch(self, op: Op, scope: Scope, condition: Value) -> Sequence[Value]:
        then, otherwise = op.blocks
        if (known := _truth(condition)) is not None:
            return self.block(then if known else otherwise, scope, (), op.overwrites)
        outer, carrier = Captured(op.captures, scope), Carrier(self.device)
        is_read = [value in self.program.read for value in (*op.results, *op.overwrites)]

        def arm(block: Block) -> Any:
            def run(*operands: Any) -> tuple[Any, ...]:
                results = self.block(block, outer.scope(operands), (), op.overwrites)
                return carrier.flatten(_only(is_read, results))

            return run

        tested = as_tensors(condition, self.device).reshape(())
        arms = arm(then), arm(otherwise)
        return carrier.unflatten(carrier.settle(lambda: branch(tested, *arms, outer.operands)))

    def loop(self, op: Op, scope: Scope, *start: Value) -> Sequence[Value]:
        (body,) = op.blocks
        count, read = len(start), self.program.read
        variables = zip(body.arguments, op.results, strict=True)
        # Paddle carries every variable that the body sets, though few outlive their step.
        is_read = [True, *(not read.isdisjoint(ids) for ids in variables)]
        is_read += [True] * len(op.overwrites)

        def step(state: Sequence[Value], outer: Scope) -> list[Value]:
            """The state is the condition, the loop's values, and the outer ones it overwrites."""
            outer = outer | dict(zip(op.overwrites, state[count:], strict=True))
            return _only(is_read, self.block(body, outer, state[1:count], op.overwrites))

        state = _only(is_read, [*self.entering(op, start), *self.look_up(op.overwrites, scope)])
        for _ in range(MAX_UNROLLED_STEPS) if is_recording() else itertools.count():
            if not _truth(state[0]):
                break
            state = step(state, scope)
        if _truth(state[0]) is False:
            return state[1:]
        outer = Captured([value for value in op.captures if value not in op.overwrites], scope)
        carrier = Carrier(self.device, state)

        def carry(state: Sequence[Value]) -> tuple[Any, ...]:
            condition, *values = carrier.flatten(state)
            return condition.reshape(()), *values

        def run(*values: Any) -> tuple[Any, ...]:
            carried, operands = values[: 2 * len(state)], values[2 * len(state) :]
            return carry(step(carrier.unflatten(carried), outer.scope(operands)))

        def trace() -> Sequence[Any]:
            return loop(lambda condition, *_: condition.clone(), run, carry(state), outer.operands)

        return carrier.unflatten(carrier.settle(trace))[1:]

    def entering(self, op: Op, start: Sequence[Value]) -> list[Any]:
        """A loop's first state, with a stand-in for each variable that the loop sets first."""
        condition, *values = list[Any](start)
        for index, declared in op.attributes["unset"].items():
            values[index] = None if declared else Listed()
            if declared and op.blocks[0].arguments[index] in self.program.read:
                dtype, dims = declared
                values[index] = torch.zeros(list(map(abs, dims)), dtype=dtype, device=self.device)
        needed = self.program.always_read.intersection(
            op.results[i] for i in op.attributes["unset"]
        )
        if needed and not _truth(condition):
            message = f"the loop at {op.layer} ran no step, so a variable that it sets has no value"
            require(as_tensors(condition, self.device), message)
        return [condition, *values]


def _only(wanted: Sequence[bool], values: Sequence[Value]) -> list[Value]:
    return [value if is_wanted else None for is_wanted, value in zip(wanted, values, strict=True)]


def _truth(condition: Value) -> bool | None:
    """The condition's value, or None if it cannot be told before the model runs."""
    if isinstance(condition, Known) and condition.is_constant:
        return bool(condition.items[0])
    return None if is_recording() else bool(condition)
