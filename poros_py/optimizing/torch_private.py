"""The private PyTorch names that only this package uses."""

from typing import Any

import torch
from torch.nn.modules import module as _modules
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "global_hooks", "hooks_of", "without_overrides", "write_counts"]

without_overrides = torch._C.DisableTorchFunctionSubclass
"""A scope in which a subclass's `__torch_function__` is not called."""


def hooks_of(module: torch.nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The live tables of the hooks that run before and after its `forward`."""
    return module._forward_pre_hooks, module._forward_hooks


def global_hooks() -> bool:
    """Whether a forward hook is registered for all modules."""
    return bool(_modules._global_forward_hooks or _modules._global_forward_pre_hooks)


def write_counts(tensors: list[torch.Tensor]) -> list[int]:
    """For each tensor, a count that goes up with each write. None may be an inference tensor."""
    return [each._version for each in tensors]
