import math

import pytest
import torch
import torch.nn.functional as F

import poros_py as poros
from poros_py.testing import assert_matches, check

AMOUNTS = [(2, 1), (0, 2, 1, 0), (-1, 2, 2, -1), (2, -2), (1, 1, 0, 0, 2, 1)]


def padded(x):
    return [
        F.pad(x.flatten(0, 2 - len(amounts) // 2 + 1), amounts, mode)
        for amounts in AMOUNTS
        for mode in ("constant", "reflect", "replicate", "circular")
    ]


def test_every_mode_over_a_range():
    spec = poros.Input(min=(1, 2, 3, 4, 4), opt=(2, 2, 3, 5, 6), max=(3, 2, 3, 7, 7))
    check(padded, (spec,), atol=0)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16])
def test_every_mode_in_other_dtypes(dtype):
    check(padded, (torch.randint(2**62, (1, 2, 3, 4, 5)).to(dtype),), atol=0)


def test_the_value_takes_the_dtype_of_the_tensor():
    def model(x, whole, flags):
        return (
            F.pad(x, (1, 1), value=-math.inf),
            F.pad(x, (1, 1), value=math.nan),
            F.pad(whole, (1, 1), value=-2.7),
            torch.constant_pad_nd(whole, (1, 1), 2**60 + 1),
            F.pad(flags, (1, 1), value=True),
            F.pad(x, (-3, 4), value=2),
        )

    x = torch.randn(2, 3).half()
    check(model, (x, torch.randint(9, (2, 3)), x > 0), atol=0)


def test_padding_up_to_a_multiple():
    def model(x):
        amounts = (0, -x.shape[-1] % 4)
        return F.pad(x, amounts), F.pad(x, amounts, "reflect"), F.pad(x, (10 - x.shape[-1], 0))

    check(model, (poros.Input(min=(1, 4), opt=(2, 6), max=(3, 13)),), atol=0)


PADDED_TWICE = {
    "to a length": lambda x: F.pad(x, (0, torch.sym_max(8 - x.shape[1], 0))),
    "to a multiple": lambda x: F.pad(x, (0, -x.shape[1] % 8)),
    "in front, or cropped": lambda x: F.pad(x, (8 - x.shape[1], 0), value=0.5),
    "by the reduction": lambda x: x,
}


@pytest.mark.parametrize("name", PADDED_TWICE)
def test_a_call_with_padding_after_one_with_none(name):
    def model(x):
        pad = PADDED_TWICE[name]
        return pad((x - pad(x).sum(1, True)).square()).sum(1), pad(x.exp()).softmax(0)

    compiled = check(model, (poros.Input(min=(1, 1), opt=(3, 4), max=(5, 24)),))
    for shape in [(5, 24), (2, 7), (3, 8), (4, 2), (1, 16), (5, 11)]:
        x = torch.randn(shape)
        assert_matches(compiled(x), model(x))
