"""Networks that are wrong in plain fp16 are repaired in a few builds."""

import pytest
import torch
import torchvision
from torch import nn

import poros_py as poros
from poros_py.graph.torch_private import true_float32
from poros_py.testing import assert_matches


def from_timm(name, **options):
    return pytest.importorskip("timm").create_model(name, **options)


MODELS = {
    "levit": lambda: from_timm("levit_128s", img_size=64),
    "rexnet": lambda: from_timm("rexnet_100"),
    "deeplab": lambda: torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None),
}


def touchy(model, x):
    """With the statistics of one small batch, each batch norm amplifies rounding errors."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = 1.0
            nn.init.ones_(module.weight)
    with torch.no_grad():
        model.train()(x)
    return model.eval()


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_at_most_four_builds(name, builds, poros_device, record_property):
    model = touchy(MODELS[name](), torch.randn(2, 3, 64, 64)).to(poros_device)
    x = torch.randn(2, 3, 64, 64).to(poros_device)
    compiled = poros.compile(model, (x,), precision="fp16")
    report = compiled.report
    record_property("builds", len(builds))
    record_property("repair", report.precision_reason)
    record_property("relative_l2", report.agreement[0].relative_l2)
    assert 2 <= len(builds) <= 4 and not report.fallbacks
    assert len(report.kept_in_float32) < len(report.engines[0].ops) * 0.75
    with torch.no_grad(), true_float32():
        assert_matches(compiled(x), model(x), max_error=1e-1, relative_l2=2e-2)
