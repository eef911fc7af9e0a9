"""Trained networks, fetched from the Hugging Face hub or its cache."""

import pytest
import timm
import torch
import transformers

import poros_py as poros
from poros_py.testing import check
from tests.models.zoo import calibrated

slow = pytest.mark.slow
IMAGES = poros.Input(min=(1, 3, 160, 160), opt=(8, 3, 224, 224), max=(32, 3, 320, 320))
FORMS = {
    "module": lambda model, _: model,
    "scripted": lambda model, _: torch.jit.script(model),
    "traced": torch.jit.trace,
}


def resnet18():
    return timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()


def resnet50():
    """Untrained, so that it needs no network. Damped branches keep it well-conditioned."""
    model = timm.create_model("resnet50")
    for name, parameter in model.named_parameters():
        if name.endswith("bn3.weight"):
            torch.nn.init.constant_(parameter, 0.2)
    return calibrated(model, torch.randn(4, 3, 160, 160))


@slow
@pytest.mark.parametrize(("precision", "bound"), [("fp32", 1e-4), ("fp16", 1e-2)])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("make", [pytest.param(resnet18, marks=pytest.mark.downloads), resnet50])
def test_resnets_over_batch_and_size(make, form, precision, bound, poros_device, record_property):
    model = FORMS[form](make().to(poros_device), torch.randn(2, 3, 224, 224, device=poros_device))
    report = check(model, (IMAGES,), precision=precision, relative_l2=bound).report
    assert len(report.engines) == 1
    assert len(report.agreement) == 3
    record_property("relative_l2", max(each.relative_l2 for each in report.agreement))


@pytest.mark.downloads
@pytest.mark.parametrize("form", FORMS)
def test_resnet18_on_small_images(form):
    model = FORMS[form](resnet18(), torch.randn(2, 3, 64, 64))
    images = poros.Input(min=(1, 3, 32, 32), opt=(2, 3, 64, 64), max=(3, 3, 70, 70))
    assert len(check(model, (images,), relative_l2=1e-4).report.engines) == 1


@slow
@pytest.mark.downloads
@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_image_classifiers(name, record_property):
    model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    images = poros.Input(min=(1, 3, 224, 224), max=(2, 3, 224, 224))
    report = check(model, (images,), relative_l2=1e-4).report
    assert len(report.engines) == 1
    record_property("relative_l2", max(each.relative_l2 for each in report.agreement))


@slow
@pytest.mark.downloads
def test_distilbert(record_property):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    sentences = ["A wonderful film, and one that I would gladly watch again.", "Dull."]
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        sentences, padding=True, return_tensors="pt"
    )
    examples = {key: batch[key] for key in ("input_ids", "attention_mask")}
    shapes = {"min": (1, 1), "max": (4, 64), "names": {0: "batch", 1: "length"}}
    dynamic = {key: poros.Input(**shapes, example=x) for key, x in examples.items()}
    compiled = check(model, kwargs=dynamic, relative_l2=1e-4)
    assert len(compiled.report.engines) == 1
    assert compiled(**examples).logits.argmax(-1).tolist() == [1, 0]
    record_property("relative_l2", max(each.relative_l2 for each in compiled.report.agreement))
