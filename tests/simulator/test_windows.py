from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

from poros_py.network.binding import LOGGER, trt


def convolve(rig, kind, x, kernel, bias=None, *, held=False, num_groups=1, **settings):
    maps = kernel.shape[0] if kind == "convolution" else kernel.shape[1] * num_groups
    given = [kernel] if bias is None else [kernel, bias]
    weights = map(rig.weights, given) if held else [trt.Weights()]
    inputs = {} if held else dict(enumerate(map(rig.constant, given), 1))
    window = tuple(kernel.shape[2:])
    settings |= {"inputs": inputs, "num_groups": num_groups}
    return rig.add(f"{kind}_nd", rig.input(x), maps, window, *weights, **settings)


def pool(rig, kind, x, window, **settings):
    return rig.add("pooling_nd", rig.input(x), getattr(trt.PoolingType, kind), window, **settings)


def test_convolution(rig):
    x, w, b = rig.random(2, 4, 8, 7), rig.random(6, 4, 3, 2), rig.random(6)

    def case(name, expected, *args, **settings):
        rig.expect(name, convolve(rig, "convolution", *args, **settings), expected)

    case("held", F.conv2d(x, w, b), x, w, b, held=True)
    case("half", F.conv2d(x, w, b).half(), x.half(), w.half(), b.half(), held=True)
    settings = {"stride_nd": (2, 1), "padding_nd": (1, 2), "dilation_nd": (1, 2), "num_groups": 2}
    case("grouped", F.conv2d(x, w[:, :2], b, (2, 1), (1, 2), (1, 2), 2), x, w[:, :2], b, **settings)
    uneven = {"pre_padding": (2, 0), "post_padding": (1, 3)}
    case("uneven", F.conv2d(F.pad(x, (0, 3, 2, 1)), w), x, w, **uneven)
    modes = {"SAME_UPPER": (0, 1) * 2, "SAME_LOWER": (1, 0) * 2, "EXPLICIT_ROUND_UP": (0, 1) * 2}
    for mode, amounts in modes.items():
        expected = F.conv2d(F.pad(x, amounts), w, stride=2)
        case(mode, expected, x, w, stride_nd=(2, 2), padding_mode=mode)
    volume, cube = rig.random(1, 2, 4, 5, 3), rig.random(3, 2, 2, 3, 1)
    case("3-D", F.conv3d(volume, cube, padding=(1, 0, 1)), volume, cube, padding_nd=(1, 0, 1))
    depthwise = rig.random(4, 1, 3, 3)
    case("depthwise", F.conv2d(x, depthwise, groups=4), x, depthwise, num_groups=4)
    rig.check()


def test_deconvolution(rig):
    x, w, b = rig.random(2, 4, 4, 5), rig.random(4, 3, 3, 3), rig.random(3)
    full = F.conv_transpose2d(x, w, b, stride=2)

    def case(name, expected, *args, **settings):
        rig.expect(name, convolve(rig, "deconvolution", *args, **settings), expected)

    case("held", full, x, w, b, held=True, stride_nd=(2, 2))
    uneven = {"pre_padding": (1, 0), "post_padding": (0, 2)}
    case("uneven", full[..., 1:, :-2], x, w, b, stride_nd=(2, 2), **uneven)
    case("SAME_UPPER", full[..., :-1, :-1], x, w, b, stride_nd=(2, 2), padding_mode="SAME_UPPER")
    case("SAME_LOWER", full[..., 1:, 1:], x, w, b, stride_nd=(2, 2), padding_mode="SAME_LOWER")
    dilated = F.conv_transpose2d(x, w, groups=2, dilation=(2, 1))
    case("grouped and dilated", dilated, x, w, num_groups=2, dilation_nd=(2, 1))
    volume, cube = rig.random(1, 2, 3, 2, 3), rig.random(2, 3, 2, 3, 1)
    case("3-D", F.conv_transpose3d(volume, cube, stride=2), volume, cube, stride_nd=(2, 2, 2))
    rig.check()


def test_deconvolution_ignores_negative_padding(rig):
    """TensorRT-RTX only logs its refusal, so output padding must be made some other way."""
    x, w = rig.random(1, 2, 3, 3), rig.random(2, 3, 3, 3)
    layer = rig.layer("deconvolution_nd", rig.input(x), 3, (3, 3), rig.weights(w), stride_nd=(2, 2))
    layer.post_padding = (-1, 0)
    assert "setPostPadding" in LOGGER.take_errors()
    assert rig.simulate(layer.get_output(0))[0].shape == (1, 3, 7, 7)


