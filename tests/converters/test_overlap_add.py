"""`fold`, against PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F

from poros_py import Input
from poros_py.testing import check


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": (2, 3), "stride": (3, 2), "dilation": (2, 1), "padding": (0, 2)},
        {"kernel_size": (1, 4), "stride": (1, 5), "dilation": (1, 3)},
    ],
)
@pytest.mark.parametrize("batch", [(), (2,)])
def test_fold(settings, batch):
    x = F.unfold(torch.randn(*batch, 2, 7, 11), **settings)
    x[..., 1, 2] = math.nan  # It must reach one element alone.
    check(lambda x: F.fold(x, (7, 11), **settings), (x,))


def test_a_vocoders_frames_of_any_number():
    def model(x):
        return F.fold(x, (1, (x.shape[-1] - 1) * 320 + 1280), (1, 1280), stride=(1, 320))

    check(model, (Input(min=(1, 1280, 2), max=(3, 1280, 60)),))
