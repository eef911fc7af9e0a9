"""TorchScript's arithmetic on symbolic scalars. ATen's own would fix their values in silence."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from poros_py.frontends.stand_ins import SYMBOLIC, Size
from poros_py.frontends.torchscript.values import leaves_of, tensor_of

_FUNCTIONS = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "sin", "sinh"),
    *("tan", "tanh", "erf", "erfc", "exp", "expm1", "lgamma", "log", "log10", "log1p", "log2"),
    *("copysign", "fmod", "isfinite", "isinf", "isnan"),
)
"""PyTorch has no symbolic form of these, so they are computed on a tensor."""


def to_int(value: Any) -> Any:
    if isinstance(value, torch.SymBool):
        return torch.sym_ite(value, 1, 0)
    return torch.sym_int(value)


def to_float(value: Any) -> Any:
    return torch.sym_float(to_int(value) if isinstance(value, torch.SymBool) else value)


def to_bool(value: Any) -> Any:
    return value if isinstance(value, bool | torch.SymBool) else value != 0


def all_of(conditions: Iterable[Any]) -> Any:
    symbolic = []
    for condition in conditions:
        if isinstance(condition, torch.SymBool):
            symbolic.append(condition)
        elif not condition:
            return False
    return functools.reduce(operator.and_, symbolic) if symbolic else True


def any_of(conditions: Iterable[Any]) -> Any:
    return torch.sym_not(all_of(map(torch.sym_not, conditions)))


def equal(a: Any, b: Any) -> Any:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all_of(map(equal, a, b))
    if isinstance(a, torch.Tensor):
        return (a == b).item()
    if isinstance(a, torch.SymBool) or isinstance(b, torch.SymBool):
        return to_int(a) == to_int(b)
    return a == b


def at_least_zero(size: Size) -> Any:
    return size if statically_known_true(size >= 0) else torch.sym_max(size, 0)


def truncated_quotient(a: Size, b: Size) -> Any:
    if statically_known_true(a >= 0) and statically_known_true(b >= 0):
        return a // b
    return math.trunc(a / b)


def _range_length(start: Size, stop: Size, step: Size) -> Any:
    if step > 0:
        return at_least_zero((stop - start + step - 1) // step)
    return at_least_zero((start - stop - step - 1) // -step)


def _extreme(pick: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def run(*values: Any) -> Any:
        if len(values) == 2 and isinstance(values[0], list):
            return min(values) if pick is torch.sym_min else max(values)
        return functools.reduce(pick, leaves_of(values))

    return run


def _floor_divide(a: Any, b: Any) -> Any:
    return a // b if isinstance(a, Size) and isinstance(b, Size) else math.floor(a / b)


def _power(base: Any, exponent: Any) -> Any:
    whole = isinstance(exponent, int) and exponent >= 0
    return base**exponent if whole else to_float(base) ** to_float(exponent)


def _remainder(a: Any, b: Any) -> Any:
    are_whole = isinstance(a, Size) and isinstance(b, Size)
    return a % b if are_whole else a - b * math.floor(a / b)


def _exclusive_or(a: Any, b: Any) -> Any:
    return torch.sym_not(equal(a, b)) if isinstance(a, bool | torch.SymBool) else a ^ b


ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "eq": equal,
    "ne": lambda a, b: torch.sym_not(equal(a, b)),
    "div": operator.truediv,
    "floordiv": _floor_divide,
    "remainder": _remainder,
    "pow": _power,
    "sqrt": lambda value: torch.sym_sqrt(to_float(value)),
    "floor": math.floor,
    "ceil": math.ceil,
    "round": round,
    "fabs": abs,
    "min": _extreme(torch.sym_min),
    "max": _extreme(torch.sym_max),
    "sum": sum,
    "all": lambda values: all_of(map(to_bool, values)),
    "any": lambda values: any_of(map(to_bool, values)),
    "divmod": lambda a, b: (_floor_divide(a, b), _remainder(a, b)),
    "Int": to_int,
    "Float": to_float,
    "Bool": to_bool,
    "__not__": torch.sym_not,
    "__and__": operator.and_,
    "__or__": operator.or_,
    "__xor__": _exclusive_or,
    "__lshift__": operator.lshift,
    "__rshift__": operator.rshift,
    "__round_to_zero_floordiv": truncated_quotient,
    "__range_length": _range_length,
    "__derive_index": lambda index, start, step: start + index * step,
    "list_with_default": lambda sizes, defaults: [
        default if size is None else size
        for size, default in zip(sizes, defaults[-len(sizes) :], strict=True)
    ],
}


def compute(name: str, op: Callable[..., Any], arguments: list[Any], gives_float: bool) -> Any:
    """Applies TorchScript's own `op` where no argument is symbolic."""
    if not any(isinstance(leaf, SYMBOLIC) for leaf in leaves_of(arguments)):
        return op(*arguments)
    if name in ARITHMETIC:
        result = ARITHMETIC[name](*arguments)
        return to_float(result) if gives_float else result
    if name in _FUNCTIONS and (name != "log" or len(arguments) == 1):
        return getattr(torch, name)(*(tensor_of(a, torch.float64) for a in arguments)).item()
    return op(*map(_fixed, arguments))


def _fixed(value: Any) -> Any:
    """The value in this trace. A size becomes a guard, and data raises."""
    if isinstance(value, list):
        return [_fixed(item) for item in value]
    kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return kinds[type(value)](value) if type(value) in kinds else value
