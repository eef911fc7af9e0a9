"""Each network becomes one engine with no fallback, over a range, and matches PyTorch."""

import pytest
import torch
import torchvision.models as vision
import transformers
from torch import nn

import poros_py as poros
from poros_py.testing import check
from tests.models.zoo import Detector, UNet3d, calibrated

slow = pytest.mark.slow
BOUNDS = {None: 1e-4, "fp16": 1e-2}


@pytest.fixture
def check_whole(poros_device, record_property):
    def run(model, *inputs, precision=None, **kwargs):
        model = model.to(poros_device)
        bound = BOUNDS[precision]
        report = check(model, inputs, kwargs=kwargs, precision=precision, relative_l2=bound).report
        assert len(report.engines) == 1
        record_property("relative_l2", max(each.relative_l2 for each in report.agreement))

    return run


def batches(*shape):
    return poros.Input(min=(1, *shape), opt=(2, *shape), max=(4, *shape))


def swin():
    model = vision.swin_t()
    for name, parameter in model.named_parameters():
        if "position_bias" in name:
            nn.init.normal_(parameter)
    return model


def vit():
    model = vision.vit_b_16()
    model.heads.head.reset_parameters()  # It starts as zeros.
    return model


def deeplab():
    return vision.segmentation.deeplabv3_resnet50(weights_backbone=None)


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (vision.mobilenet_v2, 96),
        pytest.param(vision.resnet50, 224, marks=slow),
        pytest.param(vision.vgg16, 224, marks=slow),
        pytest.param(
            lambda: vision.inception_v3(init_weights=False), 299, marks=slow, id="inception_v3"
        ),
        pytest.param(vision.efficientnet_b0, 224, marks=slow),
        pytest.param(vision.convnext_tiny, 224, marks=slow),
        pytest.param(vit, 224, marks=slow),
        pytest.param(swin, 224, marks=slow),
        pytest.param(deeplab, 224, marks=slow),
    ],
)
def test_vision(check_whole, make, size):
    model = calibrated(make(), torch.randn(4, 3, size, size))
    check_whole(model, batches(3, size, size))


def test_unet_3d(check_whole):
    check_whole(calibrated(UNet3d(), torch.randn(2, 1, 16, 16, 16)), batches(1, 16, 24, 24))


@pytest.mark.parametrize("precision", BOUNDS)
def test_detector(check_whole, precision):
    images = poros.Input(min=(1, 3, 64, 64), opt=(2, 3, 96, 128), max=(4, 3, 160, 160))
    model = calibrated(Detector(), torch.randn(4, 3, 96, 96))
    check_whole(model, images, precision=precision)


def test_bidirectional_lstm(check_whole):
    model = nn.LSTM(32, 64, num_layers=2, bidirectional=True, batch_first=True).eval()
    check_whole(model, poros.Input(min=(1, 1, 32), opt=(2, 16, 32), max=(8, 64, 32)))


def text(example):
    names = {0: "batch", 1: "length"}
    return poros.Input(min=(1, 1), max=(4, 128), example=example, names=names)


def padded_text(vocabulary=1000):
    mask = (torch.arange(24) < torch.tensor([[24], [9]])).long()
    return {"input_ids": text(torch.randint(vocabulary, (2, 24))), "attention_mask": text(mask)}


SIZES = ["small", pytest.param("full", marks=slow)]


def config(kind, size, **small):
    return kind(**small) if size == "small" else kind()


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("size", SIZES)
def test_bert(check_whole, size, precision):
    small = {"hidden_size": 48, "num_hidden_layers": 2, "intermediate_size": 64}
    model = transformers.BertModel(config(transformers.BertConfig, size, **small)).eval()
    check_whole(model, precision=precision, **padded_text())


@pytest.mark.parametrize("size", SIZES)
def test_gpt2(check_whole, size):
    model = transformers.GPT2LMHeadModel(
        config(transformers.GPT2Config, size, n_embd=48, n_layer=2)
    )
    check_whole(model.eval(), use_cache=False, **padded_text())


@pytest.mark.parametrize("size", SIZES)
def test_t5_encoder(check_whole, size):
    small = {"d_model": 32, "d_ff": 64, "num_layers": 2}
    model = transformers.T5EncoderModel(config(transformers.T5Config, size, **small))
    check_whole(model.eval(), **padded_text())


@pytest.mark.parametrize("size", SIZES)
def test_whisper_encoder(check_whole, size):
    small = {"d_model": 48, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 50}
    settings = config(transformers.WhisperConfig, size, **small)
    model = transformers.WhisperModel(settings).get_encoder().eval()
    check_whole(model, batches(settings.num_mel_bins, 2 * settings.max_source_positions))
