"""Normalisation. The statistics that these ops also return serve only training."""

import torch
from torch import Tensor
from torch.nn import functional as F

from poros_py.frontends.paddle.registry import paddle_rule
from poros_py.frontends.paddle.rules.layout import channels_first, in_layout, per_channel


@paddle_rule("batch_norm")
def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    *,
    is_test: bool,
    epsilon: float,
    data_format: str,
    use_global_stats: bool,
    trainable_statistics: bool,
) -> tuple[Tensor, ...]:
    x = channels_first(x, data_format)
    if use_global_stats or (is_test and not trainable_statistics):
        y = F.batch_norm(x, mean, variance, scale, bias, eps=epsilon)
        return in_layout(y, data_format), mean, variance
    axes = [0, *range(2, x.dim())]
    centred = x - x.mean(axes, keepdim=True)
    y = centred * torch.rsqrt(centred.square().mean(axes, keepdim=True) + epsilon)
    return (in_layout(_affine(y, scale, bias), data_format),)


def _affine(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    y = x if scale is None else x * per_channel(scale, x)
    return (y if bias is None else y + per_channel(bias, x)).to(x.dtype)


def _like(parameter: Tensor | None, x: Tensor) -> Tensor | None:
    """Half-precision models keep their norms' parameters in float32."""
    return parameter if parameter is None or parameter.dtype == x.dtype else parameter.to(x.dtype)


@paddle_rule("layer_norm")
def layer_norm(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, *, epsilon: float, begin_norm_axis: int
) -> Tensor:
    shape = x.shape[begin_norm_axis:]
    if len(shape) > 1:
        scale, bias = (None if p is None else p.reshape(shape) for p in (scale, bias))
    return F.layer_norm(x, shape, _like(scale, x), _like(bias, x), epsilon)


@paddle_rule("group_norm")
def group_norm(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    *,
    epsilon: float,
    groups: int,
    data_format: str,
) -> Tensor:
    x = channels_first(x, data_format)
    y = torch.group_norm(x, groups, _like(scale, x), _like(bias, x), epsilon)
    return in_layout(y, data_format)


@paddle_rule("instance_norm")
def instance_norm(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, *, epsilon: float
) -> Tensor:
    return group_norm(x, scale, bias, epsilon=epsilon, groups=x.shape[1], data_format="NCHW")


@paddle_rule("affine_channel")
def affine_channel(x: Tensor, scale: Tensor, bias: Tensor, *, data_layout: str) -> Tensor:
    layout = "NCHW" if data_layout == "NCHW" else "NHWC"
    return in_layout(_affine(channels_first(x, layout), scale, bias), layout)
