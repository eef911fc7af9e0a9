import math

import torch
import torch.nn.functional as F

import poros_py as poros
from poros_py.testing import check


def test_as_strided_reads_the_storage():
    def model(x):
        y = x + 1
        return (
            y.as_strided((3, 2), (1, 5), 2),
            y[1:].as_strided((2, 2), (0, 3)),
            y.t().as_strided((4,), (2,)),
            y.as_strided((), (), 7),
            y.as_strided_scatter(x[:2, :3] * 5, (2, 3), (1, 4), 1),
        )

    check(model, (torch.randn(4, 5),), atol=0)


def test_windows_over_a_range():
    def model(x):
        patches = F.unfold(x, (2, 3), dilation=(2, 1), padding=1, stride=(1, 2))
        return (
            patches,
            F.fold(patches, x.shape[2:], (2, 3), dilation=(2, 1), padding=1, stride=(1, 2)),
            x.unfold(2, 3, 2),
            x.unfold(-1, 2, 3),
        )

    check(model, (poros.Input(min=(1, 2, 5, 5), opt=(2, 2, 6, 7), max=(3, 2, 8, 9)),))


def test_diagonals_over_a_range():
    def model(x):
        return (
            x.diagonal(1, 2, 0),
            x.diagonal(-1, -2, -1),
            x.diagonal_scatter(-x.diagonal(-1, 2, 1), -1, 2, 1),
            x[0].diag_embed(-2, 0, 2),
            x[0].trace(),
            x.tril(-1),
            x.triu(x.shape[2] - x.shape[1]),
        )

    check(model, (poros.Input(min=(2, 2, 2), opt=(2, 4, 3), max=(2, 6, 6)),))


def test_what_lies_off_a_triangle_is_zero_whatever_it_was():
    def model(x, flags, whole):
        return x.triu(1), x[0].diag_embed(), flags.tril(), whole.tril(2**40), whole.triu(-1)

    x = torch.tensor([[math.nan, math.inf, 1], [-math.inf, math.nan, 2]]).bfloat16()
    check(model, (x, x > 0, torch.randint(2**62, (3, 3))), atol=0)
