"""Square roots and `divmod` of dynamic sizes, which PyTorch's symbolic numbers lack."""

import math
from typing import Any

import torch

from poros_py.graph.switches import Switch, attribute

_SQRT = math.sqrt


def _sqrt(value: Any, /) -> Any:
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat)
    return torch.sym_sqrt(value) if is_symbolic else _SQRT(value)


more_methods = Switch(
    attribute(torch.SymInt, "__divmod__", lambda a, b: (a // b, a % b)),
    attribute(torch.SymInt, "__rdivmod__", lambda b, a: (a // b, a % b)),
    # `numpy.sqrt` calls this method.
    *(attribute(kind, "sqrt", _sqrt) for kind in (torch.SymInt, torch.SymFloat)),
).held

symbolic_sqrt = Switch(attribute(math, "sqrt", _sqrt)).held
"""For a size with many values. Few get graph variants, where an engine can reshape by the root."""
