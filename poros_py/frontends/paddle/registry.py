"""The rules, by op name, and how an op's operands and attributes reach a rule."""

import inspect
from collections.abc import Callable, Sequence
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args

import torch

from poros_py.errors import PorosError
from poros_py.frontends.paddle.arrays import Array
from poros_py.frontends.paddle.values import (
    Index,
    Known,
    Scalar,
    Value,
    as_float,
    as_int,
    as_scalars,
    as_tensors,
)

F = TypeVar("F", bound=Callable[..., Any])


class NotFoldable(Exception):
    """The op's result cannot be known exactly before the model runs."""


class Rule:
    """Positional parameters take the operands, and keyword-only ones the attributes so named."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        parameters = inspect.signature(function, eval_str=True).parameters.values()
        self.operands = [p for p in parameters if p.kind <= p.VAR_POSITIONAL]
        self.attributes = [p.name for p in parameters if p.kind == p.KEYWORD_ONLY]

    def __call__(
        self, operands: Sequence[Value], attributes: dict[str, Any], device: torch.device
    ) -> Any:
        available = {**attributes, "device": device}
        # A trailing underscore lets a parameter stand for an attribute such as `lambda`.
        keywords = {
            name: available[key]
            for name in self.attributes
            if (key := name.removesuffix("_")) in available
        }
        last = len(self.operands) - 1  # It may be `*rest`; if not, the call refuses extra operands.
        arguments = [
            self.convert(value, self.operands[min(index, last)].annotation, device)
            for index, value in enumerate(operands)
        ]
        return self.function(*arguments, **keywords)

    def convert(self, value: Value, annotation: Any, device: torch.device) -> Any:
        if value is None or annotation in (Value, Array, object):
            return value
        if isinstance(annotation, UnionType) and get_args(annotation)[1:] == (NoneType,):
            annotation = get_args(annotation)[0]
        if annotation in _NUMBERS:
            (scalar,) = as_scalars(value, device)
            return _NUMBERS[annotation](scalar)
        if (item := next(iter(get_args(annotation)), None)) in _NUMBERS:
            return [_NUMBERS[item](scalar) for scalar in as_scalars(value, device)]
        return as_tensors(value, device)


_NUMBERS: dict[Any, Callable[[Any], Any]] = {
    int: as_int,
    float: as_float,
    Scalar: lambda scalar: scalar,
    Index: lambda scalar: scalar if isinstance(scalar, torch.Tensor) else as_int(scalar),
}


class Fold(Rule):
    """A rule for when every operand is known. Those that steer it must be constants."""

    def convert(self, value: Value, annotation: Any, device: torch.device) -> Any:
        parts: list[Any] = value if isinstance(value, list) else [value]
        if not all(isinstance(part, Known) for part in parts):
            raise NotFoldable
        if annotation in (Known, list[Known]):
            return value
        if not all(part.is_constant for part in parts):
            raise NotFoldable
        return super().convert(value, annotation, device)


RULES: dict[str, Rule] = {}
FOLDS: dict[str, Fold] = {}


def _full_name(op: str) -> str:
    return op if "." in op else f"pd_op.{op}"


def paddle_rule(*op_names: str) -> Callable[[F], F]:
    """Registers a function of PyTorch calls as the meaning of Paddle ops.

    Positional parameters take the op's operands, converted as annotated: `Tensor`, `int`,
    `float`, or a list of one of them. Keyword-only parameters take the attributes of those names,
    and `device` takes the model's device. Return a tensor, a list for a list of tensors, or a
    tuple for several results. The rule also serves the op's in-place form, and replaces any
    earlier rule.
    """
    if not op_names or not all(isinstance(op, str) for op in op_names):
        raise PorosError('paddle_rule needs op names; write @paddle_rule("relu")')

    def register(function: F) -> F:
        for op in map(_full_name, op_names):
            RULES[op] = Rule(function)
            if not function.__module__.startswith(f"{__package__}."):
                FOLDS.pop(op, None)
        return function

    return register


def fold(*op_names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        FOLDS.update(dict.fromkeys(map(_full_name, op_names), Fold(function)))
        return function

    return register


def rule_name(op: str) -> str:
    """The name under which an op's rule is kept: an in-place op shares its plain form's."""
    return op if op in RULES else op.removesuffix("_")
