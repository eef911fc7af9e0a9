"""Runs a Paddle program as PyTorch calls, on real tensors or under `torch.export`."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from poros_py.errors import PorosError, first_line
from poros_py.frontends.control_flow import branch, loop
from poros_py.frontends.paddle.program import OMITTED, Block, Op, Program
from poros_py.frontends.paddle.registry import FOLDS, RULES, NotFoldable, rule_name
from poros_py.frontends.paddle.values import (
    MAX_KNOWN_ELEMENTS,
    Known,
    Value,
    as_tensors,
    replace_traced,
)
from poros_py.frontends.source import DeclaredInput
from poros_py.graph.origin import coming_from

MAX_UNROLLED_STEPS = 64
_CONTROL_FLOW = ("pd_op.if", "pd_op.while")
_LAYERS_SHOWN = 3

Scope = dict[int, Value]


class PaddleModule(torch.nn.Module):
    """Takes the program's inputs by position or by name. Its weights are buffers."""

    def __init__(self, program: Program, weights: dict[str, Tensor]) -> None:
        super().__init__()
        _refuse_unknown_ops(program)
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
        runner = _Runner(self.program.file, device)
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


def _refuse_unknown_ops(program: Program) -> None:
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
    file: str
    device: torch.device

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
                raise _OpError(
                    f"{self.file}: cannot run {op.name} at {op.layer}: {first_line(error)}"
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
        outer = _Captured(op.captures, scope)

        def arm(block: Block) -> Any:
            return lambda *operands: self.tensors(
                self.block(block, outer.scope(operands), (), op.overwrites)
            )

        (tested,) = self.tensors([condition])
        return branch(tested.reshape(()), arm(then), arm(otherwise), outer.operands)

    def loop(self, op: Op, scope: Scope, *start: Value) -> Sequence[Value]:
        (body,) = op.blocks
        count = len(start)

        def step(state: Sequence[Value], outer: Scope) -> list[Value]:
            """The state is the condition, the loop's values, and the outer ones it overwrites."""
            outer = outer | dict(zip(op.overwrites, state[count:], strict=True))
            return self.block(body, outer, state[1:count], op.overwrites)

        state = [*start, *self.look_up(op.overwrites, scope)]
        for _ in range(MAX_UNROLLED_STEPS):
            if not _truth(state[0]):
                break
            state = step(state, scope)
        if _truth(state[0]) is False:
            return state[1:]
        outer = _Captured([value for value in op.captures if value not in op.overwrites], scope)

        def carry(state: Sequence[Value]) -> tuple[Tensor, ...]:
            condition, *values = self.tensors(state)
            return condition.reshape(()), *values

        def run(*values: Any) -> tuple[Tensor, ...]:
            return carry(step(values[: len(state)], outer.scope(values[len(state) :])))

        return loop(lambda condition, *_: condition.clone(), run, carry(state), outer.operands)[1:]


def _truth(condition: Value) -> bool | None:
    """None where it cannot be told before the model runs."""
    if isinstance(condition, Known) and condition.is_constant:
        return bool(condition.items[0])
    return None


class _Captured:
    """Outer values as the flat operands of a block, whose graph cannot reach outside itself."""

    def __init__(self, ids: Sequence[int], scope: Scope) -> None:
        self.values = {OMITTED: None} | {value: scope[value] for value in ids}
        self.operands: list[Any] = []
        for value in self.values.values():
            replace_traced(value, self.operands.append)

    def scope(self, operands: Sequence[Any]) -> Scope:
        inner = iter(operands)
        return {key: replace_traced(v, lambda _: next(inner)) for key, v in self.values.items()}
