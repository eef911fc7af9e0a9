"""Finds the variables that a call of a model can get to, without running it.

The search follows attributes, containers, closures, and those globals and methods that the code
found so far names. It stays out of PyTorch, NumPy, the standard library, and the functions of
installed modules that do not import PyTorch.
"""

import collections
import dis
import functools
import random
import re
import sys
import threading
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch

from poros_py.capture import variables
from poros_py.capture.variables import Holder, Variable
from poros_py.frontends.torchscript.state import Attribute
from poros_py.graph import origin
from poros_py.graph.torch_private import MODULE_MEMBERS

_LIBRARIES = sys.stdlib_module_names | {"numpy", "paddle", "poros_py", "sympy", "torch"}
_WITH_GENERATORS = (random, numpy, numpy.random)
_PLAIN_OBJECTS = (
    *(torch.nn.Module, types.SimpleNamespace, threading.local),
    *(collections.UserDict, collections.UserList, weakref.WeakKeyDictionary),
)
_ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_WRAPPED = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_CALLED_UNNAMED = (
    *("forward", "data", "__call__", "__getattr__", "__setattr__", "__getitem__", "__setitem__"),
    *("__enter__", "__exit__", "__iter__", "__next__", "__init__", "__post_init__"),
)
_TORCH_NAMES = frozenset({"torch", "nn", "F", "Tensor"})
_MAX_ARRAY_BYTES = 2**24


def is_plain_object(value: Any) -> bool:
    """Whether the value is an instance whose attributes are all that there is to it."""
    return isinstance(value, _PLAIN_OBJECTS) or not _is_library(type(value).__module__)


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _has_no_state_to_find(scope: Mapping[str, Any]) -> bool:
    """Whether a Python module is a library's, or an installed one that has no use for PyTorch."""
    is_installed = not origin.is_own_file(str(scope.get("__file__")))
    return _is_library(scope.get("__name__")) or (is_installed and _TORCH_NAMES.isdisjoint(scope))


def _pythons_containers() -> set[int]:
    """The ids of the standard library's globals, such as `sys.modules`, which any code may import.

    Putting one back after a trace would undo what Python did meanwhile, such as an import.
    """
    modules = filter(None, map(sys.modules.get, sys.stdlib_module_names))
    values = (value for module in modules for value in list(vars(module).values()))
    return {id(value) for value in values if type(value) in (dict, list, set)}


def _parts_of(value: Any) -> tuple[str, ...]:
    """The attributes that a method or a wrapper of a function is made of."""
    is_cython = type(value).__name__ == "cython_function_or_method"
    return ("__self__",) if is_cython else _WRAPPED.get(type(value), ())


