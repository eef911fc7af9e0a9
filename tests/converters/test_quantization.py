import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F

import poros_py as poros
from poros_py.testing import check

quantized = torch.ops.quantized_decomposed

SCALES = torch.tensor([0.1, 0.25, 0.013])
ZEROS = torch.tensor([0, 4, -6], dtype=torch.int32)
INT8 = (-128, 127, torch.int8)


def near_ties():
    """For each scale, every value halfway between two levels, and the floats next to it."""
    ties = (torch.arange(-140, 140) + 0.5) * SCALES[:, None]
    return torch.stack([ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1)])


def over_batches(x):
    return (poros.Input(min=(1, *x.shape[1:]), max=x.shape, example=x),)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_fake_quantization_is_exact(precision):
    def model(x):
        scales, zeros = SCALES.to(x.device), ZEROS.to(x.device)
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 255),
            torch.fake_quantize_per_tensor_affine(x, scales[2:], zeros[2:], -128, 127),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -128, 127),
            torch._fake_quantize_learnable_per_tensor_affine(x, scales[:1], scales[1:2], -8, 7),
        )

    check(model, over_batches(near_ties()), precision=precision, atol=0)


def test_fake_quantization_of_what_is_not_finite():
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30])
    check(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 255), (x,), atol=0)


def test_quantize_and_dequantize_are_exact():
    def model(x):
        scales, zeros = SCALES.to(x.device), ZEROS.to(x.device)
        whole = (0.013, 7, 0, 255, torch.uint8)
        held = (scales[:1].double(), zeros[1:2].long(), *INT8)
        channels, tokens = (scales, zeros, 1, *INT8), (scales[:, None], zeros[:, None], *INT8)
        a = quantized.quantize_per_tensor(x, *whole)
        b = quantized.quantize_per_tensor.tensor(x, *held)
        c = quantized.quantize_per_channel(x, *channels)
        d = quantized.quantize_per_token(x[0], *tokens)
        e = quantized.quantize_per_channel_group(x[0], *tokens, 280)
        return (
            (a, quantized.dequantize_per_tensor(a, *whole)),
            (b, quantized.dequantize_per_tensor.tensor(b, *held)),
            (c, quantized.dequantize_per_channel(c, *channels)),
            (d, quantized.dequantize_per_token(d, *tokens, torch.float32)),
            (e, quantized.dequantize_per_channel_group(e, *tokens, 280, torch.float32)),
        )

    check(model, (near_ties(),), atol=0)


class Stored(torch.nn.Module):
    """A layer whose weight is kept in 8 bits."""

    def __init__(self, function, dtype=torch.int8, shape=(2048, 1024)):
        super().__init__()
        limits, self.function = torch.iinfo(dtype), function
        self.register_buffer("weight", torch.randint(limits.min, limits.max + 1, shape).to(dtype))
        self.register_buffer("scale", torch.rand(shape[0]) / 1000)

    def forward(self, x):
        return self.function(x, self.weight, self.scale)


def by_the_op(weight, scale):
    return quantized.dequantize_per_channel(weight, scale, None, 0, *INT8)


def unpacked(weight):
    return torch.cat([weight[:, :512] & 15, weight[:, 512:] >> 4], 1)


WEIGHT_ONLY = {
    "dequantize": (lambda x, w, s: F.linear(x, by_the_op(w, s)), torch.int8),
    "cast": (lambda x, w, s: x @ w.T.to(x.dtype) * s, torch.int8),
    "promotion": (lambda x, w, s: F.linear(x, w * s[:, None]), torch.int8),
    "unsigned": (lambda x, w, s: F.linear(x, (w.float() - 120) * s[:, None]), torch.uint8),
    "four bits": (lambda x, w, s: F.linear(x, unpacked(w) * s[:, None]), torch.uint8),
    "packed matmul": (torch._weight_int8pack_mm, torch.int8),
    "convolution": (
        lambda x, w, s: F.conv2d(x.view(1, 64, 8, 8), by_the_op(w, s).view(-1, 64, 4, 4)),
        torch.int8,
    ),
}


@pytest.mark.parametrize("precision", [None, pytest.param("fp16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", WEIGHT_ONLY)
def test_an_8_bit_weight_stays_small(name, precision, tmp_path):
    model, x = Stored(*WEIGHT_ONLY[name]), torch.randn(4, 1024)
    compiled = check(model, (x,), precision=precision)
    compiled.export_plan(tmp_path / "model.plan")
    bytes_each = (tmp_path / "model.plan").stat().st_size / model.weight.numel()
    assert bytes_each < 1.3  # The rest is kernels.


def test_an_int8_matmul_is_exact():
    model = Stored(lambda x, w, _: torch._int_mm(x, w), shape=(2200, 8))
    x = torch.randint(-128, 128, (24, 2200), dtype=torch.int8)
    x[0], model.weight[:, 0] = 127, 127
    x[0, 0] = 2  # The sum is past what float32 holds.
    check(model, (x,), precision="fp16")
