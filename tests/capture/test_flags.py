"""PyTorch's own settings do not stop a trace, and are as they were after it."""

import functools

import torch
from torch.testing import assert_close

import poros_py as poros


def test_cudnn_in_true_float32(request):
    conv = torch.backends.cudnn.conv
    request.addfinalizer(functools.partial(setattr, conv, "fp32_precision", conv.fp32_precision))
    conv.fp32_precision = "ieee"
    x = torch.randn(3)
    assert_close(poros.compile(lambda x: x.add_(1) * 2, (x,))(x.clone()), (x + 1) * 2)
    assert torch.backends.cudnn.conv.fp32_precision == "ieee" and torch.backends.cudnn.enabled
