"""The table of evaluators, and the rules that several families share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from poros_py.network.binding import IS_RTX
from poros_py.network.records import Layer

_Function = TypeVar("_Function", bound=Callable[..., Tensor | Sequence[Tensor]])
_NARROW = (torch.float16, torch.bfloat16)
_TF32_DROPPED_BITS = 13

EVALUATORS: dict[str, Callable[..., Sequence[Tensor]]] = {}


class Fault(Exception):
    """What TensorRT rejects at run time or leaves undefined. The caller names the layer."""


def evaluates(*types: str, in_float32: bool = False) -> Callable[[_Function], _Function]:
    """Registers `function(layer, *inputs)`, where an empty input slot is None.

    With `in_float32`, 16-bit floats are widened on the way in and rounded on the way out.
    """

    def register(function: _Function) -> _Function:
        def evaluate(layer: Layer, *inputs: Any) -> Sequence[Tensor]:
            widen = in_float32 and inputs[0].dtype in _NARROW
            results = function(layer, *(map(_widened, inputs) if widen else inputs))
            if not isinstance(results, Tensor):
                return results
            return [
                results.to(inputs[0].dtype) if widen and results.is_floating_point() else results
            ]

        EVALUATORS.update(dict.fromkeys(types, evaluate))
        return function

    return register


def _widened(x: Tensor | None) -> Tensor | None:
    return x.float() if x is not None and x.dtype in _NARROW else x


def tf32(x: Tensor) -> Tensor:
    """Rounds float32 to the nearest value with 10 bits of mantissa, as tensor cores take it."""
    if x.dtype != torch.float32 or not IS_RTX:  # Classic TensorRT is never bound to use TF32.
        return x
    unit = 1 << _TF32_DROPPED_BITS
    rounded = (x.view(torch.int32) + unit // 2).bitwise_and_(-unit).view(torch.float32)
    # The carry can turn a NaN into a number. A sum finds NaNs faster than a mask does.
    return torch.where(x.isnan(), x, rounded) if x.sum().isnan() else rounded


def axes_of(mask: int) -> list[int]:
    return [axis for axis in range(mask.bit_length()) if mask >> axis & 1]


def setting(layer: Layer, parameter: str, override: Tensor | None) -> Any:
    """A parameter, or the values of the input that overrides it."""
    return layer[parameter] if override is None else override.tolist()


def along(values: Tensor, axis: int, rank: int) -> Tensor:
    """A vector shaped to broadcast along one axis."""
    return values.reshape([len(values) if index == axis else 1 for index in range(rank)])


def pad(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    """Pads the last axes. A negative amount crops."""
    amounts = [amount for pair in zip(before, after, strict=True) for amount in pair[::-1]][::-1]
    if not any(amounts):
        return x
    # Growing first allows a crop that reaches into the other side's padding.
    grown = torch.constant_pad_nd(x, [max(amount, 0) for amount in amounts], value)
    if min(amounts) >= 0:
        return grown
    return torch.constant_pad_nd(grown, [min(amount, 0) for amount in amounts])
