"""Python objects in a call, such as a key-value cache, as pytrees of their attributes.

The classes here are registered pytree nodes, and saved files hold their names. The user's own
classes are never registered, since their libraries may want to do that differently.
"""

import collections
import enum
import functools
import sys
import types
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from poros_py.errors import PorosError
from poros_py.graph.inputs import Input
from poros_py.graph.torch_private import pytree, pytree_node_of

Path = tuple[Any, ...]
"""The keys, positions and attribute names that lead to a part of a value."""
Parts = dict[Any, Any]

_LIBRARIES = sys.stdlib_module_names | {"numpy", "paddle", "sympy", "torch"}
_PLAIN = (types.SimpleNamespace, collections.UserDict, collections.UserList)
_PLAIN_MAKERS: tuple[Any, ...] = (object.__new__, types.SimpleNamespace.__new__)
_LEAVES = frozenset({torch.Tensor, Input, bool, int, float, str, type(None), torch.device})
_LOCAL_CLASSES = weakref.WeakValueDictionary[tuple[str, str], type]()
"""Those that their names do not lead to, as they were defined in a function."""


@dataclass(eq=False)
class Instance:
    """An object, by the name of its class and its attributes.

    It also stands in for a result whose class is not imported, and may be passed back as one.
    """

    class_name: tuple[str, str]
    attributes: Parts

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["attributes"][name]
        except KeyError:
            raise AttributeError(name) from None


class Table(dict[Any, Any]):
    """A dict inside an object. Unlike a plain one, it matches only keys in the same order."""


@dataclass(frozen=True)
class Named:
    """A class, a function or a member of an enum, by its module and its name there."""

    module: str
    name: str


@dataclass(frozen=True)
class Reference:
    """An object that is also held elsewhere, by the path to that place."""

    path: Path


def _register(kind: type, key: Any, take_apart: Any, put_together: Any) -> None:
    def flatten(node: Any) -> tuple[list[Any], Any]:
        parts, context = take_apart(node)
        return list(parts.values()), (tuple(parts), context)

    def with_keys(node: Any) -> tuple[list[Any], Any]:
        values, context = flatten(node)
        return list(zip(map(key, context[0]), values, strict=True)), context

    def unflatten(values: Any, context: Any) -> Any:
        return put_together(dict(zip(context[0], values, strict=True)), context[1])

    pytree.register_pytree_node(kind, flatten, unflatten, flatten_with_keys_fn=with_keys)


_register(
    Instance,
    pytree.GetAttrKey,
    lambda node: (node.attributes, node.class_name),
    lambda attributes, class_name: Instance(class_name, attributes),
)
_register(Table, pytree.MappingKey, lambda node: (node, None), lambda items, _: Table(items))
_register(Named, None, lambda node: ({}, (node.module, node.name)), lambda _, name: Named(*name))
_register(Reference, None, lambda node: ({}, node.path), lambda _, path: Reference(path))


@functools.lru_cache(maxsize=1024)
def _is_plain_class(kind: type) -> bool:
    """Whether attributes are all that there is to its instances."""
    bases = [each for each in kind.__mro__ if each is not object and each not in _PLAIN]
    foreign = [each for each in bases if str(each.__module__).partition(".")[0] in _LIBRARIES]
    return (
        kind not in (object, Input)
        and kind.__new__ in _PLAIN_MAKERS
        and all(each.__module__ in ("abc", "collections.abc", "typing") for each in foreign)
    )


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    slots = (name for name, member in members if isinstance(member, types.MemberDescriptorType))
    return [name for name in slots if name != "__dict__"]


def is_object(value: Any) -> bool:
    """Whether the value is known by its attributes, and is no pytree of its own."""
    kind: type = type(value)
    return kind is Instance or (_is_plain_class(kind) and pytree_node_of(value) is None)


def is_mutable(value: Any) -> bool:
    kind: type = type(value)
    return isinstance(value, list | dict | collections.deque) or (
        kind not in (Named, Reference) and _is_plain_class(kind)
    )


def parts_of(value: Any) -> Parts | None:
    """What an object or a pytree node holds itself. None for anything else."""
    if type(value) in _LEAVES:
        return None
    if type(value) is Instance:
        return dict(value.attributes)
    if (node := pytree_node_of(value)) is not None:
        if type(value) in (dict, Table, collections.OrderedDict, collections.defaultdict):
            return dict(value)
        return dict(enumerate(node.flatten_fn(value)[0]))
    return _attributes_of(value) if is_object(value) else None


