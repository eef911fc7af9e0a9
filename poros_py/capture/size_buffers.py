"""Follows sizes that a model computes in 0-d tensors, as EnCodec and Mimi do their padding.

They start from int buffers that are settings: in no state dict, and never written to. What follows
from those and from sizes is a number that the trace knows, where Python asks for one.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

_EXACT = 2**22
"""Below this, float32's rounding moves no quotient of ints across a whole number."""
_READS: dict[str, Callable[[Any], Any]] = {
    "item": lambda number: number,
    "__bool__": bool,
    "__int__": int,
    "__index__": int,
}
_ON_INTS: dict[str, Callable[..., Any]] = {
    spelling: getattr(operator, name)
    for name in ("mul", "floordiv", "neg", "eq", "ne", "lt", "le", "gt", "ge")
    for spelling in (name, f"__{name}__")
} | {"maximum": torch.sym_max, "minimum": torch.sym_min}


class _Ratio(NamedTuple):
    top: Any
    bottom: int = 1


def size_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that may be such settings, by their names."""
    if isinstance(model, torch.jit.ScriptModule):
        return {}
    buffers = model.named_buffers(remove_duplicate=False)
    found = {name: x for name, x in buffers if x.dtype == torch.int64 and not x.ndim}
    saved = model.state_dict().keys() if found else ()
    return {name: x for name, x in found.items() if name not in saved and not x.is_meta}


class KnownSizes(TorchFunctionMode):
    """`seeds` are the traced buffers with their values."""

    def __init__(self, seeds: Sequence[tuple[torch.Tensor, int]]) -> None:
        super().__init__()
        self._known = {id(tensor): (tensor, _Ratio(value)) for tensor, value in seeds}

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _READS and (known := self._ratio(args[0])) and not args[0].is_floating_point():
            return _READS[name](known.top)
        if func in (F.pad, torch.Tensor.__getitem__) and len(args) > 1:
            args = (args[0], self._with_numbers(args[1]), *args[2:])
        result = func(*args, **kwargs)
        operands = [self._ratio(each) for each in args if not isinstance(each, torch.dtype)]
        is_scalar = isinstance(result, torch.Tensor) and not result.ndim and not kwargs
        ratio = _computed(name, result.dtype, *operands) if is_scalar and all(operands) else None
        if ratio and any(id(each) in self._known for each in args):
            self._known[id(result)] = result, ratio
        elif name != "__get__" or isinstance(result, torch.Tensor):
            for each in (*args, *kwargs.values()):  # It may have been written to, or have a view.
                self._known.pop(id(each), None)
        return result

    def _ratio(self, value: Any) -> _Ratio | None:
        if type(value) in (int, torch.SymInt):
            return _Ratio(value)
        return self._known[id(value)][1] if id(value) in self._known else None

    def _with_numbers(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._with_numbers, value))
        if isinstance(value, slice):
            return slice(*map(self._with_numbers, (value.start, value.stop, value.step)))
        is_int = id(value) in self._known and value.dtype == torch.int64
        return self._known[id(value)][1].top if is_int else value


def _computed(name: str, dtype: torch.dtype, *operands: Any) -> _Ratio | None:
    """What an op gives, if that is known exactly."""
    if not operands or any(isinstance(x.top, bool | torch.SymBool) for x in operands):
        return None
    (top, bottom), (other, others_bottom) = operands[0], operands[-1]
    made = None
    if name in ("add", "sub", "__rsub__") and len(operands) == 2 and 1 in (bottom, others_bottom):
        first, second = top * others_bottom, other * bottom
        total = first + second if name == "add" else first - second
        made = _Ratio(-total if name == "__rsub__" else total, bottom * others_bottom)
    elif name in ("ceil", "floor"):
        made = _Ratio((top + (bottom - 1) * (name == "ceil")) // bottom)
    elif bottom == others_bottom == 1:
        if name == "div" and type(other) is int and other > 0:
            made = _Ratio(top, other)
        elif name in _ON_INTS:
            made = _Ratio(_ON_INTS[name](*(each.top for each in operands)))
        elif name in ("to", "long") and len(operands) == 1 and dtype == torch.int64:
            made = _Ratio(top)
    if made and dtype.is_floating_point:
        return made if dtype == torch.float32 and -_EXACT < made.top < _EXACT else None
    return made
