import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poros_py as poros
from poros_py import Input
from poros_py.testing import check

aten = torch.ops.aten


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(
            [
                nn.BatchNorm1d(6),
                nn.BatchNorm1d(6, affine=False),
                nn.BatchNorm1d(6, track_running_stats=False),
                nn.InstanceNorm1d(6, affine=True),
                nn.InstanceNorm1d(6, track_running_stats=True),
                nn.GroupNorm(2, 6),
                nn.GroupNorm(6, 6, affine=False),
                nn.LayerNorm(8),
                nn.LayerNorm((6, 8), bias=False),
                nn.RMSNorm(8),
            ]
        )
        for value in self.state_dict().values():
            if value.is_floating_point():
                value.uniform_(0.5, 2)
        self.eval()

    def forward(self, x):
        return [norm(x) for norm in self.norms]


def test_norms_over_a_varying_batch():
    check(Norms(), (Input(min=(1, 6, 8), max=(4, 6, 8)),))


def test_a_large_mean_does_not_cancel_the_variance():
    check(Norms(), (torch.randn(2, 6, 8) + 1000,), max_error=5e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_squares_of_halves_do_not_overflow(dtype):
    check(Norms().to(dtype), ((torch.randn(2, 6, 8) * 3000).to(dtype),))


@pytest.mark.parametrize(
    "x",
    [
        torch.randn(2, 64, 32, 32) + 1000,
        torch.randn(1, 64, 5) * 3000,
        torch.randn(3, 64, 2, 3, 5) * 1e-3,
        Input(min=(1, 64, 1, 2), max=(3, 64, 40, 33), dtype=torch.float16),
    ],
    ids=["a large mean", "large squares", "a variance near epsilon", "dynamic shapes"],
)
def test_group_norm_in_fp16(x, built):
    weight, bias = torch.randn(2, 64).half()

    def norms(x, weight, bias):
        return (
            F.silu(F.group_norm(x, 32, weight, bias)),
            F.group_norm(x, 4, bias=bias, eps=1e-6),
            F.group_norm(x, 2, eps=1e-12),
            F.group_norm(x, 1, weight),
        )

    check(norms, (x if isinstance(x, Input) else x.half(), weight, bias))
    assert "NORMALIZATION" in {layer.type for layer in built[0].layers}


@pytest.mark.parametrize("size", [8, 64])
def test_group_norm_between_convolutions(size):
    """Where channels are last, TensorRT has a kernel for it and the SiLU."""
    model = nn.Sequential(
        nn.Conv2d(8, 320, 1), nn.GroupNorm(32, 320), nn.SiLU(), nn.Conv2d(320, 8, 1)
    ).half()
    for each in model[1].parameters():
        nn.init.normal_(each)
    shapes = Input(min=(1, 8, size, size), max=(2, 8, size, size + 3), dtype=torch.float16)
    check(model, (shapes,))


def test_the_default_epsilon_of_rms_norm():
    def norms(*tensors):
        return [F.rms_norm(x, [8]) for x in tensors]

    x = torch.randn(3, 8) * 1e-3
    check(norms, (x, x.half(), x.bfloat16()))


def test_varying_normalized_axes():
    def norms(x):
        return (
            F.group_norm(x, 2),
            F.instance_norm(x),
            F.layer_norm(x, x.shape[2:]),
            F.local_response_norm(x, 3, 0.5),
        )

    check(norms, (Input(min=(1, 4, 2, 1), max=(2, 4, 7, 9)),))


def test_statistics_and_computed_parameters():
    def norms(x, weight, bias, mean, variance):
        return (
            aten.native_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-3),
            aten._native_batch_norm_legit.no_stats(x, weight, None, True, 0.1, 1e-3),
            aten._native_batch_norm_legit_no_training(x, None, bias, mean, variance, 0.1, 0.5)[0],
            aten.native_group_norm(x, weight, bias, 2, 4, 4, 2, 1e-3),
            aten.native_layer_norm(x, [4], weight, bias, 1e-3),
        )

    check(norms, (torch.randn(2, 4, 4), *torch.rand(4, 4)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_softmax_of_extreme_values(dtype):
    def softmaxes(x):
        functions = (torch.softmax, torch.log_softmax, aten._safe_softmax)
        return [function(x, dim) for function in functions for dim in (0, -1)]

    inf, nan = torch.inf, torch.nan
    rows = [[3e4, -3e4, 29_990], [0, -inf, 1], [-inf, -inf, -inf], [inf, 0, 1], [2, nan, 1]]
    check(softmaxes, (torch.tensor(rows, dtype=dtype),))


def test_softmax_ranks_and_dtypes():
    def softmaxes(x):
        parts = (x, x[0, 0], x[0, 0, 0])
        results = [(part.softmax(0), part.log_softmax(-1)) for part in parts]
        return results, x.softmax(1, torch.float16), x.long().softmax(2, torch.float32)

    check(softmaxes, (Input(min=(1, 1, 1), max=(3, 4, 50)),))


def test_layer_norm_of_no_rows():
    def model(x, weight):
        return torch.native_layer_norm(x, (1,), weight, weight, 1e-5)

    inputs = torch.randn(0, 1), torch.ones(1)
    assert [each.shape for each in poros.compile(model, inputs)(*inputs)] == [(0, 1)] * 3
