"""Whole models: trained PP-OCR, and one `paddle.vision` model of each family."""

import pytest
import torch
from PIL import Image

import poros_py as poros
from examples import ocr as example
from graphs.paddle import ocr, vision
from graphs.paddle.samples import dynamic_input
from poros_py.testing.paddle import assert_matches_paddle
from poros_py.verification.comparison import errors

QUICK_FAMILIES = ("LeNet", "squeezenet1_1")


def one_engine(model, shapes):
    compiled = poros.compile(model, (shapes,), precision="fp32", fallback=False)
    assert len(compiled.report.engines) == 1
    return compiled


def worst_errors(compiled, recording):
    """The largest error over the largest magnitude, and the relative L2 error."""
    ours = [compiled(*run.inputs) for run in recording.runs]
    return errors(ours, [list(run.outputs.values()) for run in recording.runs])


def slow_except(quick, names):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", slow_except(["rec"], ["rec", "cls"]))
def test_ocr_model(name, record_property):
    recording = ocr.record_model(name)
    compiled = one_engine(recording.model, ocr.MODELS[name][1])
    record_property("float32", worst_errors(compiled, recording))
    assert_matches_paddle(compiled, recording, atol=1e-4)


@pytest.mark.slow
def test_ocr_detector(record_property):
    recording = ocr.record_model("det")
    compiled = one_engine(recording.model, ocr.MODELS["det"][1])
    # At the edges of text, Paddle's float32 result is itself up to 2e-4 from its float64 one.
    for name, oracle in {"float32": recording, "float64": ocr.record_in_float64("det")}.items():
        record_property(name, worst_errors(compiled, oracle))
        assert_matches_paddle(compiled, oracle, relative_l2=1e-4, max_error=1e-3)
    assert_matches_paddle(compiled, ocr.record_in_float64("det"), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_example_reads_rendered_text(precision):
    page, alphabet = ocr.record_page()
    models = (ocr.record_model(name).model for name in ("det", "rec"))
    reader = example.Reader(*models, alphabet, precision)
    assert reader.read(example.to_tensor(Image.open(page))) == example.LINES
    assert reader.detect.report.fallbacks == reader.recognise.report.fallbacks == []


@pytest.mark.parametrize("name", slow_except(QUICK_FAMILIES, vision.FAMILIES))
def test_vision_family(name, tmp_path, record_property):
    recording = vision.record_family(name, tmp_path)
    size, channels = vision.FAMILIES[name]
    for scores in recording.runs[-1].outputs.values():
        # The result must depend on the image by far more than the tolerance.
        assert torch.dist(*scores, float("inf")) > 1e-2 * scores.abs().max()
    compiled = one_engine(recording.model, dynamic_input((1, 2, 2), channels, size, size))
    record_property("float32", worst_errors(compiled, recording))
    assert_matches_paddle(compiled, recording, max_error=1e-4)


@pytest.mark.poros_gpu
def test_examples_may_be_on_the_gpu(tmp_path):
    recording = vision.record_family("LeNet", tmp_path)
    run = recording.runs[-1]
    compiled = one_engine(recording.model, run.inputs[0].cuda())
    assert_matches_paddle(compiled, recording._replace(runs=[run]), max_error=1e-4)
