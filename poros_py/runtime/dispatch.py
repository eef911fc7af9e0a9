"""Sends a call to the executable that holds for its sizes."""

from collections.abc import Sequence
from typing import Any

import torch

from poros_py.errors import PorosError
from poros_py.graph.guards import all_hold, first_broken
from poros_py.graph.signature import Signature
from poros_py.graph.symbols import Sizes
from poros_py.runtime.executable import Executable

MAX_REMEMBERED_SHAPES = 1024


class Dispatcher:
    """Takes calls as the source does. `home` is where results go if no tensor is passed."""

    def __init__(
        self, signature: Signature, executables: Sequence[Executable], home: torch.device
    ) -> None:
        self._signature = signature
        self._executables = tuple(executables)
        self._home = home
        self._chosen: dict[Any, tuple[Executable, Sizes]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = self._signature.flatten(args, kwargs)
        key = tuple([(t.shape, t.dtype) if isinstance(t, torch.Tensor) else None for t in tensors])
        executable, sizes = self._chosen.get(key) or self._choose(key, tensors)
        result = executable(tensors, sizes, home_of(tensors, self._home))
        return self._signature.returned(result, args, kwargs)

    def _choose(self, key: Any, tensors: Sequence[Any]) -> tuple[Executable, Sizes]:
        sizes = self._signature.sizes(tensors)
        executable = next(
            (each for each in self._executables if all_hold(each.guards, sizes)), None
        )
        if executable is None:
            broken = first_broken([each.guards for each in self._executables], sizes)
            values = ", ".join(f"{s} is {sizes[s]}" for s in sizes if s in broken.condition.atoms())
            raise PorosError(f"the model needs {broken}, but {values}; pass sizes that meet it")
        if len(self._chosen) >= MAX_REMEMBERED_SHAPES:
            self._chosen.clear()
        self._chosen[key] = executable, sizes
        return executable, sizes


def home_of(tensors: Sequence[torch.Tensor], default: torch.device) -> torch.device:
    """The inputs' device. PyTorch lets a CPU scalar go along with GPU tensors, so a GPU wins."""
    for tensor in tensors:
        if tensor.is_cuda:
            return tensor.device
    return tensors[0].device if tensors else default