class Reachable:
    """The objects that a model can get to, and the variables that hold them."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.holders: list[Holder] = []
        self.objects: dict[int, Any] = {}
        self.referrers: dict[int, list[Variable | None]] = collections.defaultdict(list)
        """The variables that hold each object, by its id."""
        self.tensors: list[torch.Tensor] = []
        self.iterators: list[Variable] = []
        self.code: dict[types.CodeType, None] = {}
        self._names = set(_CALLED_UNNAMED)
        self._globals: dict[int, variables.Globals] = {}
        self._unnamed: dict[str, list[tuple[Holder, Any]]] = collections.defaultdict(list)
        self._queue: collections.deque[tuple[Any, Variable | None]] = collections.deque()
        self._queue.append((model, None))
        pythons_own = _pythons_containers()
        while self._queue:
            value, variable = self._queue.popleft()
            if type(value) not in _ATOMS and id(value) not in pythons_own:
                self.referrers[id(value)].append(variable)
                if id(value) not in self.objects:
                    self.objects[id(value)] = value
                    self._visit(value, variable)
        if self.is_named("manual_seed"):
            self._hold(variables.RandomState(torch.default_generator, "torch.manual_seed"))

    def holders_of_methods(self, target: Any) -> list[Variable]:
        """The variables that hold the object itself, or one of its bound methods."""
        methods = [x for x in self.objects.values() if _parts_of(x)[:1] == ("__self__",)]
        holding = [target, *(x for x in methods if getattr(x, "__self__", None) is target)]
        found = {v for x in holding for v in self.referrers[id(x)] if v and v.get() is x}
        return list(found)

    def line_that_changes(self, variable: Variable) -> str:
        """The first line that assigns to the variable's name, or else that uses it."""
        if type(variable.key) is Attribute:
            return variable.key.location
        return self.line_with(variable.name)

    def is_named(self, name: str) -> bool:
        """Whether the code that the model can get to has this name or string in it."""
        return name in self._names

    def line_with(self, name: str) -> str:
        uses = [
            (code.co_name == "__init__", not each.opname.startswith("STORE"), code, each.positions)
            for code in self.code
            for each in dis.get_instructions(code)
            if each.argval == name and re.search("ATTR|GLOBAL|DEREF|METHOD", each.opname)
        ]
        if not uses:
            return origin.UNKNOWN
        *_, code, position = min(uses, key=lambda use: use[:2])
        return origin.source_line(code.co_filename, (position and position.lineno) or 0)

    def _visit(self, value: Any, variable: Variable | None) -> None:
        path, kind = "self" if variable is None else str(variable), type(value)
        if issubclass(kind, torch.Tensor):
            self.tensors.append(value)
        elif issubclass(kind, types.ModuleType):
            if value in _WITH_GENERATORS or not _is_library(vars(value).get("__name__")):
                self._follow(self._globals_of(vars(value)), vars(value), only_named=True)
        elif issubclass(kind, type):
            if not _is_library(value.__module__):
                holder = self._hold(variables.Fields(value, value.__name__))
                members = dict(vars(value))
                if issubclass(value, torch.nn.Module):
                    members.pop("__init__", None)  # It has run, and names much that calls do not.
                self._follow(holder, members, only_named=True)
                self._queue.extend((base, None) for base in value.__bases__)
        elif kind is types.FunctionType:
            self._visit_function(value, variable)
        elif kind is variables.CachedFunction:
            results = self._hold(variables.Memo(value, path)).read().values()
            self._queue.extend((each, variable) for each in (value.__wrapped__, *results))
        elif issubclass(kind, variables.GENERATORS):
            if not isinstance(value, random.SystemRandom):
                self._hold(variables.RandomState(value, path))
        elif kind is numpy.ndarray:
            if (
                value.flags.writeable
                and 0 < value.nbytes <= _MAX_ARRAY_BYTES
                and value.dtype != "O"
            ):
                self._hold(variables.Array(value, path))
        elif kind.__module__ in ("builtins", "itertools") and issubclass(kind, Iterator):
            self.iterators += [variable] if variable and variable.get() is value else []
        elif parts := _parts_of(value):
            self._queue.extend((getattr(value, part, None), variable) for part in parts)
        else:
            self._visit_container(value, variable, path)
            if is_plain_object(value):
                self._visit_object(value, path)

    def _visit_container(self, value: Any, variable: Variable | None, path: str) -> None:
        if issubclass(type(value), dict):
            holder = self._hold(variables.Items(value, path))
            self._follow(holder, holder.read())
        elif issubclass(type(value), variables.COLLECTIONS):
            whole = Variable(self._hold(variables.Collection(value, path)), None)
            self._queue.extend((item, whole) for item in value)
        elif issubclass(type(value), tuple | frozenset):
            self._queue.extend((item, variable) for item in value)

    def _visit_object(self, value: Any, path: str) -> None:
        self._queue.append((type(value), None))
        is_module = isinstance(value, torch.nn.Module)
        if type(value).__dictoffset__ or isinstance(value, threading.local):
            attributes = dict(vars(value))
            for members in (attributes.pop(k) for k in MODULE_MEMBERS if k in attributes):
                if isinstance(members, dict):  # A scripted module has wrappers here.
                    self._follow(self._hold(variables.Attributes(members, path)), members)
            holder = self._hold(variables.Attributes(vars(value), path))
            self._follow(holder, attributes, only_named=not is_module)
        if hasattr(type(value), "__slots__") and not isinstance(value, tuple):
            holder = self._hold(variables.Fields(value, path))
            self._follow(holder, holder.read(), only_named=True)

    def _visit_function(self, function: types.FunctionType, variable: Variable | None) -> None:
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if id(cell) not in self.objects:
                self.objects[id(cell)] = cell
                holder = self._hold(variables.Cell(cell, name))
                self._follow(holder, holder.read())
        if _has_no_state_to_find(function.__globals__):
            return
        holder = self._hold(variables.Attributes(vars(function), function.__name__))
        self._follow(holder, vars(function))
        for defaults in (function.__defaults__, function.__kwdefaults__):
            self._queue.append((defaults, variable))
        self._visit_code(function.__code__, self._globals_of(function.__globals__))

    def _visit_code(self, code: types.CodeType, scope: variables.Globals) -> None:
        self.code[code] = None
        for name in code.co_names:
            if name not in scope.names:
                scope.names[name] = None
                self._queue.append((scope.target.get(name), Variable(scope, name)))
        for name in _imported_by(code):
            relative = f"{scope.target.get('__package__')}.{name}".rstrip(".")
            self._queue.extend((sys.modules.get(each), None) for each in (name, relative))
        for name in (*code.co_names, *(each for each in code.co_consts if type(each) is str)):
            self._names.add(name)
            for holder, value in self._unnamed.pop(name, ()):
                self._follow(holder, {name: value})
        for inner in code.co_consts:
            if type(inner) is types.CodeType:
                self._visit_code(inner, scope)

    def _follow(self, holder: Holder, values: Mapping[Any, Any], only_named: bool = False) -> None:
        for key, value in list(values.items()):
            if only_named and key not in self._names:
                self._unnamed[key].append((holder, value))
                continue
            if isinstance(holder, variables.Globals):
                if key in holder.names:
                    continue
                holder.names[key] = None
            self._queue.append((value, Variable(holder, key)))

    def _hold(self, holder: Holder) -> Holder:
        self.holders.append(holder)
        return holder

    def _globals_of(self, scope: dict[str, Any]) -> variables.Globals:
        if id(scope) not in self._globals:
            self._hold(self._globals.setdefault(id(scope), variables.Globals(scope)))
        return self._globals[id(scope)]


@functools.lru_cache(maxsize=4096)
def _imported_by(code: types.CodeType) -> list[str]:
    """The modules that a function imports in its body."""
    if dis.opmap["IMPORT_NAME"] not in code.co_code[::2]:
        return []
    return [each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"]
