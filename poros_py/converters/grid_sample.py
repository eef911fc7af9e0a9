"""Grid sampling, in two and three dimensions.

TensorRT's layer does the bilinear case. It lacks the third dimension in RTX 1.4, and promises nothing
of ties for nearest or of a cubic's taps beyond the border, so those are gathered.
"""

import itertools
import math

import torch

from poros_py.converters.resize import cubic_weights
from poros_py.network import Network, Size, Tensor, Unary, converter, trt

aten = torch.ops.aten

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)

_SAMPLE_MODES = (trt.SampleMode.FILL, trt.SampleMode.CLAMP, trt.SampleMode.REFLECT)

Tap = tuple[Tensor, Tensor]
"""For each point, a whole coordinate and its weight."""


@converter(aten.grid_sampler.default, aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(
    net: Network, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool
) -> Tensor:
    grid = grid.widened()  # A half cannot tell the elements of a large image apart.
    if x.ndim == 4 and mode == LINEAR:
        return net.add(
            "grid_sample",
            x.widened(),
            grid,
            shape=net.result.shape,
            interpolation_mode=trt.InterpolationMode.LINEAR,
            sample_mode=_SAMPLE_MODES[padding],
            align_corners=align_corners,
        )
    batch, _, *sizes = x.shape
    points = grid.flatten(1, -2)
    taps = [
        _taps(net, points.slice(2, len(sizes) - 1 - axis, 1), size, mode, padding, align_corners)
        for axis, size in enumerate(sizes)
    ]
    rows = x.movedim(1, -1).flatten(0, -2)
    samples = net.arange(batch, torch.int32).reshape([batch, 1, 1])
    terms = [_weighted(net, rows, samples, sizes, corner) for corner in itertools.product(*taps)]
    return sum(terms[1:], terms[0]).transpose(1, 2).reshape(net.result.shape)


def _taps(
    net: Network, point: Tensor, size: Size, mode: int, padding: int, align_corners: bool
) -> list[Tap]:
    halved = (point + 1) * 0.5
    coordinate = halved * (size - 1) if align_corners else halved * size - 0.5
    if mode == CUBIC:
        whole = coordinate.floor()
        weights = enumerate(cubic_weights(coordinate - whole), start=-1)
        return [(_padded(whole + tap, size, padding, align_corners), each) for tap, each in weights]
    coordinate = _padded(coordinate, size, padding, align_corners)
    if mode == NEAREST:
        return [(net.unary(Unary.ROUND, coordinate), net.constant(1.0))]
    whole = coordinate.floor()
    return [(whole, whole + 1 - coordinate), (whole + 1, coordinate - whole)]


def _padded(coordinate: Tensor, size: Size, padding: int, align_corners: bool) -> Tensor:
    if padding == REFLECTION:
        edge, period = (0.0, (2 * size - 2).at_least(1)) if align_corners else (-0.5, 2 * size)
        distance = (coordinate - edge).abs()
        rest = distance - (distance / period).floor() * period
        coordinate = rest.minimum(0 - rest + period).abs() + edge
    return coordinate if padding == ZEROS else coordinate.maximum(0.0).minimum(size - 1)


def _weighted(
    net: Network, rows: Tensor, index: Tensor, sizes: list[Size], corner: tuple[Tap, ...]
) -> Tensor:
    """One neighbour of each point times its weight, or 0 where it lies outside."""
    inside = net.constant(True)
    for size, (position, _) in zip(sizes, corner, strict=True):
        within = (position > -1) & (position < size)
        index = index * size + net.where(within, position, 0.0).to(torch.int32)
        inside = inside & within
    weight = math.prod((each for _, each in corner[1:]), start=corner[0][1])
    return net.where(inside, net.gather(rows, 0, index.squeeze(2)).widened() * weight, 0.0)
