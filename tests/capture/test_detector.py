"""A whole detector of torchvision's, with its thresholds and its NMS."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator

import poros_py as poros


def detector():
    torch.manual_seed(0)
    backbone = nn.Conv2d(3, 32, 8, 8)
    backbone.out_channels = 32
    anchors = AnchorGenerator(((8,),), ((1.0,),))
    model = FCOS(backbone, 3, 32, 48, anchor_generator=anchors, score_thresh=0.3).eval()
    nn.init.normal_(model.head.classification_head.cls_logits.weight, std=0.2)
    return model


@pytest.mark.slow
@torch.no_grad()
def test_fcos_gives_the_same_boxes():
    model = detector()
    compiled = poros.compile(model, ([torch.rand(3, 40, 56)],))
    assert not [each for each in compiled.report.fallbacks if "conv" in each.op]
    expected = model(images := [torch.rand(3, 40, 56)])
    assert len(expected[0]["boxes"]) > 1
    assert_close(compiled(images), expected, atol=1e-3, rtol=1e-4)
