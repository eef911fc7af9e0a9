"""PyTorch's quantization modules and quantized tensors, traced as fake quantization of floats."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.ao.quantization import FakeQuantize, FusedMovingAvgObsFakeQuantize

from poros_py.capture.reachable import Reachable
from poros_py.capture.replacing import Replacements, replacing
from poros_py.errors import PorosError
from poros_py.graph.origin import current_location

_INTEGERS = {torch.quint8: torch.uint8, torch.qint8: torch.int8}
_WAY_OUT = (
    "compile the model from before convert(), with its observers disabled, or the one that "
    "convert_to_reference_fx or convert_pt2e gives"
)
_settled: ContextVar[frozenset[int]] = ContextVar("settled", default=frozenset())
"""The ids of the quantizers whose scales no longer change. A trace cannot read their switches."""


@contextlib.contextmanager
def settled_quantizers(reachable: Reachable) -> Iterator[None]:
    """Traces each `FakeQuantize` whose observer is disabled as its op alone."""
    found = [each for each in reachable.objects.values() if issubclass(type(each), FakeQuantize)]
    token = _settled.set(frozenset(map(id, filter(_is_settled, found))))
    try:
        with _FORWARDS.held(reachable) if found else contextlib.nullcontext():
            yield
    except AttributeError as error:
        if "PackedParams" not in str(error):
            raise
        raise PorosError(
            f"the model's int8 weights are packed for PyTorch's CPU kernels; {_WAY_OUT}"
        ) from error
    finally:
        _settled.reset(token)


def _is_settled(quantizer: Any) -> bool:
    if quantizer.observer_enabled[0] or quantizer.scale.is_meta:
        return False
    if not isinstance(quantizer, FusedMovingAvgObsFakeQuantize):
        return True
    # Each call of this one computes its scale again, from the range that it has observed.
    if quantizer.activation_post_process.min_val.numel() != quantizer.scale.numel():
        return False
    trial = copy.deepcopy(quantizer)
    axis = trial.ch_axis if trial.is_per_channel else 0
    trial.forward(trial.scale.new_zeros([1] * axis + [trial.scale.numel(), 1]))
    return trial.scale.equal(quantizer.scale) and trial.zero_point.equal(quantizer.zero_point)


def _forward(original: Callable[..., Tensor], quantizer: Any, X: Tensor) -> Tensor:
    if id(quantizer) not in _settled.get():
        if isinstance(quantizer, FusedMovingAvgObsFakeQuantize):
            return original(quantizer, X)
        raise PorosError(
            f"a {type(quantizer).__name__} still observes, so each call changes its scale; "
            "call model.apply(torch.ao.quantization.disable_observer) first"
        )
    observer = quantizer.activation_post_process
    axis = quantizer.ch_axis if quantizer.is_per_channel else None
    settings = (quantizer.scale, quantizer.zero_point, axis, observer.quant_min, observer.quant_max)
    return torch.where(quantizer.fake_quant_enabled[0] == 1, _snapped(X, *settings), X)


_FORWARDS = Replacements(
    replacing(FakeQuantize, "forward", _forward),
    replacing(FusedMovingAvgObsFakeQuantize, "forward", _forward),
)


def _snapped(x: Tensor, scale: Any, zero: Any, axis: int | None, low: int, high: int) -> Tensor:
    if axis is None:
        return torch.fake_quantize_per_tensor_affine(x, scale, zero, low, high)
    return torch.fake_quantize_per_channel_affine(x, scale, zero, axis, low, high)


@dataclass(frozen=True)
class _Quantized:
    """Stands in a trace for a quantized tensor, which export does not have."""

    source: Tensor
    scale: Any
    zero: Any
    axis: int | None
    dtype: torch.dtype

    def dequantize(self) -> Tensor:
        if self.dtype not in _INTEGERS:
            _refuse(f"quantizes to {self.dtype}")
        limits, scale, zero = torch.iinfo(_INTEGERS[self.dtype]), self.scale, self.zero
        if isinstance(scale, Tensor):
            scale, zero = scale.float(), zero.float() if zero.is_floating_point() else zero.int()
        return _snapped(self.source, scale, zero, self.axis, limits.min, limits.max)

    def int_repr(self) -> Tensor:
        axes = 0 if self.axis is None else self.source.ndim - 1 - self.axis
        scale, zero = (
            each.float().reshape(*each.shape, *[1] * axes) if isinstance(each, Tensor) else each
            for each in (self.scale, self.zero)
        )
        levels: Tensor = (self.dequantize() / scale + zero).round()
        return levels.reshape(self.source.shape).to(_INTEGERS[self.dtype])

    @classmethod
    def __torch_function__(
        cls,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Tensor:
        if func not in (torch.dequantize, torch.int_repr):
            _refuse(f"calls {getattr(func, '__name__', func)} on a quantized tensor")
        result: Tensor = getattr(args[0], func.__name__)()
        return result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        _refuse(f"uses {name} of a quantized tensor")


def _refuse(what: str) -> NoReturn:
    raise PorosError(f"the model {what} at {current_location()}, which engines cannot; {_WAY_OUT}")


def _per_tensor(input: Tensor, scale: Any, zero_point: Any, dtype: torch.dtype) -> _Quantized:
    return _Quantized(input, scale, zero_point, None, dtype)


def _per_channel(
    input: Tensor, scales: Tensor, zero_points: Tensor, axis: int, dtype: torch.dtype
) -> _Quantized:
    return _Quantized(input, scales, zero_points, axis, dtype)


SPELLINGS: dict[Any, Callable[..., Any]] = {
    torch.quantize_per_tensor: _per_tensor,
    torch.quantize_per_channel: _per_channel,
}
