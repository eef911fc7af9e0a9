"""A row that is wholly masked with a large number, which verification's values never have."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.testing import assert_close

import poros_py as poros

LOWEST = torch.finfo(torch.float32).min


def ways_to_mask(q, k, v, keep, number):
    scores, bias, hidden = q @ k.mT / 4, (1 - keep) * number, keep == 0
    whole = int(max(number, -1e18))
    written_out = {
        "added": scores + bias,
        "added as integers": scores + (1 - keep.long()) * whole,
        "filled": scores.masked_fill(hidden, number),
        "filled, then biased": scores.masked_fill(hidden, number) + q[..., :4],
        "chosen": torch.where(hidden, number, scores),
        "made by a matmul": scores - (1 - keep[..., :1] @ keep[..., :1, :]) * -number,
        "looked up": scores + torch.embedding(q.new_tensor([[number], [0]]), keep.long())[..., 0],
        "baddbmm": torch.baddbmm(bias[0], q[0], k[0].mT, alpha=0.25),
    }
    return {name: each.softmax(-1) @ v for name, each in written_out.items()} | {
        "fused": attention(q, k, v, bias),
        "fused, for all queries": attention(q, k, v, bias[..., 3:, :]),
        "fused, twice masked": attention(q, k, v, bias + torch.full((4, 4), number).triu(1)),
        "not fused": attention(q[..., :8], k[..., :8], v, bias),
    }


@pytest.mark.parametrize(
    ("precision", "number"),
    [
        ("fp16", -1e9),
        ("fp16", -1e4),
        pytest.param("fp16", LOWEST, marks=pytest.mark.slow),
        *(pytest.param("bf16", number, marks=pytest.mark.slow) for number in (-1e4, -1e9, LOWEST)),
    ],
)
def test_a_masked_row_is_what_float32_gives(precision, number):
    inputs = (*torch.randn(3, 1, 2, 4, 16), keep := torch.ones(1, 1, 4, 4), number)
    fast = poros.compile(ways_to_mask, inputs, precision=precision, fallback=False)
    assert not fast.report.kept_in_float32
    keep[..., 3, :] = keep[..., 1, 2] = 0
    tolerance = 1e-2 if precision == "fp16" else 6e-2
    assert_close(fast(*inputs), ways_to_mask(*inputs), atol=tolerance, rtol=0)


def test_a_float16_model_masked_with_its_lowest_number():
    q, k, v = torch.randn(3, 1, 2, 4, 16).half() * 2
    bias = torch.zeros(4, 4).half()
    fast = poros.compile(attention, (q, k, v, bias), fallback=False)
    bias[3] = torch.finfo(torch.float16).min
    assert_close(fast(q, k, v, bias), attention(q, k, v, bias), atol=3e-2, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("need_weights", [True, False])
def test_multihead_attention_with_a_masked_row(need_weights):
    layer, x, bias = nn.MultiheadAttention(32, 2).eval(), torch.randn(4, 1, 32), torch.zeros(4, 4)

    def model(x, bias):
        return layer(x, x, x, attn_mask=bias, need_weights=need_weights)[0]

    fast = poros.compile(model, (x, bias), precision="fp16", fallback=False)
    bias[2], bias[3] = -1e4, -1e9
    assert_close(fast(x, bias), model(x, bias).detach(), atol=5e-3, rtol=0)
