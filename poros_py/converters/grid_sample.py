"""Grid sampling, in two and three dimensions.

TensorRT's layer does the bilinear case. It lacks the third dimension in RTX 1.4, and promises
nothing of ties for nearest or of a cubic's taps beyond the border, so those are gathered.
"""

import operator
from collections.abc import Callable

import torch

from poros_py.converters.resize import cubic_weights
from poros_py.network import Network, Size, Tensor, Unary, converter, trt

aten = torch.ops.aten

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)

_SAMPLE_MODES = (trt.SampleMode.FILL, trt.SampleMode.CLAMP, trt.SampleMode.REFLECT)


@converter(aten.grid_sampler.default, aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(
    net: Network, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool
) -> Tensor:
    grid = grid.widened()  # fp16 cannot tell the elements of a large image apart.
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
    # The last axis holds each point's neighbours, and grows with every axis of the image.
    index = net.arange(batch, torch.int32).reshape([batch, 1, 1])
    weight, inside = net.constant([1.0]), net.constant([True])
    for axis, size in enumerate(sizes):
        point = points.slice(2, len(sizes) - 1 - axis, 1)
        positions, weights = _taps(net, point, size, mode, padding, align_corners)
        within = (positions > -1) & (positions < size)
        index = _crossed(
            index * size, operator.add, net.where(within, positions, 0.0).to(index.dtype)
        )
        weight = _crossed(weight, operator.mul, weights)
        inside = _crossed(inside, operator.and_, within)
    values = net.gather(x.movedim(1, -1).flatten(0, -2), 0, index).widened()
    terms = net.where(inside.unsqueeze(-1), values * weight.unsqueeze(-1), 0.0)
    return terms.sum(2).transpose(1, 2).reshape(net.result.shape)


def _crossed(a: Tensor, combine: Callable[[Tensor, Tensor], Tensor], b: Tensor) -> Tensor:
    return combine(a.unsqueeze(-1), b.unsqueeze(-2)).flatten(-2)


def _taps(
    net: Network, point: Tensor, size: Size, mode: int, padding: int, align_corners: bool
) -> tuple[Tensor, Tensor]:
    """Along one axis, the whole coordinates that each point reads, and their weights."""
    halved = (point + 1) * 0.5
    coordinate = halved * (size - 1) if align_corners else halved * size - 0.5
    if mode == CUBIC:
        whole = coordinate.floor()
        positions = _padded(whole + net.constant([-1.0, 0, 1, 2]), size, padding, align_corners)
        return positions, net.concat(cubic_weights(coordinate - whole), -1)
    coordinate = _padded(coordinate, size, padding, align_corners)
    if mode == NEAREST:
        return net.unary(Unary.ROUND, coordinate), net.constant([1.0])
    positions = coordinate.floor() + net.constant([0.0, 1.0])
    return positions, 1 - (positions - coordinate).abs()


def _padded(coordinate: Tensor, size: Size, padding: int, align_corners: bool) -> Tensor:
    if padding == REFLECTION:
        edge, period = (0.0, (2 * size - 2).at_least(1)) if align_corners else (-0.5, 2 * size)
        distance = (coordinate - edge).abs()
        rest = distance - (distance / period).floor() * period
        coordinate = rest.minimum(0 - rest + period).abs() + edge
    return coordinate if padding == ZEROS else coordinate.maximum(0.0).minimum(size - 1)
