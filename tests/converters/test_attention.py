import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attention

import poros_py as poros
from poros_py import Input
from poros_py.network.known_bugs import ATTENTION_LAYER_IS_UNSOUND
from poros_py.testing import assert_matches, check

aten = torch.ops.aten

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])


@DTYPES
def test_masks_with_rows_that_see_nothing(dtype):
    constant = torch.ones(4, 6).tril(-1).bool()

    def attend(q, k, v, allowed, bias):
        masks = (None, allowed, allowed[1, 0], bias, constant, ~constant)
        return [attention(q, k, v, mask) for mask in masks], attention(q, k, v, is_causal=True)

    q, k, v = (torch.randn(2, 2, length, 8, dtype=dtype) for length in (4, 6, 6))
    allowed, bias = torch.rand(2, 1, 4, 6) < 0.6, torch.randn(4, 6, dtype=dtype)
    allowed[1, 0, 2], bias[0], bias[1, :3], bias[2] = (
        False,
        -torch.inf,
        -torch.inf,
        torch.finfo(dtype).min,
    )
    check(attend, (q, k, v, allowed, bias))


def test_ranks_scales_and_grouped_heads():
    def attend(q, k, v):
        return (
            attention(q, k, v, enable_gqa=True, scale=0.35),
            attention(q, k[:, :1], v, enable_gqa=True, is_causal=True),
            attention(q[0, 0], k[0, 0], v[0, 0], scale=-2.0),
            attention(q[:, 0], k[:1, 0], v[:1, 0]),
            attention(q.unflatten(1, (2, 3)), k.unsqueeze(2), v.unsqueeze(2)),
        )

    check(attend, (torch.randn(2, 6, 4, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 3)))


def test_varying_batch_and_length():
    def attend(x):
        q, k, v = x.permute(2, 0, 3, 1, 4).unbind(0)
        padding = (x[:, :, 0, 0, 0] > -0.5)[:, None, None]
        return attention(q, k, v, scale=0.35, is_causal=True), attention(q, k, v, padding)

    check(attend, (Input(min=(1, 1, 3, 2, 8), max=(3, 16, 3, 2, 8)),))


def test_half_scores_are_scaled_before_they_overflow():
    x = (torch.randn(1, 2, 4, 64) * 50).half()
    check(lambda x: attention(x, x, x), (x,))


@pytest.mark.parametrize(("length", "width"), [(256, 16), (257, 80), (300, 64), (513, 128)])
def test_a_long_causal_sequence_gets_the_attention_layer(length, width, built):
    def attend(q, k, v):
        return attention(q, k, v, is_causal=True, enable_gqa=True, scale=0.3)

    def heads(count):
        shape = (count, length, width)
        return Input(min=(1, *shape), max=(2, *shape), dtype=torch.float16, names={0: "batch"})

    check(attend, (heads(4), heads(2), heads(2)))
    has_layer = "ATTENTION_INPUT" in {layer.type for layer in built[0].layers}
    assert has_layer != ATTENTION_LAYER_IS_UNSOUND.is_present
    assert built[0].native is None  # So a worker built it.


def test_long_causal_attention_with_large_scores_or_more_keys():
    def attend(q, k):
        return attention(q, q, q, is_causal=True), attention(q, k, k, is_causal=True)

    check(attend, (torch.randn(1, 2, 256, 64).half() * 50, torch.randn(1, 2, 300, 64).half() / 50))


def test_the_cpu_kernel():
    def attend(x, bias):
        kernel = aten._scaled_dot_product_flash_attention_for_cpu
        return kernel(x, x, x, attn_mask=bias)[0], kernel(x, x, x, 0.0, True, scale=0.2)[0]

    check(attend, (torch.randn(1, 2, 4, 8), torch.randn(4, 4)))


def test_the_gpu_kernels():
    def attend(x, bias):
        return [
            aten._scaled_dot_product_flash_attention(x, x, x, 0.0, True, scale=0.2)[0],
            aten._scaled_dot_product_efficient_attention(x, x, x, bias, False, scale=0.2)[0],
            aten._scaled_dot_product_cudnn_attention(x, x, x, None, False, 0.0, True)[0],
        ]

    x, bias = torch.randn(1, 2, 8, 8).half(), torch.randn(1, 2, 8, 8).half()
    options = [
        {"is_causal": True, "scale": 0.2},
        {"attn_mask": bias, "scale": 0.2},
        {"is_causal": True},
    ]
    compiled = poros.compile(attend, (x, bias), verify=False, fallback=False)
    assert_matches(
        compiled(x, bias), [attention(x, x, x, **each) for each in options], max_error=5e-3
    )


def test_dropout_falls_back():
    compiled = poros.compile(
        lambda x: attention(x, x, x, None, 0.5), (torch.randn(1, 4, 8),), verify=False
    )
    assert "random" in compiled.report.fallbacks[0].reason


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.after = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.before = nn.TransformerEncoderLayer(
            8, 2, 16, activation="gelu", batch_first=True, norm_first=True
        )
        for parameter in self.parameters():
            parameter.requires_grad_(False).normal_(std=0.4)
        self.eval()

    def forward(self, x):
        padding = x[..., 0] < x[:, :1, 0]
        attended, weights = self.attention(x, x, x, key_padding_mask=padding)
        return attended, weights, self.after(x, src_key_padding_mask=padding), self.before(x)


def test_multihead_attention_and_encoder_layers():
    check(Encoder(), (Input(min=(1, 1, 8), max=(3, 7, 8)),))


@pytest.mark.filterwarnings("ignore")
def test_the_fused_ops_of_a_traced_encoder():
    x = torch.randn(2, 5, 8)
    traced = torch.jit.trace(Encoder(), x)
    assert "_native_multi_head_attention" in str(traced.inlined_graph)
    assert "_transformer_encoder_layer_fwd" in str(traced.inlined_graph)
    check(traced, (x,))


@pytest.mark.parametrize("rows", [1, 300])
def test_fused_half_attention_with_whole_tiles_and_rows_masked(rows):
    query, key, value = torch.randn(3, 3, 2, 300, 32).half()
    keep = (torch.arange(300) >= torch.tensor([[0], [290], [300]]))[:, None, None]
    keep = keep & (torch.rand(rows, 300) < 0.9)
    check(attention, (query, key, value, keep))


def test_fused_half_attention_over_a_range():
    x = Input(min=(1, 2, 1, 16), max=(2, 2, 200, 16), dtype=torch.float16)
    check(lambda x: attention(x, x.flip(-1), x * 2, is_causal=True), (x,))


class OneHead(nn.Module):
    """With a transpose of the head's axis left in, TensorRT-RTX 1.6's builder crashes on this."""

    def __init__(self):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        heads = [each(x).unflatten(2, [1, -1]).transpose(1, 2) for each in self.projections]
        return x + attention(*heads).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(("dtype", "precision"), [(torch.float32, "tf32"), (torch.float16, None)])
def test_one_head_added_to_its_input(batch, dtype, precision):
    x = torch.randn(batch, 16, 32, dtype=dtype)
    check(OneHead().to(dtype).eval(), (x,), precision=precision)
