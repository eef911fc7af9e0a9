"""Stand-ins that show whether a counter, a log or a random number is ever used."""

import threading
from collections.abc import Callable
from typing import Any, NoReturn

from poros_py.graph.origin import current_location
from poros_py.graph.torch_private import pytree

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_READS = (
    *("bool", "eq", "ne", "lt", "le", "gt", "ge", "hash", "index", "int", "float", "complex"),
    *("round", "len", "iter", "next", "reversed", "contains", "getitem", "array"),
)
_UPDATES = ("append", "appendleft", "extend", "extendleft", "add", "update", "clear")


class Spy:
    """A value that takes updates and arithmetic. Any other use is reported, and raises."""

    def __init__(self, on_read: Callable[[str], None]) -> None:
        self._on_read = on_read

    def _read(self, *_: Any, **__: Any) -> NoReturn:
        self._on_read(current_location())
        raise RuntimeError("the value changes from call to call")

    def _update(self, *_: Any, **__: Any) -> "Spy":
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return (lambda *_, **__: None) if name in _UPDATES else self._read()

    def __format__(self, _: str) -> str:
        return "?"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        next(leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Spy))._read()


for _name in _READS:
    setattr(Spy, f"__{_name}__", Spy._read)
for _name in (*_ARITHMETIC, *(f"r{each}" for each in _ARITHMETIC), "neg", "abs", "setitem"):
    setattr(Spy, f"__{_name}__", Spy._update)


class GeneratorSpy:
    """Stands for a generator of random numbers or one of its methods: each draw gives a `Spy`.

    Other threads get the real thing, since the generator may be the process's own.
    """

    def __init__(self, real: Any, spy: Spy) -> None:
        self._real, self._spy, self._thread = real, spy, threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        real = getattr(self._real, name)
        return GeneratorSpy(real, self._spy) if threading.get_ident() == self._thread else real

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return self._real(*args, **kwargs)
        return self._spy._read() if self._real.__name__ == "shuffle" else self._spy
