"""Batch, instance, group, layer and RMS norm. All are computed in float32, where squares fit.

They are written out, since TensorRT fuses that as well as its normalization layer, which gives no
statistics. Only group norm in fp16 has a faster kernel through the layer.
"""

from collections.abc import Sequence
from typing import Any

import torch

from poros_py.network import Network, Size, Tensor, Unsupported, converter
from poros_py.network.network import axes_mask

aten = torch.ops.aten

Results = list[Tensor | None]


@converter(aten.batch_norm.default)
def batch_norm(
    net: Network,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> Tensor:
    return _by_channel(x, weight, bias, mean, variance, training, eps, _all_but_channels(x))[0]


@converter(aten.instance_norm.default)
def instance_norm(
    net: Network,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> Tensor:
    return _by_channel(x, weight, bias, mean, variance, use_input_stats, eps, range(2, x.ndim))[0]


@converter(aten.native_batch_norm.default)
def native_batch_norm(
    net: Network,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    results = _by_channel(x, weight, bias, mean, variance, training, eps, _all_but_channels(x))
    return _as_expected(net, results)


@converter(aten._native_batch_norm_legit_no_training.default, aten._batch_norm_no_update.default)
def batch_norm_no_training(
    net: Network,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    momentum: float,
    eps: float,
) -> Results:
    return native_batch_norm(net, x, weight, bias, mean, variance, False, momentum, eps)


@converter(aten._native_batch_norm_legit.no_stats)
def batch_norm_no_stats(
    net: Network,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    return native_batch_norm(net, x, weight, bias, None, None, training, momentum, eps)


@converter(aten.layer_norm.default, aten.native_layer_norm.default)
def layer_norm(
    net: Network,
    x: Tensor,
    normalized_shape: list[Size],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *_: Any,
) -> Tensor | Results:
    standard, *statistics = _standardized(x, range(-len(normalized_shape), 0), eps)
    result = _affine(standard, weight, bias)
    return result if len(net.results) == 1 else _as_expected(net, [result, *statistics])


@converter(aten.group_norm.default)
def group_norm(
    net: Network,
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *_: Any,
) -> Tensor:
    is_half = all(each is None or each.dtype == torch.float16 for each in (x, weight, bias))
    # With one group, the layer would take each channel alone.
    if not is_half or groups == 1 or x.ndim == 2 or not x.shape[1].is_static:
        return _by_group(x, groups, weight, bias, eps)[0]
    shape = [1, int(x.shape[1]), *[1] * (x.ndim - 2)]
    scale, shift = (
        net.full(shape, neutral, x.dtype) if given is None else given.reshape(shape)
        for given, neutral in ((weight, 1), (bias, 0))
    )
    operands = (x, scale, shift, axes_mask(range(2, x.ndim)))
    return net.add("normalization_v2", *operands, shape=x.shape, num_groups=groups, epsilon=eps)


@converter(aten.native_group_norm.default)
def native_group_norm(
    net: Network,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: Size,
    channels: Size,
    area: Size,
    groups: int,
    eps: float,
) -> Results:
    return _as_expected(
        net, _by_group(x.reshape([batch, channels, area]), groups, weight, bias, eps)
    )


@converter(aten.rms_norm.default)
def rms_norm(
    net: Network, x: Tensor, normalized_shape: list[Size], weight: Tensor | None, eps: float | None
) -> Tensor:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    wide = x.widened()
    mean_square = (wide * wide).mean(range(-len(normalized_shape), 0), keepdim=True)
    return _affine(wide * (1 / (mean_square + eps).sqrt()), weight, None)


def _standardized(x: Tensor, axes: Sequence[int], eps: float) -> list[Tensor]:
    """The result, the mean, and the inverse of the deviation."""
    mean = x.widened().mean(axes, keepdim=True)
    centred = x.widened() - mean
    inverse = 1 / ((centred * centred).mean(axes, keepdim=True) + eps).sqrt()
    return [centred * inverse, mean, inverse]


def _by_channel(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    from_input: bool,
    eps: float,
    axes: Sequence[int],
) -> list[Tensor]:
    weight, bias, mean, variance = (
        _on_channels(each, x) for each in (weight, bias, mean, variance)
    )
    if mean is None or variance is None:
        standard, *statistics = _standardized(x, axes, eps)
        return [_affine(standard, weight, bias), *statistics]
    if from_input:
        raise Unsupported("it updates its running statistics; is the model in eval()?")
    inverse = 1 / (variance + eps).sqrt()
    scale = _affine(inverse, weight, None)
    return [_affine(x.widened(), scale, _affine(0 - mean, scale, bias)), mean, inverse]


def _by_group(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    standard, *statistics = _standardized(x.reshape([x.shape[0], groups, -1]), [2], eps)
    result = _affine(standard.reshape(x.shape), _on_channels(weight, x), _on_channels(bias, x))
    return [result, *statistics]


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = x if weight is None else x * weight
    return scaled if bias is None else scaled + bias


def _on_channels(values: Tensor | None, x: Tensor) -> Tensor | None:
    return None if values is None else values.widened().reshape([-1] + [1] * (x.ndim - 2))


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _as_expected(net: Network, results: list[Tensor]) -> Results:
    """The results in PyTorch's shapes. What it only saves for training is otherwise empty."""
    shaped: Results = []
    for index, wanted in enumerate(net.results):
        if wanted is not None and wanted.numel() == 0:
            shaped.append(net.constant(torch.empty(0, dtype=wanted.dtype)))
        else:
            shaped.append(None if wanted is None else results[index].reshape(wanted.shape))
    return shaped