def test_pooling(rig):
    x, volume = rig.random(2, 3, 8, 7) - 2, rig.random(1, 2, 4, 5, 4)
    padded = {"stride_nd": (2, 2), "padding_nd": (1, 1)}
    rig.expect("max", pool(rig, "MAX", x, (3, 3), **padded), F.max_pool2d(x, 3, 2, 1))
    up = pool(rig, "MAX", x, (3, 3), padding_mode="EXPLICIT_ROUND_UP", **padded)
    rig.expect("max rounded up", up, F.max_pool2d(x, 3, 2, 1, ceil_mode=True))
    for excludes in (True, False):
        result = pool(rig, "AVERAGE", x, (3, 3), average_count_excludes_padding=excludes, **padded)
        expected = F.avg_pool2d(x, 3, 2, 1, count_include_pad=not excludes)
        rig.expect(f"average, excludes {excludes}", result, expected)
    result = pool(rig, "AVERAGE", volume, (2, 3, 1), stride_nd=(1, 2, 2))
    rig.expect("3-D", result, F.avg_pool3d(volume, (2, 3, 1), (1, 2, 2)))
    extreme = torch.tensor([[[[nan, 1, 1, nan, inf, 1, -inf, -inf, inf, -inf]]]])
    for kind, expected in {
        "MAX": [1, 1, inf, -inf, inf],
        "AVERAGE": [nan, nan, inf, -inf, nan],
    }.items():
        result = pool(rig, kind, extreme, (1, 2), stride_nd=(1, 2))
        rig.expect(f"extreme {kind}", result, [[[expected]]])
    rig.check()


@pytest.mark.parametrize("excludes", [True, False])
def test_pooling_with_uneven_padding(rig, excludes):
    x = rig.random(1, 2, 8, 6) - 2
    settings = {"stride_nd": (2, 2), "average_count_excludes_padding": excludes}
    uneven = {"pre_padding": (0, 1), "post_padding": (2, 0), **settings}
    amounts = (1, 0, 0, 2)
    highest = F.max_pool2d(F.pad(x, amounts, value=-inf), 3, 2)
    rig.expect("max", pool(rig, "MAX", x, (3, 3), **uneven), highest)
    share = F.avg_pool2d(F.pad(torch.ones_like(x), amounts), 3, 2) if excludes else 1
    mean = F.avg_pool2d(F.pad(x, amounts), 3, 2) / share
    rig.expect("average", pool(rig, "AVERAGE", x, (3, 3), **uneven), mean)
    up = {"padding_nd": (1, 1), "padding_mode": "EXPLICIT_ROUND_UP", **settings}
    divisor = None if excludes else 9  # Unlike PyTorch's, it counts what overhangs the padding.
    expected = F.avg_pool2d(x, 3, 2, 1, True, False, divisor)
    rig.expect("average rounded up", pool(rig, "AVERAGE", x, (3, 3), **up), expected)
    rig.check()


def test_blended_pooling(rig):
    x = rig.random(1, 2, 4, 4)
    blend = pool(rig, "MAX_AVERAGE_BLEND", x, (2, 2), stride_nd=(2, 2), blend_factor=0.25)
    rig.expect("blend", blend, 0.75 * F.max_pool2d(x, 2) + 0.25 * F.avg_pool2d(x, 2))
    rig.check()


def test_float32_operands_are_rounded_to_tf32(rig):
    # TF32 keeps steps of 2**-10 above 1, and float32's range.
    given = torch.tensor([1 + 2**-12, 1 + 3 * 2**-12, -1 - 3 * 2**-12, 2.0**100]).repeat(64, 16)
    kept = torch.tensor([1, 1 + 2**-10, -1 - 2**-10, 2.0**100]).repeat(64, 16)
    eye, plain = torch.eye(64), trt.MatrixOperation.NONE
    product = rig.add("matrix_multiply", rig.input(given), plain, rig.input(eye), plain)
    rig.expect("matrix multiply", product, kept, 0)
    rig.expect(
        "einsum", rig.add("einsum", [rig.input(eye), rig.input(given)], "ij,jk->ik"), kept, 0
    )
    kernel = F.pad(eye[..., None, None], (1, 1, 1, 1))
    for kind in ("convolution", "deconvolution"):
        result = convolve(rig, kind, given.view(1, 64, 8, 8), kernel, padding_nd=(1, 1))
        rig.expect(kind, result, kept.view(1, 64, 8, 8), 0)
    rig.check()
