"""A program as a module that is called as its source is."""

import collections
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from poros_py.errors import PorosError
from poros_py.frontends.torchscript.interpreter import Interpreter
from poros_py.frontends.torchscript.operators import DTYPES
from poros_py.frontends.torchscript.program import Program
from poros_py.frontends.torchscript.state import State
from poros_py.frontends.torchscript.values import Refusal, from_python, to_python
from poros_py.graph.torch_private import optimized_execution

_PYTHON_TYPES: dict[str, Any] = {
    "TensorType": torch.Tensor,
    "IntType": int | torch.dtype,
    "FloatType": int | float,
    "NumberType": int | float | complex,
    "BoolType": bool,
    "StringType": str,
    "NoneType": type(None),
    "ListType": list | tuple,
    "TupleType": list | tuple,
    "DictType": Mapping,
}


class Interpreted(torch.nn.Module):
    def __init__(
        self,
        name: str,
        program: Program,
        parameters: Mapping[str, Any],
        results: Sequence[Any],
        module: Any,
    ) -> None:
        """Wraps a TorchScript program.

        `parameters` are the schema's, by unique names, and `results` the types of the outputs.

        `module` is the native one, if any.
        """
        super().__init__()
        self._name = name
        self._program = program
        self._results = list(results)
        self._declared = dict(parameters)
        self.state = State(program, module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        arguments = [from_python(argument) for argument in self._bind(args, kwargs)]
        interpreter, body = Interpreter(), self._program.body
        with self.state.for_one_call() as slots:
            owner = [slots[slot] for slot in body.inputs[: len(body.inputs) - len(arguments)]]
            results = interpreter.run(body, slots, [*owner, *arguments])
            try:
                interpreter.finish([results, args, kwargs, list(self.buffers())])
                outputs = to_python(tuple(results))
            except Refusal as error:
                fix = "" if ";" in str(error) else "; return a tensor"
                raise PorosError(f"{self._name} cannot be compiled: {error}{fix}") from None
        return self._structured(outputs)

    def as_reference(self, model: Callable[..., Any]) -> Callable[..., Any]:
        """The oracle. TorchScript binds its arguments itself, so no slip in `_bind` is shared."""

        def reference(*args: Any, **kwargs: Any) -> Any:
            if any(self._declared[name].name != name for name in kwargs.keys() & self._declared):
                # TorchScript has no name for an input whose own is taken.
                later = list(self._declared)[len(args) :]
                args, kwargs = (*args, *(kwargs[name] for name in later)), {}
            with torch.no_grad(), optimized_execution(False), self.state.mirrored():
                results = model(*args, **kwargs)
            return self._structured((results,) if len(self._results) == 1 else results)

        return reference

    def _structured(self, outputs: Sequence[Any]) -> Any:
        results = tuple(map(_with_field_names, outputs, self._results))
        return results[0] if len(results) == 1 else results

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        names = list(self._declared)
        takes = f"{self._name} takes {len(names)} inputs ({', '.join(names)})"
        if len(args) > len(names):
            raise PorosError(f"{takes} but got {len(args)}; pass only those")
        if extra := [name for name in kwargs if name not in names[len(args) :]]:
            raise PorosError(f"{takes}, not also {', '.join(extra)}; pass only those")
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        values = []
        for name, parameter in self._declared.items():
            if name not in given and not parameter.has_default_value():
                raise PorosError(f"{takes} but {name} is missing; pass it")
            value = given.get(name, parameter.default_value)
            try:
                values.append(_conformed(value, parameter.type))
            except TypeError:
                raise PorosError(
                    f"input {name} of {self._name} is declared as "
                    f"{parameter.type.annotation_str}, which this {type(value).__name__} is not; "
                    "pass a value of that type"
                ) from None
        return values


def _conformed(value: Any, script_type: Any) -> Any:
    """The value as TorchScript would take it in: an int for a float, a tuple for a list."""
    kind, inner = script_type.kind(), script_type.containedTypes()
    if kind == "OptionalType":
        return None if value is None else _conformed(value, inner[0])
    if not isinstance(value, _PYTHON_TYPES.get(kind, object)):
        raise TypeError
    if kind == "ListType":
        return [_conformed(item, inner[0]) for item in value]
    if kind == "TupleType":
        if len(value) != len(inner):
            raise TypeError
        return tuple(map(_conformed, value, inner))
    if kind == "DictType":
        return {_conformed(k, inner[0]): _conformed(v, inner[1]) for k, v in value.items()}
    if isinstance(value, torch.dtype):
        return DTYPES.index(value)
    return float(value) if kind == "FloatType" else value


def _with_field_names(value: Any, script_type: Any) -> Any:
    kind, inner = script_type.kind(), script_type.containedTypes()
    if value is None or not inner:
        return value
    if kind == "OptionalType":
        return _with_field_names(value, inner[0])
    if kind == "ListType":
        return [_with_field_names(item, inner[0]) for item in value]
    if kind == "DictType":
        return {key: _with_field_names(item, inner[1]) for key, item in value.items()}
    if kind != "TupleType":
        return value
    items = tuple(map(_with_field_names, value, inner))
    name = script_type.annotation_str
    return items if name.startswith("Tuple[") else _named_tuple(name, _fields(script_type))(*items)


def _fields(named_tuple: Any) -> tuple[str, ...]:
    """The field names of a named tuple's type.

    Python is told them only by the way that a value of the type is printed.
    """
    graph = torch.Graph()
    graph.addInput("value").setType(named_tuple)
    text, removed = str(graph).partition("NamedTuple(")[2], 1
    while removed:
        text, removed = re.subn(r"\([^()]*\)", "", text)
    return tuple(re.findall(r"(\w+) : ", text.partition(")")[0]))


@functools.cache
def _named_tuple(qualified_name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(qualified_name.rpartition(".")[2], fields)
