"""Square roots and `divmod` of dynamic sizes, which PyTorch's symbolic numbers lack."""

import functools
import math
from typing import Any

import torch

from poros_py.graph.switches import Setting, Switch

_SQRT = math.sqrt


def _attribute(owner: Any, name: str, value: Any) -> Setting:
    def write(new: Any) -> None:
        if new is None:
            delattr(owner, name)
        else:
            setattr(owner, name, new)

    return Setting(functools.partial(vars(owner).get, name), write, value)


def _sqrt(value: Any, /) -> Any:
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat)
    return torch.sym_sqrt(value) if is_symbolic else _SQRT(value)


more_methods = Switch(
    _attribute(torch.SymInt, "__divmod__", lambda a, b: (a // b, a % b)),
    _attribute(torch.SymInt, "__rdivmod__", lambda b, a: (a // b, a % b)),
    # `numpy.sqrt` calls this method.
    *(_attribute(kind, "sqrt", _sqrt) for kind in (torch.SymInt, torch.SymFloat)),
).held

symbolic_sqrt = Switch(_attribute(math, "sqrt", _sqrt)).held
"""For a size with many values. Few get graph variants, where an engine can reshape by the root."""
