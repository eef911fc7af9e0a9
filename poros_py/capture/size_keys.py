"""Lets a model key a cache by a dynamic size, which PyTorch refuses to hash.

Such a key equals no earlier one, so the trace fills the entry anew. That is right for a cache, and
wrong for `n in {1, 2}`. So each line that hashes a size must name a cache that gains such an entry.
A line that is ready for PyTorch's `TypeError`, as the cache of einops is, gets that.
"""

import contextlib
import dis
import functools
import itertools
import os
import re
import sys
from collections.abc import Iterator, Set
from contextvars import ContextVar
from types import CodeType
from typing import Any

import torch

from poros_py.errors import PorosError
from poros_py.graph import origin
from poros_py.graph.switches import Switch, attribute

_lines: ContextVar[list[str] | None] = ContextVar("lines", default=None)
_HASH: Any = torch.SymInt.__hash__


def _hash(size: Any) -> int:
    lines, caller = _lines.get(), sys._getframe(1)
    filename = caller.f_code.co_filename
    if lines is not None and origin.is_users_file(filename):
        if _expects_type_error(caller.f_code, caller.f_lasti):
            return int(_HASH(size))
        lines.append(origin.source_line(filename, caller.f_lineno))
    elif lines is None or os.path.dirname(filename) != os.path.dirname(__file__):
        return int(_HASH(size))
    return hash(size.node.expr)


@functools.lru_cache(maxsize=256)
def _expects_type_error(code: CodeType, offset: int) -> bool:
    """Whether the instruction is in a `try` whose first handler is `except TypeError`."""
    bytecode: Any = dis.Bytecode(code)
    handlers = {x.target for x in bytecode.exception_entries if x.start <= offset < x.end}
    pairs = itertools.pairwise(bytecode)
    return any(first.offset in handlers and then.argval == "TypeError" for first, then in pairs)


_hashable = Switch(attribute(torch.SymInt, "__hash__", _hash)).held


@contextlib.contextmanager
def hashing_sizes() -> Iterator[list[str]]:
    """Gives the lines at which the model hashes a size meanwhile."""
    lines: list[str] = []
    token = _lines.set(lines)
    try:
        with _hashable():
            yield lines
    finally:
        _lines.reset(token)


def holds_a_size(key: Any) -> bool:
    parts = key if isinstance(key, tuple) else [key]
    return any(isinstance(x, torch.SymInt) or (x is not key and holds_a_size(x)) for x in parts)


def refuse_other_lookups(lines: list[str], caches: Set[str]) -> None:
    """Raises unless each of the lines names one of the caches."""
    for line in lines:
        if caches.isdisjoint(re.findall(r"\w+", line.partition(": ")[2])):
            raise PorosError(
                f"a dynamic size is looked up in a dict or a set at {line}; "
                "compare it with ==, or compile for one size of that axis"
            )