def _attributes_of(value: Any) -> Parts:
    kind: type = type(value)
    slots = {name: getattr(value, name) for name in _slots_of(kind) if hasattr(value, name)}
    return dict(sorted({**getattr(value, "__dict__", {}), **slots}.items()))


def _with_parts(like: Any, parts: Parts) -> Any:
    node = pytree_node_of(like)
    return node.unflatten_fn(list(parts.values()), node.flatten_fn(like)[1])


def part_at(root: Any, path: Path) -> Any:
    for key in path:
        root = root[key] if type(root) in (dict, list, tuple) else (parts_of(root) or {})[key]
    return root


def set_attributes(target: Any, attributes: Mapping[str, Any]) -> None:
    """Gives an object these attributes and no others, past any `__setattr__` of its own."""
    held = target.attributes if type(target) is Instance else getattr(target, "__dict__", {})
    held.clear()
    held.update(attributes)
    kind: type = type(target)
    for name in _slots_of(kind):
        if name in held:
            object.__setattr__(target, name, held.pop(name))
        elif hasattr(target, name):
            object.__delattr__(target, name)


class Opener:
    """Makes pytrees of values. `seen` has the path of what is to become a reference, by its id."""

    def __init__(self, seen: Mapping[int, Path] | None = None) -> None:
        self._seen = dict(seen or {})
        self._alive: list[Any] = []
        """What has an id in `seen`, which must not pass to another object meanwhile."""

    def open(self, value: Any, path: Path = (), is_inside: bool = False) -> Any:
        if type(value) in _LEAVES:
            return value
        if id(value) in self._seen:
            return Reference(self._seen[id(value)])
        if (parts := parts_of(value)) is None:
            return _named(value) or value
        is_instance = is_object(value)
        if is_instance or (is_inside and is_mutable(value)):
            self._seen[id(value)] = path
            self._alive.append(value)
        is_inside = is_inside or is_instance
        parts = {key: self.open(part, (*path, key), is_inside) for key, part in parts.items()}
        if is_instance:
            return Instance(_class_name(value), parts)
        return Table(parts) if is_inside and type(value) is dict else _with_parts(value, parts)


def opened(value: Any) -> Any:
    """A copy in which each object is a pytree node. Tensors and other leaves are not copied."""
    return Opener().open(value)


def closed(tree: Any, outside: Mapping[Any, Any] | None = None) -> Any:
    """The value that `opened` made this of, with new objects in it.

    A reference whose path starts with a key of `outside` leads to a part of that, as it is.
    """
    made: dict[int, tuple[Any, Any]] = {}

    def close(node: Any) -> Any:
        kind = type(node)
        if kind in _LEAVES:
            return node
        if id(node) in made:
            return made[id(node)][1]
        if kind is Reference:
            is_outside = outside is not None and node.path[0] in outside
            return part_at(outside, node.path) if is_outside else close(part_at(tree, node.path))
        if kind is Named:
            return node if (found := _found(node.module, node.name)) is None else found
        if kind is Instance:
            cls: Any = _found(*node.class_name) or _LOCAL_CLASSES.get(node.class_name)
            new = cls.__new__(cls) if cls else Instance(node.class_name, {})
            made[id(node)] = node, new
            set_attributes(new, {name: close(part) for name, part in node.attributes.items()})
            return new
        if pytree_node_of(node) is None:
            return node
        parts = {key: close(part) for key, part in (parts_of(node) or {}).items()}
        made[id(node)] = node, parts if kind is Table else _with_parts(node, parts)
        return made[id(node)][1]

    return close(tree)


def has_objects(tree: Any) -> bool:
    """Whether a pytree's structure has one of the nodes of this module."""
    return tree.type in (Instance, Named, Reference) or any(map(has_objects, tree.children()))


def _class_name(value: Any) -> tuple[str, str]:
    if type(value) is Instance:
        return value.class_name
    name = type(value).__module__, type(value).__qualname__
    if "<locals>" in name[1] or name[0] not in sys.modules:
        _LOCAL_CLASSES[name] = type(value)
    elif _found(*name) is not type(value):
        raise PorosError(
            f"an object's class, {name[1]}, is not the one of that name in {name[0]}; "
            "if the class was defined again, make the object again too"
        )
    return name


def _named(value: Any) -> Named | None:
    if isinstance(value, enum.Enum):
        name = Named(type(value).__module__, f"{type(value).__qualname__}.{value.name}")
    elif isinstance(value, type | types.FunctionType):
        name = Named(value.__module__, value.__qualname__)
    else:
        return None
    return name if _found(name.module, name.name) is value else None


def _found(module: str, name: str) -> Any:
    """What has this name, if its module is imported already. Nothing is imported for it."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found
