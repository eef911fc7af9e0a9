"""The private PyTorch names that only this package uses."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.modules import module as _modules
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]

without_overrides = torch._C.DisableTorchFunctionSubclass
"""A scope in which a subclass's `__torch_function__` is not called."""
is_copy_on_write: Callable[[torch.Tensor], bool] = vars(torch._C)["_is_cow_tensor"]
address_of: Callable[[torch.Tensor], int] = vars(torch._C)["_data_address"]
"""Of the tensor's storage. Unlike `data_ptr`, it does not count as a write."""


def make_copy_on_write(tensor: torch.Tensor) -> None:
    """Marks its storage until something asks for a pointer to write through.

    The clone is dropped, so no memory is ever copied. Raises for memory that is not PyTorch's own.
    """
    torch._lazy_clone(tensor)


@functools.cache
def mark_multi_tensor_writes() -> object:
    """Makes the `_foreach` ops and fused optimizers end the copy-on-write state, from now on.

    Their CUDA kernels write through pointers that they ask for as read-only.
    """
    library = torch.library.Library("aten", "IMPL")
    later = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def marking(op: Any, keys: Any, written: list[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        for each in written:
            if type(each) in (torch.Tensor, torch.nn.Parameter) and each.layout == torch.strided:
                each.data_ptr()
        return op.redispatch(keys & later, written, *args, **kwargs)

    for name in torch._C._dispatch_get_all_op_names():
        if found := re.fullmatch(r"aten::(_(?:foreach|fused)_\w+_)(?:\.(\w+))?", name):
            op = getattr(getattr(torch.ops.aten, found[1]), found[2] or "default")
            library.impl(op, functools.partial(marking, op), "BackendSelect", with_keyset=True)
    return library


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors use the storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def hooks_of(module: torch.nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The live tables of the hooks that run before and after its `forward`."""
    return module._forward_pre_hooks, module._forward_hooks


def global_hooks() -> bool:
    """Whether a forward hook is registered for all modules."""
    return bool(_modules._global_forward_hooks or _modules._global_forward_pre_hooks)


def is_transformed() -> bool:
    """Whether this is inside `torch.func`'s `vmap`, `jvp` or the like, or forward-mode AD."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def write_counts(tensors: list[torch.Tensor]) -> list[int]:
    """For each tensor, a count that goes up with each write. None may be an inference tensor."""
    return [each._version for each in tensors]
