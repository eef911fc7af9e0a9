"""Small models of kinds that other converters' users have reported, each over a range."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torchvision.ops import deform_conv2d, nms

import poros_py as poros
from poros_py import Input

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
causal_mask = nn.Transformer.generate_square_subsequent_mask

torch.manual_seed(0)
TRANSFORMER = nn.Transformer(16, 2, 1, 1, 32, batch_first=True).eval()
HEAD = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
LSTM = nn.LSTM(4, 4, batch_first=True)
WINDOW, KERNEL = torch.hann_window(32), torch.randn(2, 2, 3, 3)
TURNS, EXPERTS = torch.polar(torch.ones(8, 4), torch.randn(8, 4)), torch.randn(2, 16, 16).bfloat16()


@pytest.fixture(autouse=True)
def _seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def causal_transformer(x):
    return TRANSFORMER(x, x, tgt_mask=causal_mask(x.shape[1]))


def rotary_embedding(x):
    return torch.view_as_real(torch.view_as_complex(x) * TURNS)


def fourier_layer(x):
    return torch.fft.irfft2(torch.fft.rfft2(x) * 2, s=(8, 8))


def stft_and_back(x):
    spectrum = torch.stft(x, 32, 8, window=WINDOW, return_complex=True)
    return torch.istft(spectrum * 0.5, 32, 8, window=WINDOW, length=x.shape[1])


def fake_quantization(x):
    scales, zeros = torch.full((3,), 0.1), torch.zeros(3, dtype=torch.int32)
    return torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -128, 127)


def uint8_image(x):
    return (x > 0).to(torch.uint8).permute(0, 2, 1) * 255


def unused_random_number(x):
    return x.relu() if torch.rand([]) is not None else x


def fill_value_from_a_tensor(x):
    return x + x.new_full((x.shape[0], 1), WINDOW[3])


def deformable_convolution(x):
    return deform_conv2d(x[:, :2], x[:, 2:, 1:-1, 1:-1], KERNEL)


def grouped_experts(x):
    ends = torch.arange(1, 3, dtype=torch.int32) * (x.shape[0] * 4)
    return torch._grouped_mm(x.flatten(0, 1).bfloat16(), EXPERTS, offs=ends)


def after_a_mask(x):
    return HEAD(x[x[..., 0] > 0])


def after_nms(x):
    corners = x[0, :, :2]
    boxes = torch.cat([corners, corners + x[0, :, 2:].abs() + 1], 1)
    return HEAD(boxes[nms(boxes, x[0, :, 0], 0.5)])


def packed_sequences(x):
    lengths = (x[..., 0] > -1).sum(1).clamp(min=1)
    return LSTM(nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))[1][0]


def length_regulator(x):
    durations = (x[0, :, 0].abs() * 2).long() + 1
    rows = zip(x[0], durations, strict=False)
    return HEAD(torch.cat([row.expand(int(count), -1) for row, count in rows]))


def report_of_a_match(function, shape):
    fast = poros.compile(function, (Input(min=(1, *shape), opt=(2, *shape), max=(4, *shape)),))
    expected = function(x := torch.randn(3, *shape))
    bound = 1e-1 if expected.dtype == torch.bfloat16 else 1e-4
    assert_close(fast(x), expected, atol=bound, rtol=bound)
    return fast.report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (causal_transformer, (5, 16)),
        (rotary_embedding, (8, 4, 2)),
        (fourier_layer, (2, 8, 8)),
        (stft_and_back, (256,)),
        (fake_quantization, (3, 4)),
        (uint8_image, (4, 4)),
        (unused_random_number, (4,)),
        (fill_value_from_a_tensor, (4,)),
        (deformable_convolution, (20, 6, 6)),
        (grouped_experts, (8, 16)),
    ],
)
def test_no_op_falls_back(function, shape):
    report = report_of_a_match(function, shape)
    assert not report.fallbacks and report.engines


@pytest.mark.slow
@pytest.mark.parametrize("function", [after_a_mask, after_nms, packed_sequences, length_regulator])
def test_the_layers_after_a_size_that_depends_on_data_are_in_engines(function):
    report = report_of_a_match(function, (6, 4))
    assert report.engines and not [each for each in report.fallbacks if "linear" in each.op]


def test_a_position_that_is_an_int():
    def model(cache, new, at):
        return torch.cat([cache[:at], new]).sum(0)

    cache, new = torch.randn(8, 2), torch.ones(1, 2)
    with pytest.raises(poros.PorosError, match=r"poros.Input\(min=..., max=...\) for an int"):
        poros.compile(model, (cache, new, 3))(cache, new, 5)
    fast = poros.compile(model, (cache, new, Input(min=0, max=8)))
    for at in (0, 5, 8):
        assert_close(fast(cache, new, at), model(cache, new, at))


def test_a_cache_that_starts_empty():
    past = Input(min=(0, 2), opt=(4, 2), max=(8, 2))
    fast = poros.compile(
        lambda past, new: F.softmax(torch.cat([past, new]), 0), (past, torch.randn(1, 2))
    )
    assert_close(fast(torch.zeros(0, 2), torch.randn(1, 2)), torch.ones(1, 2))


def tokens(name):
    return Input(min=(1, 2, 16), opt=(2, 5, 16), max=(3, 9, 16), names=["batch", name, None])


@pytest.mark.slow
@pytest.mark.parametrize("hint", [None, True])
def test_a_transformers_causal_mask_follows_the_length(hint):
    def model(source, target):
        mask = causal_mask(target.shape[1])
        return TRANSFORMER(source, target, tgt_mask=mask, tgt_is_causal=hint)

    fast = poros.compile(model, (tokens("source"), tokens("target")), fallback=False)
    source, target = torch.randn(3, 4, 16), torch.randn(3, 7, 16)
    assert_close(result := fast(source, target), model(source, target), **CLOSE)
    target[:, -1] += torch.randn(16)
    changed = fast(source, target)
    assert_close(changed[:, :-1], result[:, :-1], **CLOSE)
    assert not torch.allclose(changed[:, -1], result[:, -1], atol=1e-2)


@pytest.mark.slow
def test_a_transformer_obeys_a_mask_that_is_no_longer_causal():
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    masks = {"tgt_mask": causal_mask(5).isinf(), "tgt_key_padding_mask": padding}
    fast = poros.compile(TRANSFORMER, (x, x), kwargs=masks, fallback=False)
    for mask in (masks["tgt_mask"], torch.zeros(5, 5).bool(), torch.eye(5).roll(1, 1).bool()):
        given = masks | {"tgt_mask": mask}
        assert_close(fast(x, x, **given), TRANSFORMER(x, x, **given), **CLOSE)
