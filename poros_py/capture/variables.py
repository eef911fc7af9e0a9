"""The places where Python code keeps a value between calls, and how to read and write each."""

import collections
import functools
import gc
import pickle
import random
import re
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy
import torch

from poros_py.frontends.torchscript.state import Attribute
from poros_py.graph.torch_private import pytree

MISSING: Any = object()
"""The value of a variable that does not exist."""
CachedFunction: Any = type(functools.cache(id))
GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator, torch.Generator)
COLLECTIONS = (list, collections.deque, set, bytearray)


class SizeKey(str):
    """Stands for a key of a dict that holds a symbolic size, which ends with its trace."""


class Holder:
    """An object that holds variables by key. `path` is how the model's code gets to it."""

    def __init__(self, target: Any, path: str) -> None:
        self.target = target
        self.path = path

    def read(self) -> dict[Any, Any]:
        raise NotImplementedError

    def write(self, key: Any, value: Any) -> None:
        raise NotImplementedError

    def path_of(self, key: Any) -> str:
        if key is None:
            return self.path
        return f"{self.path}.{key}" if self.path else str(key)

    def changes(self, before: Mapping[Any, Any]) -> list[Any]:
        """The keys whose values are no longer those of an earlier `read`."""
        now = self.read()
        return [
            k for k in {**before, **now} if not same(before.get(k, MISSING), now.get(k, MISSING))
        ]

    def restore(self, before: Mapping[Any, Any]) -> None:
        for key in self.changes(before):
            self.write(key, before.get(key, MISSING))


class Variable(NamedTuple):
    """An attribute, global, closure cell or dict item; or, with no key, a whole collection."""

    holder: Holder
    key: Any

    def get(self) -> Any:
        return self.holder.read().get(self.key, MISSING)

    def set(self, value: Any) -> None:
        self.holder.write(self.key, value)

    @property
    def name(self) -> str:
        """The last name on the way to it."""
        return str(["", *re.findall(r"[^\W\d]\w*", re.sub(r"\[.*?\]", "", str(self)))][-1])

    @property
    def is_memo(self) -> bool:
        """Whether it is an entry of a cache that no trace can be given."""
        return isinstance(self.holder, Memo) or isinstance(self.key, SizeKey)

    def __str__(self) -> str:
        return self.holder.path_of(self.key)


class Attributes(Holder):
    """The `__dict__` of an object, or a module's dict of buffers, parameters or children."""

    def read(self) -> dict[Any, Any]:
        if type(self.target) is dict:
            return self.target.copy()
        stored = dict(dict.items(self.target))
        return {key: stored[key] for key in self._base.__iter__(self.target)}

    def write(self, key: Any, value: Any) -> None:
        if value is not MISSING:
            self._base.__setitem__(self.target, key, value)
        elif dict.__contains__(self.target, key):
            self._base.__delitem__(self.target, key)

    def restore(self, before: Mapping[Any, Any]) -> None:
        super().restore(before)
        if not same(tuple(before), tuple(self._base.__iter__(self.target))):
            for key, value in before.items():
                self.write(key, MISSING)
                self.write(key, value)

    @property
    def _base(self) -> Any:
        """The class that stores the items. A subclass's own methods may make up other values."""
        return collections.OrderedDict if isinstance(self.target, collections.OrderedDict) else dict


class Items(Attributes):
    """A dict."""

    def path_of(self, key: Any) -> str:
        return f"its attribute {key.name}" if type(key) is Attribute else f"{self.path}[{key!r}]"


class Globals(Attributes):
    """Those of a Python module's globals that the model's code names."""

    def __init__(self, target: dict[str, Any]) -> None:
        super().__init__(target, "")
        self.names: dict[str, None] = {}

    def read(self) -> dict[Any, Any]:
        return {name: self.target[name] for name in self.names if name in self.target}

    def restore(self, before: Mapping[Any, Any]) -> None:
        Holder.restore(self, before)


