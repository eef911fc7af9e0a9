"""The value of a variable, less its tensors' contents, so that it can be compared and made again.

`pickle` does the traversal. Tensors, and objects that must keep their identity, stay out of it.
"""

import collections
import io
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from poros_py.capture.reachable import Reachable, is_plain_object
from poros_py.graph.importing import SYMBOLIC_TYPES
from poros_py.graph.types import TensorType

_NATIVE = (type(None), bool, int, float, complex, tuple, frozenset, slice, range, numpy.generic)
_CONTAINERS = (list, dict, set, collections.deque, bytearray, numpy.ndarray)
_INTERNED = (str, bytes, torch.device)
_TENSOR = -1
_ANY_SIZE = 2


@dataclass(frozen=True)
class Frozen:
    """A value whose tensors are reduced to their types. Sizes are those of the trace's example."""

    structure: bytes
    types: tuple[TensorType, ...]
    devices: tuple[torch.device, ...]
    has_dynamic_shape: bool = field(default=False, compare=False)
    has_dynamic_number: bool = field(default=False, compare=False)


class Freezer:
    """Freezes and thaws the values of one model's variables."""

    def __init__(self, reachable: Reachable) -> None:
        self._reachable = reachable
        self._objects: list[Any] = []
        self._positions: dict[Any, int] = {}

    def freeze(self, value: Any, is_initial: bool = False) -> tuple[Frozen, list[torch.Tensor]]:
        """The frozen value, and its tensors.

        An initial value's containers are copied, unless something else holds them too.
        """
        tensors: list[torch.Tensor] = []
        numbers: list[Any] = []

        def persistent_id(part: Any) -> Any:
            if isinstance(part, torch.Tensor):
                tensors.append(part)
                return _TENSOR
            if isinstance(part, SYMBOLIC_TYPES):
                numbers.append(part)
            if type(part) in (bool, int, float, *SYMBOLIC_TYPES):
                return pickle.dumps(_example(part))
            return None if self._is_copied(part, is_initial) else self._position(part)

        pickler = type("Pickler", (pickle.Pickler,), {"persistent_id": staticmethod(persistent_id)})
        pickler(file := io.BytesIO(), protocol=4).dump(value)
        frozen = Frozen(
            file.getvalue(),
            tuple(TensorType(each.dtype, tuple(map(_example, each.shape))) for each in tensors),
            tuple(each.device for each in tensors),
            any(isinstance(size, torch.SymInt) for each in tensors for size in each.shape),
            bool(numbers),
        )
        return frozen, tensors

    def thaw(self, frozen: Frozen, tensors: Iterator[torch.Tensor]) -> Any:
        def load(key: Any) -> Any:
            if isinstance(key, bytes):
                return pickle.loads(key)
            return next(tensors) if key == _TENSOR else self._objects[key]

        unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": staticmethod(load)})
        return unpickler(io.BytesIO(frozen.structure)).load()

    def _is_copied(self, value: Any, is_initial: bool) -> bool:
        if isinstance(value, _NATIVE):
            return True
        if id(value) in self._reachable.objects:
            is_shared = len(self._reachable.referrers[id(value)]) > 1
            if not is_initial or is_shared or isinstance(value, torch.nn.Module):
                return False
        return isinstance(value, _CONTAINERS) or (
            is_plain_object(value) and not isinstance(value, type)
        )

    def _position(self, value: Any) -> int:
        key = (type(value), value) if isinstance(value, _INTERNED) else id(value)
        if key not in self._positions:
            self._positions[key] = len(self._objects)
            self._objects.append(value)
        return self._positions[key]


def _example(number: Any) -> Any:
    """The number at the traced sizes. One that depends on data has no such value."""
    if not isinstance(number, SYMBOLIC_TYPES):
        return number
    hint = number.node.hint
    return number.node.pytype(_ANY_SIZE if hint is None else hint)
