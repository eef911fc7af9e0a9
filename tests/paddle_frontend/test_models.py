"""Whole models: trained PP-OCR, and one `paddle.vision` model of each family."""

import pytest
import torch
from PIL import Image

import poros_py as poros
from examples import ocr as example
from graphs.paddle import ocr, vision
from graphs.paddle.samples import ranged
from poros_py.testing.paddle import assert_matches_paddle

QUICK_FAMILIES = ("LeNet", "squeezenet1_1")


def one_engine(model, shapes):
    compiled = poros.compile(model, (shapes,), precision="fp32", fallback=False)
    assert len(compiled.report.engines) == 1
    return compiled


def slow_except(quick, names):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", slow_except(["rec"], ["rec", "cls"]))
def test_ocr_model(name):
    recording = ocr.record_model(name)
    assert_matches_paddle(one_engine(recording.model, ocr.MODELS[name][1]), recording, atol=1e-4)


@pytest.mark.slow
def test_ocr_detector():
    recording = ocr.record_model("det")
    compiled = one_engine(recording.model, ocr.MODELS["det"][1])
    # At the edges of text, Paddle's float32 result is itself up to 2e-4 from its float64 one.
    assert_matches_paddle(compiled, ocr.record_in_float64("det"), atol=1e-4)
    assert_matches_paddle(compiled, recording, relative_l2=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_example_reads_rendered_text(precision):
    page, alphabet = ocr.record_page()
    models = (ocr.record_model(name).model for name in ("det", "rec"))
    reader = example.Reader(*models, alphabet, precision)
    assert reader.read(example.to_tensor(Image.open(page))) == example.LINES
    assert reader.detect.report.fallbacks == reader.recognise.report.fallbacks == []


@pytest.mark.parametrize("name", slow_except(QUICK_FAMILIES, vision.FAMILIES))
def test_vision_family(name, tmp_path):
    recording = vision.record_family(name, tmp_path)
    size, channels = vision.FAMILIES[name]
    for scores in recording.runs[-1].outputs.values():
        # The result must depend on the image by far more than the tolerance.
        assert torch.dist(*scores, float("inf")) > 1e-2 * scores.abs().max()
    compiled = one_engine(recording.model, ranged((1, 2, 2), channels, size, size))
    assert_matches_paddle(compiled, recording, max_error=1e-4)
