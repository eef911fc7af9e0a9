"""The values in a graph as JSON. What JSON lacks is an object whose one key names its kind."""

import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import sympy
import torch
from torch.fx import Node

from poros_py.errors import PorosError
from poros_py.graph.signature import Slot
from poros_py.graph.symbols import Symbolic
from poros_py.graph.torch_private import OpOverload, size_functions
from poros_py.graph.types import TensorType
from poros_py.saving.ops import name_of_op, op_named

_ASSUMED = ("integer", "nonnegative", "positive", "real")
_ENUMERATED = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
# fmt: off
_SYMPY_FUNCTIONS = (
    sympy.Abs, sympy.Add, sympy.And, sympy.Equality, sympy.GreaterThan, sympy.ITE, sympy.LessThan,
    sympy.Max, sympy.Min, sympy.Mod, sympy.Mul, sympy.Not, sympy.Or, sympy.Piecewise, sympy.Pow,
    sympy.StrictGreaterThan, sympy.StrictLessThan, sympy.Unequality, sympy.ceiling, sympy.floor,
    sympy.functions.elementary.piecewise.ExprCondPair,
)
# fmt: on
_FUNCTIONS: dict[str, Any] = {f"sympy.{each.__name__}": each for each in _SYMPY_FUNCTIONS} | {
    f"torch.{each.__name__}": each
    for each in vars(size_functions).values()
    if isinstance(each, type) and issubclass(each, sympy.Basic)
}
_FUNCTION_NAMES = {function: name for name, function in _FUNCTIONS.items()}


def encoded(value: Any) -> Any:
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else {"float": str(value)}
        case complex():
            return {"complex": encoded([value.real, value.imag])}
        case list():
            return list(map(encoded, value))
        case tuple():
            return {"tuple": list(map(encoded, value))}
        case dict():
            return {"dict": [encoded(list(item)) for item in value.items()]}
        case slice():
            return {"slice": encoded([value.start, value.stop, value.step])}
        case Node():
            return {"node": value.name}
        case Slot():
            return {"slot": value.name}
        case Symbolic():
            return {"symbolic": encoded(value.expr)}
        case TensorType():
            return {"tensor": encoded([value.dtype, list(value.shape)])}
        case sympy.Basic():
            return {"expression": _encoded_expression(value)}
        case torch.device():
            return {"device": str(value)}
        case OpOverload():
            return {"op": name_of_op(value)}
    if isinstance(value, _ENUMERATED):
        return {"torch": str(value).removeprefix("torch.")}
    raise PorosError(f"the model cannot be saved: its graph holds a {type(value).__name__}")


def decoded(data: Any, nodes: Mapping[str, Node] = MappingProxyType({})) -> Any:
    if isinstance(data, list):
        return [decoded(item, nodes) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind == "node":
        return nodes[content]
    if kind == "expression":
        return _decoded_expression(content)
    return _MAKERS[kind](decoded(content, nodes))


def _enumerated(name: str) -> Any:
    if not isinstance(value := vars(torch)[name], _ENUMERATED):
        raise ValueError(f"{name!r} is no dtype, layout or memory format")
    return value


_MAKERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "complex": lambda parts: complex(*parts),
    "tuple": tuple,
    "dict": dict,
    "slice": lambda parts: slice(*parts),
    "slot": Slot,
    "symbolic": Symbolic,
    "tensor": lambda parts: TensorType(parts[0], tuple(parts[1])),
    "device": torch.device,
    "op": op_named,
    "torch": _enumerated,
}


def _encoded_expression(expr: sympy.Basic) -> Any:
    if expr.is_Symbol:
        return ["symbol", expr.name, {k: v for k, v in expr.assumptions0.items() if k in _ASSUMED}]
    if isinstance(expr, sympy.logic.boolalg.BooleanAtom):
        return bool(expr)
    if expr.is_Rational:
        return ["rational", int(expr.p), int(expr.q)]
    if expr.is_Number:
        return ["float", str(float(expr))]
    if type(expr) not in _FUNCTION_NAMES:
        raise PorosError(f"the model cannot be saved: it computes a size as {expr}")
    return [_FUNCTION_NAMES[type(expr)], *map(_encoded_expression, expr.args)]


def _decoded_expression(data: Any) -> Any:
    """An expression from its tree. Never from text, which SymPy would pass to `eval`."""
    match data:
        case bool():
            return sympy.true if data else sympy.false
        case ["symbol", str(name), dict(assumed)]:
            return sympy.Symbol(
                name, **{key: bool(assumed[key]) for key in _ASSUMED if key in assumed}
            )
        case ["rational", int(dividend), int(divisor)]:
            return sympy.Rational(dividend, divisor)
        case ["float", str(digits)]:
            return sympy.Float(float(digits))
        case [str(name), *operands]:
            return _FUNCTIONS[name](*map(_decoded_expression, operands))
    raise ValueError("an expression is malformed")