class Fields(Holder):
    """The attributes of a class, or the `__slots__` of an object."""

    def read(self) -> dict[Any, Any]:
        if isinstance(self.target, type):
            return {k: v for k, v in vars(self.target).items() if not k.startswith("__")}
        members = (each for kind in type(self.target).__mro__ for each in vars(kind).values())
        names = [each.__name__ for each in members if type(each) is types.MemberDescriptorType]
        return {name: getattr(self.target, name) for name in names if hasattr(self.target, name)}

    def write(self, key: Any, value: Any) -> None:
        base: Any = type if isinstance(self.target, type) else object
        if value is MISSING:
            base.__delattr__(self.target, key)
        else:
            base.__setattr__(self.target, key, value)


class Cell(Holder):
    """A variable of a closure."""

    def read(self) -> dict[Any, Any]:
        try:
            return {self.path: self.target.cell_contents}
        except ValueError:
            return {}

    def write(self, key: Any, value: Any) -> None:
        if value is MISSING:
            del self.target.cell_contents
        else:
            self.target.cell_contents = value

    def path_of(self, key: Any) -> str:
        return self.path


class Collection(Holder):
    """A list, deque, set or bytearray, as one variable whose value is a tuple."""

    def read(self) -> dict[Any, Any]:
        return {None: tuple(self.target)}

    def write(self, key: Any, value: Any) -> None:
        self.target.clear()
        (self.target.update if isinstance(self.target, set) else self.target.extend)(value)


class Array(Holder):
    """A NumPy array, as one variable whose value is its bytes."""

    def read(self) -> dict[Any, Any]:
        return {None: self.target.tobytes()}

    def write(self, key: Any, value: Any) -> None:
        self.target[...] = numpy.frombuffer(value, self.target.dtype).reshape(self.target.shape)


class RandomState(Holder):
    """A generator of random numbers, as one variable whose value is its pickled state."""

    def read(self) -> dict[Any, Any]:
        match self.target:
            case random.Random():
                state: Any = self.target.getstate()
            case numpy.random.Generator():
                state = self.target.bit_generator.state
            case numpy.random.RandomState():
                state = self.target.get_state(legacy=False)
            case _:
                state = self.target.get_state().numpy()
        return {None: pickle.dumps(state)}

    def write(self, key: Any, value: Any) -> None:
        state = pickle.loads(value)
        match self.target:
            case random.Random():
                self.target.setstate(state)
            case numpy.random.Generator():
                self.target.bit_generator.state = state
            case numpy.random.RandomState():
                self.target.set_state(state)
            case _:
                self.target.set_state(torch.from_numpy(state))


class Memo(Holder):
    """The results that `functools.cache` or `lru_cache` holds. They can only be removed.

    `cache_clear` would also drop what was there before, which may be costly or random. So this
    reaches the cache's dict through the garbage collector.
    """

    def read(self) -> dict[Any, Any]:
        referents, entries = self._internals()
        if self.target.cache_info().maxsize is None:
            return dict(entries)
        # A bounded cache maps keys to links, and shows the collector each key, then its result.
        results = dict(zip(map(id, referents), referents[1:], strict=False))
        return {key: results.get(id(key)) for key in entries}

    def changes(self, before: Mapping[Any, Any]) -> list[Any]:
        """The new entries that can matter to a call: tensors that are not keyed by tensors."""
        added = ((key, value) for key, value in self.read().items() if key not in before)
        return [key for key, value in added if holds_tensors(value) and not holds_tensors(key)]

    def restore(self, before: Mapping[Any, Any]) -> None:
        _, entries = self._internals()
        added = [key for key in entries if key not in before]
        if added and not before:
            self.target.cache_clear()
        for key in added:
            entries.pop(key, None)

    def path_of(self, key: Any) -> str:
        return self.path

    def _internals(self) -> tuple[list[Any], dict[Any, Any]]:
        referents = gc.get_referents(self.target)
        dicts = [x for x in referents if type(x) is dict and x is not vars(self.target)]
        return referents, dicts[-1]


def holds_tensors(value: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(value))


def same(first: Any, second: Any) -> bool:
    """Whether two values are one object, or equal numbers, strings or tuples of such."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(same, first, second))
    return type(first) in (int, float, str, bytes) and bool(first == second)
