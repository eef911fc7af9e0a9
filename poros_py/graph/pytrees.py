"""Pytrees of tuples, lists, dicts and classes, told apart by name so that a file can hold them."""

import collections
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from poros_py.graph.torch_private import pytree, registered_pytree_types

Outline = Any
"""None for a leaf; else the class's module and name, its keys, its context and its children."""
_PLAIN = (tuple, list, dict, collections.OrderedDict)


class Record(collections.OrderedDict[Any, Any]):
    """Stands in for a class that is not imported. Fields are read by name, key or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        by_position = isinstance(key, int | slice) and not (isinstance(key, int) and key in self)
        return tuple(self.values())[key] if by_position else super().__getitem__(key)


def _is_dict(value: Any) -> bool:
    """Whether it is a kind of dict that pytrees match by key, whatever the order."""
    return type(value) in (dict, collections.OrderedDict, collections.defaultdict)


def key_orders(value: Any) -> Iterator[tuple[str, list[Any]]]:
    """The path and the keys of each dict in a pytree."""
    for path, leaf in pytree.tree_leaves_with_path(value, is_leaf=_is_dict):
        if _is_dict(leaf):
            yield (outer := pytree.keystr(path)), list(leaf)
            for key, item in leaf.items():
                yield from ((f"{outer}[{key!r}]{inner}", keys) for inner, keys in key_orders(item))


def reordered(value: Any, reorder: Callable[[list[Any]], list[Any]]) -> Any:
    """A copy of a pytree in which each dict has its keys in the order that `reorder` gives."""

    def copied(leaf: Any) -> Any:
        if not _is_dict(leaf):
            return leaf
        other = leaf.copy()
        other.clear()
        other.update((key, reordered(leaf[key], reorder)) for key in reorder(list(leaf)))
        return other

    return pytree.tree_map(copied, value, is_leaf=_is_dict)


def outline_of(tree: Any) -> Outline:
    if tree.is_leaf():
        return None
    kind, context = tree.type, tree.context
    if kind is collections.namedtuple:
        kind, context = context, None
        keys = list(kind._fields)
    elif kind is collections.defaultdict:
        kind, keys = dict, context[1]
        context = keys
    elif kind in _PLAIN:
        keys = context or list(range(tree.num_children))
    elif issubclass(kind, Record):
        keys, context = context
    else:
        keys = _keys_of(tree)
    children = list(map(outline_of, tree.children()))
    return [kind.__module__, kind.__qualname__, list(keys), context, children]


def _keys_of(tree: Any) -> list[Any]:
    count = tree.num_children
    node = registered_pytree_types()[tree.type]
    if node.flatten_with_keys_fn is None:
        return list(range(count))
    keyed, _ = node.flatten_with_keys_fn(node.unflatten_fn(list(range(count)), tree.context))
    return [dataclasses.astuple(key)[0] for key, _ in keyed]


def tree_of(outline: Outline) -> Any:
    """The pytree structure for an outline.

    It has each class itself where its module is imported already. Nothing is imported for it.
    """
    if outline is None:
        return pytree.tree_structure(0)
    module, name, keys, context, children = outline
    known = {(each.__module__, each.__qualname__): each for each in registered_pytree_types()}
    kind: Any = known.get((module, name))
    if kind is None or issubclass(kind, Record):
        if context is None and all(isinstance(key, str) for key in keys):
            kind, context = collections.namedtuple, _named_tuple(module, name, tuple(keys))
        else:
            kind, context = _record(module, name), (keys, context)
    return pytree.TreeSpec(kind, context, list(map(tree_of, children)))


def _named_tuple(module: str, name: str, fields: tuple[str, ...]) -> type:
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if (
        isinstance(found, type)
        and issubclass(found, tuple)
        and getattr(found, "_fields", None) == fields
    ):
        return found
    make: Any = collections.namedtuple
    made: type = make(name.rpartition(".")[2], fields, rename=True)
    made.__module__, made.__qualname__ = module, name
    return made


@functools.cache
def _record(module: str, name: str) -> type:
    made = type(name.rpartition(".")[2], (Record,), {"__module__": module, "__qualname__": name})
    pytree.register_pytree_node(
        made,
        lambda record: (list(record.values()), (list(record), None)),
        lambda values, context: made(zip(context[0], values, strict=True)),
        flatten_with_keys_fn=lambda record: (
            [(pytree.MappingKey(key), value) for key, value in record.items()],
            (list(record), None),
        ),
    )
    return made
