"""Simulated quantisation, as PaddleSlim saves it: the integers are held in floats.

The order of the multiplications is Paddle's, since it decides which way a near tie rounds.
"""

import torch
from torch import Tensor

from poros_py.frontends.paddle.registry import paddle_rule
from poros_py.frontends.paddle.rules.layout import along

_FLOAT8 = {448: torch.float8_e4m3fn, 57344: torch.float8_e5m2}
"""Paddle tells these formats by their largest value."""
_TRAINING = "it is in training mode; call eval() on the model before saving it"


def _shaped(scale: Tensor, axis: int, x: Tensor) -> Tensor:
    return scale.flatten()[0] if axis < 0 else along(scale.flatten(), axis, x)


def _largest(bit_length: int) -> int:
    return (1 << bit_length - 1) - 1


def _quantized(x: Tensor, scale: Tensor, qmax: int, round_type: int) -> Tensor:
    factor = torch.where(scale <= 1e-30, scale + 1e-6, scale).reciprocal() * qmax
    if round_type == 0 and qmax in _FLOAT8:
        return (x * factor).clamp(-qmax, qmax).to(_FLOAT8[qmax]).to(x.dtype)
    if round_type == 0:
        return (x * factor).round().clamp(-qmax - 1, qmax)
    scaled = x.clamp(-scale, scale) * factor
    whole = scaled.trunc()
    return whole + ((scaled - whole) * 2).trunc()  # A tie goes away from zero.


def _snapped(x: Tensor, scale: Tensor, bit_length: int, round_type: int) -> Tensor:
    qmax = _largest(bit_length)
    return _quantized(x, scale, qmax, round_type) * scale / qmax


@paddle_rule("quantize_linear")
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    *unused: object,
    quant_axis: int,
    bit_length: int,
    qmax: int | None = None,
    round_type: int = 0,
    is_test: bool = True,
    only_observer: bool = False,
) -> Tensor:
    """Quantises by a scale.

    Paddle's kernels ignore the zero point and `qmin`.
    """
    if only_observer:
        return x
    if not is_test:
        raise ValueError(_TRAINING)
    return _quantized(x, _shaped(scale, quant_axis, x), qmax or _largest(bit_length), round_type)


@paddle_rule("dequantize_linear")
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    *unused: object,
    quant_axis: int,
    bit_length: int,
    qmax: int | None = None,
    only_observer: bool = False,
) -> Tensor:
    if only_observer:
        return x
    return x.to(scale.dtype) * _shaped(scale, quant_axis, x) / (qmax or _largest(bit_length))


@paddle_rule("fake_quantize_dequantize_moving_average_abs_max")
def fake_quantize_by_stored_scale(
    x: Tensor, scale: Tensor, *unused: object, bit_length: int, is_test: bool, round_type: int = 1
) -> tuple[Tensor, Tensor]:
    if not is_test:
        raise ValueError(_TRAINING)
    return _snapped(x, _shaped(scale, -1, x), bit_length, round_type), scale


@paddle_rule("fake_quantize_dequantize_abs_max")
def fake_quantize(x: Tensor, *, bit_length: int, round_type: int = 1) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax()
    return _snapped(x, scale, bit_length, round_type), scale.reshape(1)


@paddle_rule("fake_channel_wise_quantize_dequantize_abs_max")
def fake_quantize_channels(
    x: Tensor, *, bit_length: int, quant_axis: int, round_type: int = 1
) -> tuple[Tensor, Tensor]:
    scale = x.abs().movedim(quant_axis, 0)[..., None].flatten(1).amax(1)
    return _snapped(x, _shaped(scale, quant_axis, x), bit_length, round_type), scale
