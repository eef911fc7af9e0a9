import pytest
import torch
import torch.nn.functional as F

import poros_py as poros
from poros_py.testing import assert_matches, check

EXACT = {"atol": 0}


def rearranged(x):
    return {
        "flatten": x.flatten(1),
        "unflatten": x.unflatten(1, (2, -1)),
        "view": x.view(-1, x.shape[-1]),
        "permute": x.permute(2, 0, -2),
        "t": x[0].t(),
        "mT": x.mT,
        "movedim": x.movedim((0, 1), (2, 0)),
        "expand": x[:, :1].expand(2, -1, 3, -1),
        "expand_as": x[:1, :, :1].expand_as(x),
        "repeat": x.repeat(2, 1, 2, 3),
        "repeat by a size": x[0].repeat(x.shape[0], 1),
        "tile": x.tile(2),
        "repeat_interleave": x.repeat_interleave(2, -1),
        "cat": torch.cat([x, x[:, :1]], -2),
        "stack": torch.stack([x, x.flip(0, 2)], -1),
        "roll": x.roll((5, -7, 4), (1, 2, 0)),
        "roll flat": x.roll(3),
        "pixel_shuffle": F.pixel_shuffle(x[:, :, None], 2),
        "pixel_unshuffle": F.pixel_unshuffle(x.repeat(1, 1, 2), 2),
        "channel_shuffle": F.channel_shuffle(x, 2),
    }


def test_rearranging_over_a_range():
    check(rearranged, (poros.Input(min=(1, 4, 1), opt=(2, 4, 3), max=(3, 4, 6)),), **EXACT)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16])
def test_rearranging_keeps_every_bit(dtype):
    x = torch.randint(2**62, (2, 4, 3))
    check(rearranged, (x % 2 == 0 if dtype == torch.bool else x.to(dtype),), **EXACT)


def test_squeeze_in_every_form():
    def squeezed(x, scalar):
        return (
            x.squeeze(),
            *(x.squeeze(dim) for dim in range(-5, 5)),
            x.squeeze((0, -1)),
            x.squeeze((1, 2)),
            x.squeeze(()),
            x[:, :1, :, :1].squeeze(),
            scalar.squeeze(),
            scalar.squeeze(-1),
            scalar.unsqueeze(-1),
        )

    check(squeezed, (torch.randn(1, 2, 1, 3, 1), torch.tensor(3.0)), **EXACT)


def test_squeeze_drops_a_varying_axis_only_when_it_is_1():
    spec = poros.Input(min=(1, 1, 1, 1), opt=(2, 2, 3, 4), max=(10, 10, 10, 10))
    compiled = check(lambda x: x.squeeze(-1), (spec,), **EXACT)
    for shape in [(1, 1, 2, 3), (2, 2, 3, 1), (1, 1, 1, 1)]:
        x = torch.randn(shape)
        assert_matches(compiled(x), x.squeeze(-1), **EXACT)


def test_cat_promotes_and_skips_empty_tensors():
    def joined(empty, half, whole, flags):
        return (
            torch.cat([empty, half], -1),
            torch.cat([half[:, :0], half], 1),
            torch.cat([whole, half, flags]),
            torch.cat([flags, whole], 1),
            torch.stack([whole[0, 0], half[0, 0]]),
            torch.vstack([whole, half[0]]),
        )

    half = torch.randn(2, 3).half()
    check(joined, (torch.randn(0), half, torch.randint(9, (2, 3)), half > 0), **EXACT)


def test_cat_skips_a_slice_that_is_empty_over_the_whole_range():
    spec = poros.Input(min=(1, 4), opt=(2, 4), max=(3, 4))
    check(lambda x: torch.cat([x[:, :4] * 2, x[:, 4:]], -1), (spec,), **EXACT)
