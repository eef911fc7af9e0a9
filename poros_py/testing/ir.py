"""Writes TorchScript IR text for one op."""

import itertools
import json
from typing import Any

import torch

from poros_py.errors import PorosError
from poros_py.frontends.torchscript.operators import DTYPES
from poros_py.graph.inputs import Input
from poros_py.graph.torch_private import OpOverload, schema_of

_MEMORY_FORMATS = (
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
)
_CODES: dict[Any, int] = {
    value: code
    for values in (DTYPES, _MEMORY_FORMATS, [torch.strided])
    for code, value in enumerate(values)
}
_SCALAR_NAMES = {bool: "bool", int: "int", float: "float", str: "str"}


def ir_for(op: OpOverload, *args: Any, **kwargs: Any) -> str:
    """IR text of a graph that makes this one call, with the schema's defaults filled in.

    Each tensor or `poros.Input` becomes an input of the graph, in the schema's order. The other
    arguments become constants.
    """
    if not isinstance(op, OpOverload):
        raise PorosError(f"{op} is not one overload of an op; name one, as in aten.relu.default")
    schema = schema_of(op)
    names = [parameter.name for parameter in schema.arguments]
    if len(args) > len(names) or not kwargs.keys() <= set(names[len(args) :]):
        raise PorosError(f"the arguments do not fit {schema}; give only those")
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    writer = _Writer()
    operands = []
    for parameter in schema.arguments:
        if parameter.name not in given and not parameter.has_default_value():
            raise PorosError(f"{parameter.name} is missing from the arguments of {schema}; give it")
        value = given.get(parameter.name, parameter.default_value)
        if parameter.N and isinstance(value, int | float):
            value = [value] * parameter.N
        operands.append(writer.value(parameter.name, value, parameter.type))
    results = {f"%result.{index}": each.type for index, each in enumerate(schema.returns)}
    declared = ", ".join(f"{name} : {_type_name(kind)}" for name, kind in results.items())
    lines = [
        *writer.lines,
        f"{declared} = {schema.name}({', '.join(operands)})",
        f"return ({', '.join(results)})",
    ]
    return f"graph({', '.join(writer.inputs)}):\n" + "".join(f"  {line}\n" for line in lines)


class _Writer:
    def __init__(self) -> None:
        self.inputs: list[str] = []
        self.lines: list[str] = []

    def value(self, name: str, value: Any, declared: Any) -> str:
        if declared.kind() == "OptionalType":
            declared = declared.getElementType()
        if isinstance(value, torch.Tensor | Input):
            self.inputs.append(f"%{name} : Tensor")
        elif value is None:
            self.lines.append(f"%{name} : NoneType = prim::Constant()")
        elif isinstance(value, list | tuple) and declared.kind() == "ListType":
            self._list(name, value, declared.getElementType())
        else:
            kind, literal = _literal(name, value, declared)
            self.lines.append(f"%{name} : {kind} = prim::Constant[value={literal}]()")
        return f"%{name}"

    def _list(self, name: str, values: Any, element: Any) -> None:
        if values and _type_name(element) in ("int", "float"):
            literals = ", ".join(_literal(name, value, element)[1] for value in values)
            node = f"prim::Constant[value=[{literals}]]()"
        else:
            names = (f"{name}_{index}" for index in itertools.count())
            items = map(self.value, names, values, itertools.repeat(element))
            node = f"prim::ListConstruct({', '.join(items)})"
        self.lines.append(f"%{name} : {_type_name(element)}[] = {node}")


def _literal(name: str, value: Any, declared: Any) -> tuple[str, str]:
    kind = _type_name(declared)
    if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
        value = _CODES[value]
    if kind == "Device" and isinstance(value, str | torch.device):
        return kind, json.dumps(str(value))
    if kind == "float" and type(value) is int:
        value = float(value)
    actual = _SCALAR_NAMES.get(type(value), "")
    if kind != actual and (kind != "Scalar" or actual not in ("int", "float")):
        raise PorosError(f"{name} is declared as {kind} but is {value!r}; give one of that type")
    if isinstance(value, str):
        return actual, json.dumps(value)
    return actual, repr(int(value) if isinstance(value, bool) else value)


def _type_name(declared: Any) -> str:
    return str(declared.str()).replace("SymInt", "int")
