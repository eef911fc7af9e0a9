"""Scaled dot-product attention, as ops that TensorRT fuses, or as its layer if long and causal."""

import math
from typing import Any

import torch

from poros_py.network import Network, Tensor, Unsupported, converter, trt
from poros_py.network.known_bugs import ATTENTION_LAYER_IS_UNSOUND

aten = torch.ops.aten

FUSED_WIDTHS = range(16, 129, 16)
MIN_CAUSAL_LENGTH = 256
"""The kernel skips masked blocks of 64, which gains little in a shorter sequence."""
_ABSORBING = 2.0**25
"""Above this, float32 counts in steps of 4 or more."""
Results = list[Tensor | None]


@converter(aten.scaled_dot_product_attention.default)
def attention(
    net: Network,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: Tensor | None,
    **_: Any,
) -> Tensor:
    if dropout:
        raise Unsupported("its dropout draws random numbers; is the model in eval()?")
    if scale is None:
        scale = 1 / net.tensor(query.shape[-1]).widened().sqrt()
    keys, values = _for_each_head(key, query), _for_each_head(value, query)
    if is_causal and mask is None and _has_causal_kernel(net, query, keys, values):
        scaled, softmax = (query * scale).to(query.dtype), trt.AttentionNormalizationOp.SOFTMAX
        operands = (scaled, keys, values, softmax, True)
        return net.add("attention", *operands, shape=query.shape, decomposable=True)
    bias, is_masked = None, None
    if mask is not None:
        bias = net.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
    if is_causal:
        rows, columns = (net.arange(x.shape[-2], torch.int32) for x in (query, key))
        bias = net.where(columns > rows.unsqueeze(1), -math.inf, 0.0 if bias is None else bias)
    if bias is not None and mask is not None:
        bias = bias.with_rank(2)
        peak = _peak_of_each_row(net, bias)
        if mask.dtype != torch.bool and _fuses(query, value):
            # The softmax is the same, and the sum in float16 no longer swallows the scores.
            bias, scale = bias - peak, _zero_where_absorbed(scale, peak)
        if _may_be_true(is_empty := peak.eq(-math.inf)):  # Such a row gives 0, and not NaN.
            is_masked = is_empty
            bias = net.where(is_masked, 0.0, bias)
    if _fuses(query, value):
        scaled = (query * scale).to(query.dtype)  # First, so that the scores do not overflow.
        scores = net.matmul(scaled, keys, transpose_b=True)
    else:  # In float32, as in PyTorch's kernels.
        scores = net.matmul(query, keys, transpose_b=True, widened=True) * scale
    if bias is not None:
        scores = scores + bias.to(scores.dtype)
    if is_masked is not None and is_masked.shape[-2].is_always(1):
        values, is_masked = net.where(is_masked, 0.0, values), None  # This costs no kernel.
    # Never padded, so that TensorRT fuses it with the two matmuls.
    weights = net.add("softmax", scores, shape=scores.shape, axes=1 << (scores.ndim - 1))
    result = net.matmul(weights.to(value.dtype), values)
    return result if is_masked is None else net.where(is_masked, 0.0, result)


def _fuses(query: Tensor, value: Tensor) -> bool:
    """Whether TensorRT has one kernel for it. That rounds the scores, too much for bfloat16."""
    width = query.shape[-1]
    is_usual = width.is_static and int(width) in FUSED_WIDTHS and width.is_always(value.shape[-1])
    return is_usual and query.ndim == 4 and query.dtype == torch.float16


def _has_causal_kernel(net: Network, query: Tensor, keys: Tensor, values: Tensor) -> bool:
    """Whether to use the attention layer, which alone skips what a causal mask hides."""
    if ATTENTION_LAYER_IS_UNSOUND.is_present:
        return False
    if not _fuses(query, values) or net.accumulates_fp32 or not keys.ndim == values.ndim == 4:
        return False
    sizes = zip(query.shape, keys.shape, values.shape, strict=True)
    is_long = query.shape[2].is_static and int(query.shape[2]) >= MIN_CAUSAL_LENGTH
    return is_long and all(q.is_always(k) and q.is_always(v) for q, k, v in sizes)


@converter(aten._scaled_dot_product_flash_attention.default)
def flash_attention(
    net: Network,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    is_causal: bool,
    *_: Any,
    scale: Tensor | None,
) -> Results:
    if is_causal and not query.shape[-2].is_always(key.shape[-2]):
        raise Unsupported("this kernel aligns a causal mask that is not square in its own way")
    return _alone(net, attention(net, query, key, value, None, dropout, is_causal, scale=scale))


@converter(aten._scaled_dot_product_flash_attention_for_cpu.default)
def flash_attention_for_cpu(
    net: Network,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: Tensor | None,
) -> Results:
    result = attention(net, query, key, value, attn_mask, dropout, is_causal, scale=scale)
    return _alone(net, result)


@converter(aten._scaled_dot_product_efficient_attention.default)
@converter(aten._scaled_dot_product_cudnn_attention.default)
def efficient_attention(
    net: Network,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout: float,
    is_causal: bool,
    *_: Any,
    scale: Tensor | None,
) -> Results:
    return _alone(net, attention(net, query, key, value, bias, dropout, is_causal, scale=scale))


def _alone(net: Network, result: Tensor) -> Results:
    if any(each is not None for each in net.results[1:]):
        raise Unsupported("a result that the kernel saves for training is used")
    return [result, *net.results[1:]]


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values with each head repeated for its group of the query's heads."""
    if min(x.ndim, query.ndim) < 3:
        return x
    heads, wanted = x.shape[-3], query.shape[-3]
    if heads.is_always(1) or wanted.is_always(1) or heads.is_always(wanted):
        return x
    repeated = x.unsqueeze(-3).expand(x.shape_with(-3, heads, (wanted // heads).at_least(1)))
    return repeated.flatten(-4, -3)


def _peak_of_each_row(net: Network, bias: Tensor) -> Tensor:
    if bias.value is None:
        # TensorRT adds the mask in the softmax's kernel, so a gather would only cost a launch.
        return net.reductions.exempt(bias.amax(-1, True))
    return net.constant(bias.value.amax(-1, True))


def _zero_where_absorbed(scale: Tensor, peak: Tensor) -> Tensor:
    """The scale, or 0 for each row whose mask absorbs its scores.

    PyTorch adds the mask in float32, so a row that is all -1e9 loses its scores, and is even.
    """
    if peak.dtype == torch.float16 or not _may_be_true(absorbed := peak.abs() > _ABSORBING):
        return scale
    return peak.net.where(absorbed, 0.0, scale)


def _may_be_true(x: Tensor) -> bool:
    return x.value is None or bool(x.value.any())
