"""Keeps the weights that engines have their own copies of on the host, until PyTorch needs them."""

import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from poros_py.graph.torch_private import pytree
from poros_py.optimizing.digests import set_data
from poros_py.optimizing.torch_private import without_overrides
from poros_py.optimizing.writes import is_dense

MIN_BYTES = 2**16
DEVICE_TYPES = ("cuda",)
_ATTRIBUTES = (
    *("device", "dtype", "grad", "is_cpu", "is_cuda", "is_leaf", "is_meta", "layout", "nbytes"),
    *("ndim", "requires_grad", "shape"),
)
_METHODS = ("dim", "element_size", "is_complex", "is_floating_point", "numel", "size")
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES),
    *(getattr(Tensor, name) for name in _METHODS),
}
_ON_HOST = WeakIdKeyDictionary()
_LOCK = threading.RLock()


class Parked(nn.Parameter):
    """A parameter with its device, dtype and shape, but no memory there.

    Any use of its values brings them back for good, and makes it a plain parameter again.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _NEED_NO_VALUES:
            bring_back(pytree.tree_leaves((args, kwargs)))
        with without_overrides():
            return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: Any) -> Any:
        bring_back([self])
        return nn.Parameter.__deepcopy__(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        bring_back([self])
        return nn.Parameter.__reduce_ex__(self, protocol)


def park(module: nn.Module) -> None:
    """Parks the module's large parameters. TorchScript and cuDNN would read them unseen."""
    for owner in module.modules():
        if isinstance(owner, torch.jit.ScriptModule | nn.RNNBase):
            continue
        for each in owner.parameters(recurse=False):
            is_plain = type(each) is nn.Parameter and is_dense(each) and each.is_floating_point()
            if is_plain and each.device.type in DEVICE_TYPES and each.nbytes >= MIN_BYTES:
                _ON_HOST[each] = each.detach().to("cpu", copy=True)
                set_data(each, each.new_full((), torch.nan).expand(each.shape))
                each.__class__ = Parked


def bring_back(values: Iterable[Any]) -> None:
    """Gives those of the values that are parked their memory again."""
    with _LOCK, torch.inference_mode(False), without_overrides():
        for each in values:
            if type(each) is Parked:
                set_data(each, _ON_HOST[each].to(each.device))
                each.__class__ = nn.Parameter  # type: ignore[assignment]
                del _ON_HOST[each]
