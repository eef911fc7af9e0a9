import pytest
import torch

import poros_py as poros
from poros_py.testing import assert_matches, check

ops = pytest.importorskip("torchvision.ops")

ROIS = torch.tensor(
    [
        [0, 1.3, 2.1, 14.9, 9.2],
        [1, -9.0, -7.0, 60.0, 45.0],  # Far past each edge.
        [1, 3.0, 3.0, 3.0, 3.0],
        [0, 0.0, 0.0, 12.0, 8.0],  # Bins of whole pixels.
        [1, 4.2, 4.4, 4.9, 5.3],
        [0, 15.0, 11.0, 21.0, 17.0],
    ]
)


def pooled(ratio, aligned):
    return lambda x, rois: ops.roi_align(x, rois, (2, 3), 0.5, ratio, aligned)


@pytest.mark.parametrize("ratio, aligned", [(2, False), (3, True), (-1, False), (0, True)])
def test_roi_align(ratio, aligned):
    model, x = pooled(ratio, aligned), torch.randn(2, 3, 7, 9)
    compiled = check(model, (x, ROIS))
    for _ in range(10):
        corner, extent = torch.randn(6, 2) * 8 + 4, torch.rand(6, 2) ** 2 * 40
        rois = torch.cat([ROIS[:, :1], corner, corner + extent], 1)
        assert_matches(compiled(x, rois), model(x, rois))
    x[0, 0, 0, 8], x[1, 1, 4, 4] = torch.nan, torch.inf
    assert_matches(compiled(x, ROIS[[0, 4] * 3]), model(x, ROIS[[0, 4] * 3]))


@pytest.mark.slow
@pytest.mark.parametrize("ratio", [2, -1])
def test_roi_align_with_dynamic_shapes(ratio):
    x = poros.Input(min=(2, 3, 2, 2), opt=(2, 3, 7, 9), max=(3, 3, 12, 12))
    check(pooled(ratio, True), (x, poros.Input(min=(1, 5), max=(6, 5), example=ROIS)))


def test_large_adaptive_roi_align_falls_back():
    def model(x, rois):
        return ops.roi_align(x, rois, 32)

    compiled = poros.compile(model, (torch.randn(2, 1, 64, 64), ROIS))
    assert "give a sampling_ratio" in compiled.report.fallbacks[0].reason


def test_deformable_convolution_over_a_range():
    kernel = torch.randn(2, 2, 3, 3)
    inputs = poros.Input(min=(1, 20, 6, 6), opt=(2, 20, 6, 6), max=(4, 20, 6, 6))
    check(lambda x: ops.deform_conv2d(x[:, :2], x[:, 2:, 1:-1, 1:-1], kernel), (inputs,))


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_modulated_deformable_convolution(precision):
    layer = ops.DeformConv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2)
    x, offset, mask = torch.randn(2, 4, 7, 5), torch.randn(2, 24, 4, 7), torch.rand(2, 12, 4, 7)
    check(layer, (x, offset * 3, mask), precision=precision)
