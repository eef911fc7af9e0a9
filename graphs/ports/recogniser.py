"""Mistakes planted in the port of PP-OCRv4's trained recogniser."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn


class Planted(NamedTuple):
    plant: Callable[[nn.Module], None]
    paddle_op: str
    module: str
    """The path of the port's module that the first divergence must be in."""
    aten: str
    cause: str
    """Words that the cause must have."""
    others: int = 0
    """How many more ops the mistake is in."""


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def assign(path, value):
    owner, _, name = path.rpartition(".")
    return lambda port: setattr(port.get_submodule(owner), name, value)


def change(path, function):
    def plant(port):
        weight = port.state_dict()[path]
        weight.copy_(function(weight.clone()))

    return plant


def swap(first, second):
    def plant(port):
        a, b = (port.state_dict()[each] for each in (first, second))
        kept = a.clone()
        a.copy_(b)
        b.copy_(kept)

    return plant


def pad_at_the_end(port):
    conv = port.stem[0]
    conv.padding = (0, 0)
    port.stem[0] = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), conv)


def norm_before_the_residual(port):
    block = port.encoders[1]

    def forward(x):
        x = block.norm2(x + block.attention(block.norm1(x)))
        return x + block.down(block.act(block.up(x)))

    block.forward = forward


def no_residual(port):
    block = port.encoders[0]

    def forward(x):
        x = x + block.attention(block.norm1(x))
        return block.down(block.act(block.up(block.norm2(x))))

    block.forward = forward


