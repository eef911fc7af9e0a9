from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

from poros_py import PorosError
from poros_py.network.binding import trt


def reduce(rig, op, x, axes, keep=False):
    return rig.add("reduce", rig.input(x), getattr(trt.ReduceOperation, op), axes, keep)


def cumulative(rig, x, exclusive=False, reverse=False):
    operation = trt.CumulativeOperation.SUM
    return rig.add("cumulative", rig.input(x), rig.constant(0), operation, exclusive, reverse)


def expect_top_k(rig, name, op, x, values, indices, **settings):
    k = 1 if settings else len(values)
    layer = rig.layer("topk", rig.input([x]), getattr(trt.TopKOperation, op), k, 0b10, **settings)
    rig.expect(f"{name} values", layer.get_output(0), [values])
    rig.expect(f"{name} indices", layer.get_output(1), torch.tensor([indices]).int())


def test_reduce_and_cumulative(rig):
    x = rig.random(2, 3, 4)
    for op, method in {"SUM": "sum", "PROD": "prod", "MAX": "max", "MIN": "min"}.items():
        rig.expect(op, reduce(rig, op, x, 0b101), getattr(x.numpy(), method)((0, 2)))
    rig.expect("AVG", reduce(rig, "AVG", x, 0b10, True), x.mean(1, keepdim=True))
    large = [2**53 + 1, 2**53 + 3, 2**53 + 5]
    for op, expected in {"SUM": sum(large), "MAX": large[2], "MIN": large[0]}.items():
        rig.expect(f"int64 {op}", reduce(rig, op, large, 1), expected)
    rig.expect("int64 cumulative", cumulative(rig, large), [large[0], sum(large[:2]), sum(large)])
    for (exclusive, reverse), expected in {
        (False, False): [1.0, 3, 7],
        (True, False): [0.0, 1, 3],
        (False, True): [7.0, 6, 4],
        (True, True): [6.0, 4, 0],
    }.items():
        result = cumulative(rig, [1.0, 2, 4], exclusive, reverse)
        rig.expect(f"exclusive {exclusive}, reverse {reverse}", result, expected)
    ones = torch.ones(4096).half()
    rig.expect("half sums in float32", reduce(rig, "SUM", ones, 1), torch.tensor(4096).half(), 0)
    rig.check()


def test_top_k(rig):
    expect_top_k(rig, "max", "MAX", [1.0, 4, -2, 3], [4.0, 3], [1, 3])
    expect_top_k(rig, "min", "MIN", [1.0, 4, -2, 3], [-2.0, 1], [2, 0], inputs={1: rig.input(2)})
    for op, tied in {"MAX": 1.0, "MIN": -1.0}.items():
        for k, length in [(1, 4), (3, 4), (1, 500), (40, 500)]:
            x = [0.0] + [tied] * length
            expect_top_k(rig, f"{op} {k} of {length} ties", op, x, [tied] * k, [*range(1, k + 1)])
    rig.check()


def test_extreme_values(rig):
    x = torch.tensor([[nan, 1, 2], [1, 2, nan], [inf, 1, -inf], [-inf, -inf, -inf], [-inf, 0, 0]])
    # An engine may keep a NaN that comes first, so converters rely on neither outcome.
    rig.expect("MAX", reduce(rig, "MAX", x[1:], 0b10), [2, inf, -inf, 0])
    rig.expect("MIN", reduce(rig, "MIN", x[1:], 0b10), [1, -inf, -inf, -inf])
    rig.expect(
        "softmax", rig.add("softmax", rig.input(x), axes=0b10), [[nan] * 3] * 4 + [[0, 0.5, 0.5]]
    )
    mixed = [1.0, inf, -inf]
    expect_top_k(rig, "descending", "MAX", mixed, [inf, 1, -inf], [1, 0, 2])
    expect_top_k(rig, "ascending", "MIN", mixed, [-inf, 1, inf], [2, 0, 1])
    expect_top_k(rig, "all -inf", "MAX", [-inf] * 3, [-inf] * 2, [0, 1])
    rig.check()


def test_top_k_of_nan_is_undefined(rig):
    layer = rig.layer("topk", rig.input([[1.0, nan]]), trt.TopKOperation.MAX, 1, 0b10)
    with pytest.raises(PorosError, match="NaN"):
        rig.simulate(layer.get_output(0))


@pytest.mark.parametrize("kind", ["normalization", "normalization_v2"])
def test_normalization(rig, kind):
    x = rig.random(2, 6, 3, 4)

    def normalize(scale, bias, shape, axes, **settings):
        affine = rig.constant(scale.view(shape)), rig.constant(bias.view(shape))
        return rig.add(kind, rig.input(x), *affine, axes, epsilon=0.01, **settings)

    scale, bias = rig.random(2, 3, 4)
    expected = F.layer_norm(x, (3, 4), scale, bias, 0.01)
    rig.expect("layer", normalize(scale, bias, (1, 1, 3, 4), 0b1100), expected)
    scale, bias = rig.random(2, 6)
    expected = F.instance_norm(x, weight=scale, bias=bias, eps=0.01)
    rig.expect("instance", normalize(scale, bias, (1, 6, 1, 1), 0b1100), expected)
    sharing = 3 if kind == "normalization" else 1  # The first version scales whole groups.
    affine = rig.random(2, 6 // sharing)
    expected = F.group_norm(x, 2, *affine.repeat_interleave(sharing, 1), 0.01)
    rig.expect("group", normalize(*affine, (1, -1, 1, 1), 0b1100, num_groups=2), expected)
    rig.expect(
        "softmax", rig.add("softmax", rig.input(x), axes=0b10), x.exp() / x.exp().sum(1, True)
    )
    rig.check()


def test_local_response(rig):
    x = rig.random(2, 6, 3, 4)
    expected = F.local_response_norm(x, 3, 0.5, 0.75, 2.0)
    rig.expect("lrn", rig.add("lrn", rig.input(x), 3, 0.5, 0.75, 2.0), expected)
    rig.check()
