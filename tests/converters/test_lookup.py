import math

import torch
import torch.nn.functional as F

import poros_py as poros
from poros_py.testing import check


def test_searching_among_ties_and_special_values():
    def model(sequence, values, whole):
        return [
            each
            for right in (False, True)
            for each in (
                torch.searchsorted(sequence, values, right=right),
                torch.bucketize(values[:2], sequence, right=right, out_int32=True),
                torch.searchsorted(whole, whole - 1, right=right),
                torch.searchsorted(sequence, 2, right=right),
            )
        ]

    special = torch.tensor([-math.inf, -1, 0, 0, 0, 2, math.inf, math.nan])
    sequence = poros.Input(min=(1,), max=(8,), example=special)
    whole = torch.tensor([[0, 1, 1, 3], [2, 3, 4, 4]]) + 2**60
    check(model, (sequence, special.flip(0), whole))


def test_counting_to_a_known_size():
    def model(x, repeats):
        return (
            F.one_hot(repeats, 4),
            torch.nonzero_static(x > 0, size=9, fill_value=-2),
            x.repeat_interleave(repeats, 1, output_size=5),
        )

    check(model, (torch.randn(4, 3), torch.tensor([2, 0, 3])), atol=0)


def test_bags_of_a_varying_number_and_size():
    weight = torch.randn(6, 3)
    weight[5] = math.inf

    def model(ids, offsets):
        modes = ("sum", "mean", "max")
        return (
            [F.embedding_bag(ids, weight, offsets, mode=mode, padding_idx=-4) for mode in modes],
            F.embedding_bag(ids, weight, offsets, mode="sum", per_sample_weights=ids * 0.5),
            torch.ops.aten._embedding_bag(weight, ids, offsets, False, 1)[0],
        )

    ids = poros.Input(min=(6,), max=(11,), example=torch.tensor([1, 5, 2, 2, 0, 4, 2, 3]))
    offsets = poros.Input(min=(1,), max=(5,), example=torch.tensor([0, 2, 2, 4, 6]))
    check(model, (ids, offsets))


def test_many_bags_of_one_size():
    check(torch.nn.EmbeddingBag(50, 32), (torch.randint(50, (512, 20)),))