def unbiased_variance(port):
    norm = port.encoders[0].norm2

    def forward(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred * (x.var(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight + norm.bias

    norm.forward = forward


def steep_gate(x):
    return (x * 0.2 + 0.5).clamp(0, 1)


def reshaped_tokens(x):
    return x.reshape(x.shape[0], -1, x.shape[1])


MISTAKES = {
    "padding at the end": Planted(pad_at_the_end, "conv2d", "stem.0.1", "conv2d", "padding is"),
    "padding mode": Planted(
        assign("narrow.0.conv.padding_mode", "replicate"),
        "conv2d",
        "narrow.0.conv",
        "conv2d",
        "replicate",
    ),
    "stride of a stage": Planted(
        assign("blocks.5.depthwise.conv.stride", (1, 1)),
        "conv2d",
        "blocks.5.depthwise.conv",
        "conv2d",
        "stride is",
    ),
    "batch norm eps": Planted(
        assign("stem.1.eps", 1e-3), "batch_norm", "stem.1", "batch_norm", "eps is"
    ),
    "layer norm eps": Planted(
        assign("norm.eps", 1e-5), "layer_norm", "norm", "layer_norm", "eps is"
    ),
    "eps of one block": Planted(
        assign("encoders.1.norm1.eps", 1e-6),
        "layer_norm",
        "encoders.1.norm1",
        "layer_norm",
        "eps is",
    ),
    "unbiased variance": Planted(unbiased_variance, "layer_norm", "encoders.0.norm2", "", "var("),
    "batch norm in training": Planted(
        lambda port: port.widen.norm.train(),
        "batch_norm",
        "widen.norm",
        "batch_norm",
        "training is",
    ),
    "statistics swapped": Planted(
        swap("fuse.1.norm.weight", "fuse.1.norm.running_var"),
        "batch_norm",
        "fuse.1.norm",
        "batch_norm",
        "holds",
    ),
    "statistics not loaded": Planted(
        change("narrow.1.norm.running_var", torch.ones_like),
        "batch_norm",
        "narrow.1.norm",
        "batch_norm",
        "never loaded",
    ),
    "hard sigmoid slope": Planted(
        assign("blocks.11.excite.gate", Lambda(steep_gate)),
        "hardsigmoid",
        "blocks.11.excite.gate",
        "mul",
        "0.2",
    ),
    "sigmoid for hard sigmoid": Planted(
        assign("blocks.10.excite.gate", nn.Sigmoid()),
        "hardsigmoid",
        "blocks.10.excite.gate",
        "sigmoid",
        "sigmoid",
    ),
    "swish for hard swish": Planted(
        assign("blocks.7.pointwise.act", nn.SiLU()),
        "hardswish",
        "blocks.7.pointwise.act",
        "silu",
        "silu",
    ),
    "GELU for swish": Planted(
        assign("encoders.1.act", nn.GELU()), "swish", "encoders.1.act", "gelu", "gelu"
    ),
    "missing activation": Planted(
        assign("narrow.1.act", nn.Identity()),
        "swish",
        "narrow.1.norm",
        "batch_norm",
        "B lacks A's silu",
    ),
    "extra activation": Planted(
        lambda port: port.stem.append(nn.ReLU()), "batch_norm", "stem.2", "relu", "extra relu"
    ),
    "max for average pooling": Planted(
        assign("pool", nn.MaxPool2d((3, 2))), "pool2d", "pool", "max_pool2d", "avg_pool2d"
    ),
    "pooling window": Planted(
        assign("pool.kernel_size", (2, 2)), "pool2d", "pool", "avg_pool2d", "kernel_size is"
    ),
    "square weight transposed": Planted(
        change("encoders.1.attention.out.weight", torch.t),
        "matmul",
        "encoders.1.attention.out",
        "linear",
        "transposed",
    ),
    "key weight transposed": Planted(
        change("encoders.0.attention.key.weight", torch.t),
        "matmul",
        "encoders.0.attention.key",
        "linear",
        "transposed",
    ),
    "weight reshaped": Planted(
        change("encoders.0.up.weight", lambda w: w.T.reshape(w.shape)),
        "matmul",
        "encoders.0.up",
        "linear",
        "reshaped",
    ),
    "kernel flipped": Planted(
        change("blocks.8.depthwise.conv.weight", lambda w: w.flip(2, 3)),
        "conv2d",
        "blocks.8.depthwise.conv",
        "conv2d",
        "flipped",
    ),
    "missing bias": Planted(
        assign("blocks.4.pointwise.conv.bias", None),
        "add",
        "blocks.4.pointwise.conv",
        "conv2d",
        "conv2d_166.b_0",
    ),
    "scale and bias swapped": Planted(
        swap("blocks.2.depthwise.after.scale", "blocks.2.depthwise.after.bias"),
        "multiply",
        "blocks.2.depthwise.after",
        "mul",
        "after.scale",
        1,
    ),
    "attention scale": Planted(
        assign("encoders.1.attention.scale", 120**-0.5),
        "scale",
        "encoders.1.attention",
        "scaled_dot_product_attention",
        "0.258199 in A and 0.0912871 in B",
    ),
    "head count": Planted(
        assign("encoders.0.attention.heads", 4), "reshape", "encoders.0.attention", "", "layout"
    ),
    "heads merged without a transpose": Planted(
        assign("encoders.0.attention.merge", lambda x: x.reshape(len(x), -1, 120)),
        "transpose",
        "encoders.0.attention",
        "reshape",
        "layout",
    ),
    "reshape for transpose": Planted(
        assign("tokens", reshaped_tokens), "transpose", "", "reshape", "layout", 1
    ),
    "concatenation swapped": Planted(
        assign("join", lambda a, b: torch.cat([b, a], 1)), "concat", "", "cat", "swapped"
    ),
    "residual after the norm": Planted(
        norm_before_the_residual, "add", "encoders.1", "add", "another value"
    ),
    "missing residual": Planted(no_residual, "add", "encoders.0.down", "linear", "B lacks A's add"),
    "softmax axis": Planted(assign("softmax.dim", 1), "softmax", "softmax", "softmax", "dim is"),
    "missing softmax": Planted(
        assign("softmax", nn.Identity()), "softmax", "classify", "linear", "B lacks A's softmax"
    ),
}
