"""Activations that have parameters. Those without are in `elementwise`."""

import torch
from torch import Tensor
from torch.nn import functional as F

from poros_py.frontends.paddle.registry import paddle_rule
from poros_py.frontends.paddle.rules.layout import channels_first, in_layout


@paddle_rule("celu")
def celu(x: Tensor, *, alpha: float) -> Tensor:
    return F.celu(x, alpha)


@paddle_rule("elu")
def elu(x: Tensor, *, alpha: float) -> Tensor:
    return F.elu(x, alpha)


@paddle_rule("selu")
def selu(x: Tensor, *, scale: float, alpha: float) -> Tensor:
    return F.elu(x, alpha) * scale


@paddle_rule("gelu")
def gelu(x: Tensor, *, approximate: bool) -> Tensor:
    return F.gelu(x, approximate="tanh" if approximate else "none")


@paddle_rule("hardsigmoid")
def hardsigmoid(x: Tensor, *, slope: float, offset: float) -> Tensor:
    if offset == 0.5 and abs(slope - 1 / 6) < 1e-7:  # 0.1666667 is how Paddle writes a sixth.
        return F.hardsigmoid(x)
    return (x * slope + offset).clamp(0, 1)


@paddle_rule("hardtanh")
def hardtanh(x: Tensor, *, t_min: float, t_max: float) -> Tensor:
    return F.hardtanh(x, t_min, t_max)


@paddle_rule("hardshrink")
def hardshrink(x: Tensor, *, threshold: float) -> Tensor:
    return F.hardshrink(x, threshold)


@paddle_rule("softshrink")
def softshrink(x: Tensor, *, threshold: float) -> Tensor:
    return F.softshrink(x, threshold)


@paddle_rule("leaky_relu")
def leaky_relu(x: Tensor, *, negative_slope: float) -> Tensor:
    return F.leaky_relu(x, negative_slope)


@paddle_rule("mish")
def mish(x: Tensor, *, lambda_: float) -> Tensor:
    if lambda_ == 20:
        return F.mish(x)
    return x * torch.tanh(F.softplus(x, threshold=lambda_))


@paddle_rule("prelu")
def prelu(x: Tensor, alpha: Tensor, *, data_format: str, mode: str) -> Tensor:
    if mode == "element":
        return torch.where(x > 0, x, x * alpha.reshape(x.shape[1:]))
    if mode == "all":
        return F.prelu(x, alpha.flatten())
    return in_layout(F.prelu(channels_first(x, data_format), alpha.flatten()), data_format)


@paddle_rule("softplus")
def softplus(x: Tensor, *, beta: float, threshold: float) -> Tensor:
    return F.softplus(x, beta, threshold)


@paddle_rule("stanh")
def stanh(x: Tensor, *, scale_a: float, scale_b: float) -> Tensor:
    return torch.tanh(x * scale_a) * scale_b


@paddle_rule("thresholded_relu")
def thresholded_relu(x: Tensor, *, threshold: float, value: float = 0.0) -> Tensor:
    return torch.where(x > threshold, x, value)


@paddle_rule("softmax")
def softmax(x: Tensor, *, axis: int) -> Tensor:
    return torch.softmax(x, axis)


@paddle_rule("log_softmax")
def log_softmax(x: Tensor, *, axis: int) -> Tensor:
    return torch.log_softmax(x, axis)


@paddle_rule("dropout")
def dropout(x: Tensor, seed: Tensor | None, p: float, *, is_test: bool, mode: str) -> Tensor:
    if not is_test and p:
        raise ValueError("it is in training mode; call eval() on the model before saving it")
    return x if mode == "upscale_in_train" else x * (1 - p)


@paddle_rule("rrelu")
def rrelu(x: Tensor, *, lower: float, upper: float, is_test: bool) -> Tensor:
    if not is_test:
        raise ValueError("it is in training mode; call eval() on the model before saving it")
    return F.leaky_relu(x, (lower + upper) / 2)


@paddle_rule("maxout")
def maxout(x: Tensor, *, groups: int, axis: int) -> Tensor:
    axis %= x.dim()
    return torch.unflatten(x, axis, (-1, groups)).amax(axis + 1)


@paddle_rule("swiglu")
def swiglu(x: Tensor, y: Tensor | None) -> Tensor:
    gate, value = x.chunk(2, -1) if y is None else (x, y)
    return F.silu(gate) * value
