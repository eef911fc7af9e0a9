"""Trained models and torchvision's detectors, as their users call them."""

import pytest
import torch
import torchvision
import transformers
from torch.testing import assert_close

import poros_py as poros

pytestmark = pytest.mark.slow

# Verification runs the largest shapes, which takes the simulator long.
SMALL = {"batch": (1, 3), "length": (2, 24), "cache": (32, 64)}


def generated(model, inputs, tokens=8):
    options = {"max_new_tokens": tokens, "do_sample": False}
    return [model.generate(**inputs, **options, num_beams=beams) for beams in (1, 3)]


def assert_generates_alike(model, seen, other):
    fast = poros.optimize(model, lambda m: generated(m, seen, 4), ranges=SMALL)
    assert fast.poros.report.run == "agrees with the original's"
    assert_close(generated(fast, other), generated(model, other), atol=0, rtol=0)
    report = fast.poros.report
    print(report)
    assert not report.misses and not report.in_pytorch
    assert sum(each.calls for each in report.parts if each.is_decoding_step) > 8


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("name", "kind", "prefix"),
    [
        ("openai-community/gpt2", "CausalLM", ""),
        ("google-t5/t5-small", "Seq2SeqLM", "translate English to German: "),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM", ""),
    ],
    ids=["gpt2", "t5", "smollm2"],
)
def test_the_same_tokens(name, kind, prefix):
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = "The weather in Paris is", "A compiler turns the source code of a program into"
    seen, other = (tokenizer(prefix + text, return_tensors="pt") for text in texts)
    assert_generates_alike(model, seen, other)


@pytest.mark.downloads
def test_whisper():
    name = "openai/whisper-tiny"
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32)
    features = transformers.AutoFeatureExtractor.from_pretrained(name)
    time = torch.arange(48_000) / 16_000

    def tune(pitch):
        wave = (time * pitch * (1 + (time * 3).floor() % 4 / 4)).sin() * (time * 9).sin()
        return features(wave.numpy(), sampling_rate=16_000, return_tensors="pt")

    fast = poros.optimize(model, lambda m: generated(m, tune(1400), 3), ranges={"batch": (1, 1)})
    assert fast.poros.report.run == "agrees with the original's"
    assert_close(generated(fast, tune(2800)), generated(model, tune(2800)), atol=0, rtol=0)
    report = fast.poros.report
    print(report)
    assert not report.misses and not report.in_pytorch
    assert any(each.calls for each in report.parts if each.is_decoding_step)


def picture(height, width, seed):
    """Coloured blobs on a smooth ground."""
    coarse = torch.rand(1, 3, 6, 8, generator=torch.Generator().manual_seed(seed))
    blobs = torch.nn.functional.interpolate(coarse, (height, width), mode="bicubic")[0]
    return ((blobs > 0.6) * 0.5 + blobs * 0.5).clamp(0, 1)


@pytest.mark.downloads
def test_detr():
    model = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")

    def detect(model, image):
        mask = torch.ones(1, *image.shape[1:], dtype=torch.long)
        found = model(pixel_values=(image[None] - 0.45) / 0.225, pixel_mask=mask)
        return found.pred_boxes, found.logits.argmax(-1)

    seen, other = picture(128, 160, 0), picture(150, 117, 1)
    fast = poros.optimize(model, lambda m: detect(m, seen), ranges={"batch": (1, 1)})
    assert_close(detect(fast, other), detect(model, other), atol=1e-4, rtol=0)
    report = fast.poros.report
    print(report)
    assert [(each.module, each.calls) for each in report.parts] == [("", 1)]


def detector(name):
    """One with random weights, whose activations and scores are spread as a trained one's are."""
    torch.manual_seed(0)
    options = {"num_classes": 2 if "keypoint" in name else 5}
    if "ssd" not in name:
        options |= {"min_size": 96, "max_size": 128}
    if "rcnn" in name:
        options |= {"rpn_post_nms_top_n_test": 12, "box_detections_per_img": 4}
        options |= {"rpn_score_thresh": 0.0}
    else:
        options |= {"score_thresh": 0.0, "detections_per_img": 10}
    model = torchvision.models.get_model(name, weights=None, weights_backbone=None, **options)
    model.eval()
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
            torch.nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train().momentum = None
            torch.nn.init.constant_(module.weight, 0.3)
            torch.nn.init.constant_(module.bias, 0.3)
    with torch.no_grad():
        model([picture(96, 128, seed) for seed in range(2, 6)])
    return model.eval()


@pytest.mark.parametrize("name", torchvision.models.list_models(torchvision.models.detection))
@torch.no_grad()
def test_a_detector_has_its_backbone_and_heads_in_engines(name):
    model = detector(name)
    seen, other = [picture(96, 128, 0)], [picture(120, 90, 1)]
    fast = poros.optimize(model, lambda m: m(seen), ranges={"batch": (1, 1)})
    expected, actual = model(other), fast(other)
    report = fast.poros.report
    print(report)
    assert len(expected[0]["boxes"]) > 1
    assert_close(actual, expected, atol=2e-2, rtol=1e-3)
    served = tuple(f"{each.module}." * bool(each.module) for each in report.parts if each.calls)
    heavy = (torch.nn.Conv2d, torch.nn.ConvTranspose2d, torch.nn.Linear)
    layers = [f"{path}." for path, each in model.named_modules() if isinstance(each, heavy)]
    assert all(path.startswith(served) for path in layers)
