"""Programs that try every combination of an op's settings, where Paddle has special cases."""

from functools import partial
from itertools import product

from graphs.paddle.samples import Catalogue, normal, weight
from graphs.paddle.windows import pool, resize

CASES = Catalogue("sweep")
PADDINGS = ([0, 0], [1, 2], [1, 0, 0, 2], "SAME", "VALID")


def explicit(padding):
    return ([1, 1], padding) if isinstance(padding, str) else (padding, "EXPLICIT")


@CASES.case(normal(1, 2, 7, 8))
def convolution(paddle, x):
    ops, outputs = paddle._C_ops, {}
    for k in (2, 3):
        w = weight(paddle, 2, 2, k, k)
        for s, d, padding in product((1, 2, 3), (1, 2), PADDINGS):
            pads, algorithm = explicit(padding)
            name = f"k{k} s{s} d{d} {padding}"
            outputs[name] = ops.conv2d(x, w, [s, s], pads, algorithm, [d, d], 1, "NCHW")
            for extra in {0, s - 1}:
                outputs[f"{name} transposed +{extra}"] = ops.conv2d_transpose(
                    x[:, :, :4, :5], w, [s, s], pads, [extra, 0], [], algorithm, 1, [d, d], "NCHW"
                )
    return outputs


def pooling(paddle, x, k, s):
    outputs = {}
    kinds = (("max", True), ("avg", True), ("avg", False))
    for padding, ceil, (kind, exclusive) in product(([1, 1], *PADDINGS), (False, True), kinds):
        pads, algorithm = explicit(padding)
        name = f"{kind} k{k} s{s} {padding} ceil={ceil} exclusive={exclusive}"
        outputs[name] = pool(paddle, x, kind, k, s, pads, ceil, exclusive, algorithm)
        if s == k == 3:
            small = x[:, :, :1, :2]
            outputs[f"{name}, small"] = pool(
                paddle, small, kind, k, s, pads, ceil, exclusive, algorithm
            )
    return outputs


# One program each, as TensorRT takes minutes to compile hundreds of poolings of one tensor.
for _k, _s in product((2, 3), (1, 2, 3)):
    CASES.add(f"pooling_k{_k}_s{_s}", partial(pooling, k=_k, s=_s), normal(1, 1, 5, 6))


@CASES.case(normal(1, 2, 4, 7))
def resizing(paddle, x):
    sizes = ((1, 1), (1, 9), (4, 7), (4, 13), (7, 3), (8, 14))
    scales = ((0.3, 0.5), (1.2, 1.1), (1.2, 1.5), (2.1, 2.0), (3.0, 0.7), (1.0, 2.9))
    targets = [{"size": size} for size in sizes] + [{"scale": scale} for scale in scales]
    outputs = {}
    for method, target, corners, mode in product(
        ("nearest", "bilinear", "bicubic"), targets, (False, True), (0, 1)
    ):
        name = f"{method} {target} corners={corners} mode={mode}"
        outputs[name] = resize(paddle, x, method, corners=corners, mode=mode, **target)
    for method, image in (("linear", x[:, :, 0]), ("trilinear", x.unsqueeze(1))):
        rank = len(image.shape) - 2
        targets = [{"size": [n] * rank} for n in (1, 5)] + [
            {"scale": [s] * rank} for s in (1.1, 2.4)
        ]
        targets.append({"scale": [1.5, 0.3, 1.2][-rank:] if rank > 1 else [0.2]})
        for target, corners, mode in product(targets, (False, True), (0, 1)):
            name = f"{method} {target} corners={corners} mode={mode}"
            outputs[name] = resize(paddle, image, method, corners=corners, mode=mode, **target)
    return outputs


@CASES.case(normal(2, 5))
def slicing(paddle, x):
    bounds = (-7, -5, -2, -1, 0, 3, 5, 7)
    return {
        f"{start}:{end}:{step}": paddle.strided_slice(x, [1], [start], [end], [step])
        for start, end, step in product(bounds, bounds, (1, 2, -1, -3))
    }
