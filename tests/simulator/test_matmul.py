import pytest
import torch
import torch.nn.functional as F

from poros_py.network.binding import trt


def test_matrix_multiply_and_einsum(rig):
    a, b, v = rig.random(2, 3, 4), rig.random(1, 4, 5), rig.random(1, 4)
    for left, op0, right, op1, expected in [
        (a, "NONE", b, "NONE", a @ b),
        (a.mT, "TRANSPOSE", b.mT, "TRANSPOSE", a @ b),
        (a, "NONE", v, "VECTOR", a @ v[0]),
        (v, "VECTOR", b, "NONE", v[0] @ b),
        (v, "VECTOR", v, "VECTOR", (v * v).sum(1)),
    ]:
        first, second = (getattr(trt.MatrixOperation, op) for op in (op0, op1))
        result = rig.add("matrix_multiply", rig.input(left), first, rig.input(right), second)
        rig.expect(f"{op0} {op1}", result, expected)
    pair = [rig.input(a), rig.input(b[0])]
    rig.expect("einsum", rig.add("einsum", pair, "bij,jk->kbi"), (a @ b).permute(2, 0, 1))
    fine = torch.randn(3, 4)
    rig.expect("einsum of one", rig.add("einsum", [rig.input(fine)], "ij->j"), fine.sum(0))
    rig.check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_attention(rig, dtype):
    q, (k, v) = rig.random(2, 4, 5, 16) / 4, rig.random(2, 2, 4, 7, 16)
    allowed = (torch.rand(2, 1, 5, 7) > 0.4).index_fill(3, torch.tensor(2), True)
    for name, heads, causal, mask in [
        ("plain", 4, False, None),
        ("causal", 4, True, None),
        ("boolean mask", 4, False, allowed),
        ("added mask", 4, False, rig.random(1, 4, 5, 7)),
        ("shared heads", 2, False, None),
    ]:
        operands = q, k[:, :heads], v[:, :heads]
        fed = [rig.input(operand.to(dtype)) for operand in operands]
        softmax = trt.AttentionNormalizationOp.SOFTMAX
        attention = rig.layer("attention", *fed, softmax, causal, decomposable=True)
        if mask is not None:
            attention.mask = rig.input(mask.to(dtype) if mask.is_floating_point() else mask)
        expected = F.scaled_dot_product_attention(
            *operands, mask, is_causal=causal, scale=1, enable_gqa=True
        )
        rig.expect(name, attention.get_output(0), expected.to(dtype), 3e-3)
    rig.check()


def test_attention_to_nothing_is_nan(rig):
    x = torch.ones(1, 1, 2, 16).half()
    fed = [rig.input(x) for _ in range(3)]
    softmax = trt.AttentionNormalizationOp.SOFTMAX
    mask = rig.input([[[[True, False], [False, False]]]])
    result = rig.add("attention", *fed, softmax, False, decomposable=True, mask=mask)
    rig.expect("masked row", result, x.index_fill(2, torch.tensor(1), torch.nan))
    rig.check()
