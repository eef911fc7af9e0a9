"""Activation functions. The common ones stay in their operand's dtype, so that they fuse."""

import torch

from poros_py.converters.unary import expm1, log1p
from poros_py.network import Activation, Network, Tensor, converter

aten, prims = torch.ops.aten, torch.ops.prims


@converter(aten.relu.default)
def relu(net: Network, x: Tensor) -> Tensor:
    return net.activation(x, Activation.RELU) if x.dtype.is_floating_point else x.maximum(0)


@converter(aten.relu6.default)
def relu6(net: Network, x: Tensor) -> Tensor:
    return x.maximum(0).minimum(6)


@converter(aten.sigmoid.default)
def sigmoid(net: Network, x: Tensor) -> Tensor:
    return net.activation(x.to(net.result.dtype), Activation.SIGMOID)


@converter(aten.tanh.default, prims.tanh.default)
def tanh(net: Network, x: Tensor) -> Tensor:
    return net.activation(x.to(net.result.dtype), Activation.TANH)


@converter(aten.silu.default)
def silu(net: Network, x: Tensor) -> Tensor:
    return x * sigmoid(net, x)


@converter(aten.gelu.default)
def gelu(net: Network, x: Tensor, *, approximate: str) -> Tensor:
    return net.activation(x, Activation.GELU_TANH if approximate == "tanh" else Activation.GELU_ERF)


@converter(aten.glu.default)
def glu(net: Network, x: Tensor, dim: int) -> Tensor:
    half = x.shape[dim] // 2
    return x.slice(dim, 0, half) * sigmoid(net, x.slice(dim, half, half))


@converter(aten.hardsigmoid.default)
def hardsigmoid(net: Network, x: Tensor) -> Tensor:
    return relu6(net, x + 3) / 6


@converter(aten.hardswish.default)
def hardswish(net: Network, x: Tensor) -> Tensor:
    return x * hardsigmoid(net, x)


@converter(aten.leaky_relu.default)
def leaky_relu(net: Network, x: Tensor, negative_slope: float) -> Tensor:
    return net.activation(x, Activation.LEAKY_RELU, alpha=negative_slope)


@converter(aten._prelu_kernel.default)
def prelu_broadcast(net: Network, x: Tensor, slopes: Tensor) -> Tensor:
    return net.where(x > 0, x, x * slopes)


@converter(aten.prelu.default)
def prelu(net: Network, x: Tensor, slopes: Tensor) -> Tensor:
    by_channel = [slopes.numel() if axis == 1 else 1 for axis in range(x.ndim)]
    return prelu_broadcast(net, x, slopes.reshape(by_channel))


@converter(aten.elu.default)
def elu(net: Network, x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    x = x.widened()
    return net.where(x > 0, x, expm1(net, x * input_scale) * alpha) * scale


@converter(aten.celu.default)
def celu(net: Network, x: Tensor, alpha: float) -> Tensor:
    return elu(net, x, alpha, 1.0, 1 / alpha)


@converter(aten.softplus.default)
def softplus(net: Network, x: Tensor, beta: float, threshold: float) -> Tensor:
    x = x.widened()
    return net.where(x * beta > threshold, x, log1p(net, (x * beta).exp()) / beta)


@converter(aten.mish.default)
def mish(net: Network, x: Tensor) -> Tensor:
    """Mish, with one exponential.

    `tanh(softplus(x))` is a ratio of polynomials in `exp(x)`, and is 1 long before x is 20.
    """
    x = x.widened()
    growth = x.minimum(20.0).exp()
    numerator = growth * (growth + 2)
    return x * (numerator / (numerator + 2))


@converter(aten.log_sigmoid.default)
def log_sigmoid(net: Network, x: Tensor) -> Tensor:
    x = x.widened()
    return x.minimum(0.0) - log1p(net, (-x.abs()).exp())


@converter(aten.threshold.default)
def threshold(net: Network, x: Tensor, limit: Tensor, value: Tensor) -> Tensor:
    compared = x.widened() if x.dtype.is_floating_point else x
    return net.where(compared <= limit.to(compared.dtype), value.to(x.dtype), x)


@converter(aten.hardshrink.default)
def hardshrink(net: Network, x: Tensor, limit: float) -> Tensor:
    return net.where(x.abs() <= limit, 0.0, x)


@converter(aten.softshrink.default)
def softshrink(net: Network, x: Tensor, limit: float) -> Tensor:
    x = x.widened()
    return x - x.maximum(-limit).minimum(limit)
