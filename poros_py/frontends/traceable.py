"""Other spellings for the calls that export cannot trace, as they read values on the host."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from poros_py.graph.torch_private import is_recording
from poros_py.network.registry import decomposition_for


def _masked_select(input: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Export bounds the result by the operand's size before it is broadcast."""
    return torch.masked_select(*torch.broadcast_tensors(input, mask))


def _decomposed(op: Any) -> Callable[..., Any]:
    def call(input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        definition = decomposition_for(op)
        assert definition is not None
        return definition(input, *args, **kwargs)

    return call


_REPLACEMENTS = {
    "masked_select": _masked_select,
    **{
        name: _decomposed(getattr(torch.ops.aten, name).default)
        for name in ("cov", "corrcoef", "quantile", "nanquantile")
    },
}
_SPELLINGS = {
    getattr(owner, name): replacement
    for name, replacement in _REPLACEMENTS.items()
    for owner in (torch, torch.Tensor)
}


class Traceable(TorchFunctionMode):
    """Enter it inside a trace."""

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_replaced = func in _SPELLINGS and "out" not in kwargs and is_recording()
        return (_SPELLINGS[func] if is_replaced else func)(*args, **kwargs)
