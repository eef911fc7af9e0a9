"""The fused ops that a traced or scripted `nn.MultiheadAttention` or encoder layer holds."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from poros_py.network.registry import decomposition

aten = torch.ops.aten

_KEY_PADDING = 1


@decomposition(aten._native_multi_head_attention.default)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    projections = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    query, key, value = (
        F.linear(*each).unflatten(-1, (heads, width // heads)).transpose(1, 2)
        for each in projections
    )
    scores = (query / math.sqrt(width // heads)) @ key.transpose(2, 3)
    if mask is not None:
        if mask_type == _KEY_PADDING and mask.ndim == 2:
            mask = mask.unsqueeze(1).unsqueeze(1)
        scores = scores.masked_fill(mask.to(torch.bool), -math.inf)  # It adds no float mask.
    weights = scores.softmax(-1)
    result = F.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, weights.mean(1) if average_weights else weights


@decomposition(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(y: Tensor) -> Tensor:
        weights = (qkv_weight, qkv_bias, out_weight, out_bias)
        return multi_head_attention(y, y, y, width, heads, *weights, mask, mask_type=mask_type)[0]

    def feed_forward(y: Tensor) -> Tensor:
        hidden = F.linear(y, up_weight, up_bias)
        return F.linear(F.gelu(hidden) if use_gelu else F.relu(hidden), down_weight, down_bias)

    blocks = ((attend, first_scale, first_shift), (feed_forward, second_scale, second_shift))
    for block, scale, shift in blocks:
        if norm_first:
            x = x + block(F.layer_norm(x, [width], scale, shift, eps))
        else:
            x = F.layer_norm(x + block(x), [width], scale, shift, eps)
    return x
