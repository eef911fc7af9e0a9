"""The converters and decompositions by ATen overload, and how their arguments are passed."""

import contextlib
import functools
import inspect
import logging
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import entry_points
from itertools import chain, repeat
from typing import Any, TypeVar

import sympy
import torch

from poros_py.errors import PorosError, Unsupported, first_line
from poros_py.graph.symbols import Symbolic
from poros_py.graph.torch_private import OpOverload, OpOverloadPacket, schema_of
from poros_py.network.built_in import BUILT_IN as _built_in
from poros_py.network.network import Network
from poros_py.network.provenance import plain_function
from poros_py.network.size import Size
from poros_py.network.tensor import Tensor

ENTRY_POINTS = "poros_py.converters"

_TENSORS = {Tensor, torch.Tensor}

Function = TypeVar("Function", bound=Callable[..., Any])

_from_users: dict[OpOverload, Callable[..., Any]] = {}
_decompositions: dict[OpOverload, Callable[..., Any]] = {}
_library_converters: dict[str, Callable[..., Any]] = {}
_library_decompositions: dict[str, Callable[..., Any]] = {}
"""These two are by name, for the ops of libraries that need not be installed or imported."""
_claims: dict[Callable[..., Any], list[OpOverload]] = {}
"""Each converter's overloads, with those that it never got or has lost to a later one."""
_used: set[Callable[..., Any]] = set()
"""The converters that have worked on a real network in this process."""

log = logging.getLogger("poros_py")


def converter(*ops: Any) -> Callable[[Function], Function]:
    """Registers a function as the converter of these overloads, or of all of an op's overloads.

    It takes the `Network`, then the op's arguments in the schema's order, and returns the op's
    results or raises `Unsupported`. A user's converter wins over a built-in one.
    """
    overloads = _overloads(ops)

    def register(function: Function) -> Function:
        is_ours = str(function.__module__).startswith("poros_py.converters")
        _claims.setdefault(function, []).extend(overloads or _all_overloads(ops))
        if not overloads and not is_ours:
            log.warning(
                "poros_py: %s writes in place, so its converter is never called; "
                "register it for the op that returns a new tensor",
                ops[0],
            )
        for op in overloads:
            if is_ours and op in _built_in:
                raise PorosError(f"{op} has two built-in converters")
            (_built_in if is_ours else _from_users)[op] = function
        return function

    return register


def decomposition(*ops: Any) -> Callable[[Function], Function]:
    """Registers PyTorch calls to stand for an op, where PyTorch's own decomposition will not do."""

    def register(function: Function) -> Function:
        _decompositions.update(dict.fromkeys(_overloads(ops), function))
        return function

    return register


def library_converter(*names: str) -> Callable[[Function], Function]:
    """`converter` for overloads that another library defines, given by their names."""
    return functools.partial(_register_by_name, _library_converters, names)


def library_decomposition(*names: str) -> Callable[[Function], Function]:
    """`decomposition` for overloads that another library defines, given by their names."""
    return functools.partial(_register_by_name, _library_decompositions, names)


def _register_by_name(table: dict[str, Any], names: Sequence[str], function: Function) -> Function:
    table.update(dict.fromkeys(names, function))
    return function


def library_ops() -> dict[str, tuple[str, Callable[..., Any]]]:
    """The kind of rule and the function for each op that is registered by name."""
    tables = {"decomposition": _library_decompositions, "converter": _library_converters}
    return {name: (kind, table[name]) for kind, table in tables.items() for name in table}


def _overloads(ops: Sequence[Any]) -> list[OpOverload]:
    return [overload for overload in _all_overloads(ops) if not schema_of(overload).is_mutable]


def _all_overloads(ops: Sequence[Any]) -> list[OpOverload]:
    if not ops or not all(isinstance(op, OpOverload | OpOverloadPacket) for op in ops):
        raise PorosError(
            f"a converter is registered for ops, not for {ops}; "
            "write @converter(torch.ops.aten.relu.default)"
        )
    overloads = [op for op in ops if isinstance(op, OpOverload)]
    for packet in (op for op in ops if isinstance(op, OpOverloadPacket)):
        overloads += [getattr(packet, name) for name in packet.overloads()]
    return overloads


def converter_for(op: Any) -> Callable[..., Any] | None:
    return _from_users.get(op) or _built_in.get(op) or _library_converters.get(str(op))


def users_converter_for(op: Any) -> Callable[..., Any] | None:
    return _from_users.get(op)


def users_converters() -> dict[OpOverload, Callable[..., Any]]:
    return dict(_from_users)


def note_use(function: Callable[..., Any]) -> None:
    _used.add(function)


def usage() -> dict[Callable[..., Any], bool]:
    """Every function that has been registered as a converter, and whether it has been used."""
    return {function: function in _used for function in _claims}


def claims_of(function: Callable[..., Any]) -> tuple[Callable[..., Any], list[OpOverload]]:
    """The function as it was registered, within any outer decorators, and its overloads."""
    registered = inspect.unwrap(function, stop=_claims.__contains__)
    return registered, list(dict.fromkeys(_claims.get(registered, ())))


