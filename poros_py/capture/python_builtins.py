"""`max`, `min` and `math.pow` as Python has them, where export's stand-ins give other results."""

import builtins
import functools
import math
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from poros_py.graph.switches import Switch, attribute

_POW = math.pow
_Function = Callable[..., Any]


def as_in_python() -> AbstractContextManager[None]:
    """To be entered inside an export, which has put its stand-ins in place by then."""
    return Switch(
        attribute(builtins, "max", _extreme(builtins.max, operator.gt, torch.amax)),
        attribute(builtins, "min", _extreme(builtins.min, operator.lt, torch.amin)),
        attribute(math, "pow", _pow),
    ).held()


def _extreme(exports: _Function, beats: _Function, reduce: _Function) -> _Function:
    """Python keeps its choice until a value beats it, so a NaN wins only if it comes first."""

    def of_two(kept: Any, new: Any) -> Any:
        pair = kept, new
        if any(map(_may_be_nan, pair)) and all(
            isinstance(each, torch.Tensor | int | float) for each in pair
        ):
            return torch.where(beats(new, kept), new, kept)
        return exports(kept, new)

    def extreme(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            return exports(*args, **kwargs)
        if len(args) != 1:
            return functools.reduce(of_two, args) if any(map(_is_tensor, args)) else exports(*args)
        if _is_tensor(x := args[0]):
            return reduce(torch.where(x.isnan(), x[0], x) if _may_be_nan(x) else x, 0)
        values = list(x)
        return functools.reduce(of_two, values) if any(map(_is_tensor, values)) else exports(values)

    return extreme


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def _may_be_nan(value: Any) -> bool:
    return _is_tensor(value) and value.dtype.is_floating_point


def _pow(base: Any, exponent: Any, /) -> Any:
    """Always a float. Export's is `**`, which keeps ints."""
    pair = base, exponent
    if any(map(_is_tensor, pair)):
        return (base * 1.0) ** exponent
    if any(isinstance(each, torch.SymInt | torch.SymFloat) for each in pair):
        return torch.sym_float(base**exponent)
    return _POW(base, exponent)