@contextlib.contextmanager
def overriding(op: OpOverload, function: Callable[..., Any]) -> Iterator[None]:
    """Makes the function the op's converter for a while."""
    before = _from_users.get(op)
    _from_users[op] = function
    try:
        yield
    finally:
        del _from_users[op]
        if before is not None:
            _from_users[op] = before


def is_built_in(op: Any) -> bool:
    """Whether the op is converted by us, so that a pass may rewrite it away."""
    return op in _built_in and op not in _from_users


def has_users_converters() -> bool:
    return bool(_from_users)


def decomposition_for(op: Any) -> Callable[..., Any] | None:
    return _decompositions.get(op) or _library_decompositions.get(str(op))


def registered() -> dict[OpOverload, Callable[..., Any]]:
    """Every op's converter or, failing that, our decomposition of it."""
    return {**_decompositions, **_built_in, **_from_users}


@functools.cache
def load_entry_points() -> None:
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:
            raise PorosError(
                f"the converters of {entry.value} cannot be loaded ({first_line(error)}); "
                "fix or uninstall that package"
            ) from error


def call_converter(
    function: Callable[..., Any], net: Network, op: OpOverload, arguments: dict[str, Any]
) -> Any:
    """Calls a converter, with the schema's keyword-only arguments by name.

    One that the converter has no parameter for must be at its default, so none is ever ignored
    by oversight; `*_` and `**_` ignore the rest on purpose.
    """
    __tracebackhide__ = True
    positional, named, takes_more, takes_more_names = _parameters(function)
    args, kwargs = [], {}
    for index, argument in enumerate(schema_of(op).arguments):
        name, value = argument.name, arguments[argument.name]
        is_default = argument.has_default_value() and _same(value, argument.default_value)
        parameter = name if name in named else f"{name}_"  # As `lambda_` stands for `lambda`.
        if argument.kwarg_only and parameter in named:
            kwargs[parameter] = _coerce(net, name, value, named[parameter])
        elif not argument.kwarg_only and index < len(positional):
            args.append(_coerce(net, name, _per_axis(argument, value), positional[index]))
        elif not is_default and not (takes_more_names if argument.kwarg_only else takes_more):
            raise Unsupported(f"its converter does not take {name}={value}")
    return function(net, *args, **kwargs)


def _same(value: Any, default: Any) -> bool:
    return bool((list(value) if isinstance(value, list | tuple) else value) == default)


def _per_axis(argument: Any, value: Any) -> Any:
    """An `int[2]` may be given as one int, or as a list of one, for both axes."""
    if isinstance(value, list | tuple) and len(value) == 1 and argument.name != "dim":
        return list(value) * (argument.N or 1)
    return [value] * argument.N if argument.N and isinstance(value, int | Symbolic) else value


def constant_parameters(function: Callable[..., Any], op: OpOverload) -> set[str]:
    """The op's arguments for which the converter asks for a weight's value."""
    positional, named, _, _ = _parameters(function)
    hints = {
        argument.name: named.get(argument.name) if argument.kwarg_only else hint
        for argument, hint in zip(
            schema_of(op).arguments, chain(positional, repeat(None)), strict=False
        )
    }
    return {name for name, hint in hints.items() if _types_in(hint) & _TENSORS == {torch.Tensor}}


def _types_in(hint: Any) -> set[Any]:
    return {hint}.union(*map(_types_in, typing.get_args(hint)))


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[list[Any], dict[str, Any], bool, bool]:
    hints = typing.get_type_hints(plain_function(function))
    _, *parameters = inspect.signature(function).parameters.values()
    kinds = {parameter.kind for parameter in parameters}
    return (
        [
            hints.get(each.name, Any)
            for each in parameters
            if each.kind <= each.POSITIONAL_OR_KEYWORD
        ],
        {each.name: hints.get(each.name, Any) for each in parameters},
        inspect.Parameter.VAR_POSITIONAL in kinds,
        inspect.Parameter.VAR_KEYWORD in kinds,
    )


def _coerce(net: Network, name: str, value: Any, hint: Any) -> Any:
    """The value as the parameter's annotation asks for it."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    options = typing.get_args(hint) if is_union else (hint,)
    if isinstance(value, list | tuple):
        item = next((typing.get_args(each)[0] for each in options if typing.get_args(each)), Any)
        return [_coerce(net, name, each, item) for each in value]
    if isinstance(value, Tensor):
        if torch.Tensor in options and Tensor not in options:
            if value.value is None:
                raise Unsupported(f"{name} is computed, and must be a constant")
            return value.value
        return value
    if isinstance(value, Symbolic):
        return _coerce_symbolic(net, name, value.expr, options)
    if not isinstance(value, int | float | complex):
        return value
    if Size in options and isinstance(value, int):
        return Size(value)
    if Tensor in options and float not in options:
        return net.number(value)
    if isinstance(value, complex):
        raise Unsupported("TensorRT has no complex numbers")
    return value


def _coerce_symbolic(net: Network, name: str, expr: sympy.Basic, options: Sequence[Any]) -> Any:
    is_integer = isinstance(expr, sympy.Expr) and expr.is_integer
    if is_integer and (Size in options or Any in options):
        return Size(expr, net.ranges)
    if Tensor in options and isinstance(expr, sympy.Expr):
        return net.number(expr)
    raise Unsupported(f"{name} is {expr}, and must be known when the engine is built")
