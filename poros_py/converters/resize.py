"""Resizing: nearest, linear and cubic, in one to three dimensions, with or without antialiasing.

PyTorch computes coordinates in float32, from the scale if it is given one. Past a few dozen
elements their last bit shows in the result, and for nearest it picks another element. So
TensorRT's layer serves only where that bit cannot matter, and gathers do the rest.

Where a scale disagrees with the sizes, PyTorch's kernels take shortcuts that differ among
themselves. This follows those for contiguous tensors on the CPU.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from poros_py.network import Network, Size, Tensor, converter, trt

aten = torch.ops.aten

CUBIC_COEFFICIENT = -0.75
_ANTIALIASED_CUBIC_COEFFICIENT = -0.5
_MAX_SHORTCUT_EXTENT = 128
"""The sum of the output's sides up to which 2-D nearest takes its shortcuts."""

Scales = list[float] | float | None


class Axis(NamedTuple):
    dim: int
    size: Size
    wanted: Size
    given_scale: float | None
    align_corners: bool

    @property
    def factor(self) -> Fraction | None:
        """The ratio of the sizes, if it is always the same and the scale agrees with it."""
        ratio = Fraction(self.wanted.max, self.size.max)
        holds = (self.size * ratio.numerator).is_always(self.wanted * ratio.denominator)
        return ratio if holds and self.given_scale in (None, float(ratio)) else None

    @property
    def is_exact(self) -> bool:
        """Whether the coordinates need no rounding."""
        factor = self.factor
        if factor is None or self.align_corners:
            return factor == 1
        return factor.numerator.bit_count() == 1

    @property
    def unit(self) -> int:
        """The greatest 1 in fixed point for which every coordinate fits in an int64."""
        reach = max(self.size.max, math.ceil(self.wanted.max / (self.given_scale or math.inf)))
        return 1 << (60 - reach.bit_length())

    def step(self, net: Network) -> Tensor:
        """The float32 distance between two results, in elements of the input."""
        if self.given_scale:
            return net.constant(1 / self.given_scale, torch.float32)
        size, wanted = self.size, self.wanted
        if self.align_corners:
            size, wanted = (size - 1) * (wanted - 1).at_most(1), (wanted - 1).at_least(1)
        # A GPU's division may be a bit off. Floor plus ceiling rounds as the true quotient does.
        scaled = net.tensor(size) * self.unit
        twice = scaled // wanted + (scaled + (wanted - 1)) // wanted
        return twice.widened() * (0.5 / self.unit)

    def step_with_shortcut(
        self, net: Network, step: Tensor, factor: int, when: Any = True
    ) -> Tensor:
        """Disregards the scale if the output is just `factor` times the input."""
        excess = self.wanted - self.size * factor
        if not (self.given_scale or self.align_corners) or not excess.min <= 0 <= excess.max:
            return step
        return net.where(net.tensor(excess).eq(0) & when, 1 / factor, step)

    def coordinates(self, net: Network, step: Tensor) -> Tensor:
        index = net.arange(self.wanted)
        if self.align_corners:
            return index.widened() * step
        # (index + 0.5) * step - 0.5 is a fused multiply-add, rounded once.
        fixed = (step * float(self.unit)).to(torch.int64)
        return ((2 * index + 1) * fixed - self.unit).widened() * (0.5 / self.unit)


@converter(aten.upsample_nearest1d.default, aten.upsample_nearest1d.vec)
@converter(aten.upsample_nearest2d.default, aten.upsample_nearest2d.vec)
@converter(aten.upsample_nearest3d.default, aten.upsample_nearest3d.vec)
def nearest(
    net: Network, x: Tensor, size: Any, a: Scales, b: Scales = None, c: Scales = None
) -> Tensor:
    return _nearest(net, x, _axes(net, x, False, a, b, c), 0.0)


@converter(aten._upsample_nearest_exact1d.default, aten._upsample_nearest_exact1d.vec)
@converter(aten._upsample_nearest_exact2d.default, aten._upsample_nearest_exact2d.vec)
@converter(aten._upsample_nearest_exact3d.default, aten._upsample_nearest_exact3d.vec)
def nearest_exact(
    net: Network, x: Tensor, size: Any, a: Scales, b: Scales = None, c: Scales = None
) -> Tensor:
    return _nearest(net, x, _axes(net, x, False, a, b, c), 0.5)


@converter(aten.upsample_linear1d.default, aten.upsample_linear1d.vec)
@converter(aten.upsample_bilinear2d.default, aten.upsample_bilinear2d.vec)
@converter(aten.upsample_trilinear3d.default, aten.upsample_trilinear3d.vec)
def linear(
    net: Network,
    x: Tensor,
    size: Any,
    align_corners: bool,
    a: Scales,
    b: Scales = None,
    c: Scales = None,
) -> Tensor:
    axes = _axes(net, x, align_corners, a, b, c)
    if _layer_interpolates(net, x, axes):
        return _by_layer(net, x, trt.InterpolationMode.LINEAR, align_corners)
    for axis in reversed(axes):
        if not axis.size.is_always(axis.wanted):
            step = axis.step_with_shortcut(net, axis.step(net), 1)
            first, offset = _split(axis, axis.coordinates(net, step).maximum(0.0))
            x = _blended(net, x, axis, first, [1 - offset, offset])
    return x


@converter(aten.upsample_bicubic2d.default, aten.upsample_bicubic2d.vec)
def bicubic(
    net: Network, x: Tensor, size: Any, align_corners: bool, a: Scales, b: Scales = None
) -> Tensor:
    axes = _axes(net, x, align_corners, a, b)
    if _layer_interpolates(net, x, axes):
        return _by_layer(net, x, trt.InterpolationMode.CUBIC, align_corners)
    for axis in reversed(axes):
        first, offset = _split(axis, axis.coordinates(net, axis.step(net)))
        x = _blended(net, x, axis, first - 1, cubic_weights(offset))
    return x


@converter(aten._upsample_bilinear2d_aa.default, aten._upsample_bilinear2d_aa.vec)
def antialiased_bilinear(
    net: Network, x: Tensor, size: Any, align_corners: bool, a: Scales, b: Scales = None
) -> Tensor:
    return _antialiased(
        net, x, _axes(net, x, align_corners, a, b), 1, lambda distance: 1 - distance
    )


@converter(aten._upsample_bicubic2d_aa.default, aten._upsample_bicubic2d_aa.vec)
def antialiased_bicubic(
    net: Network, x: Tensor, size: Any, align_corners: bool, a: Scales, b: Scales = None
) -> Tensor:
    def weight(distance: Tensor) -> Tensor:
        near, far = (part(distance, _ANTIALIASED_CUBIC_COEFFICIENT) for part in (_near, _far))
        return net.where(distance < 1, near, far)

    return _antialiased(net, x, _axes(net, x, align_corners, a, b), 2, weight)


def cubic_weights(offset: Tensor) -> list[Tensor]:
    """The weights of the four elements around a point that lies `offset` past the second."""
    a, rest = CUBIC_COEFFICIENT, 1 - offset
    return [_far(offset + 1, a), _near(offset, a), _near(rest, a), _far(rest + 1, a)]


def _near(distance: Tensor, a: float) -> Tensor:
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def _far(distance: Tensor, a: float) -> Tensor:
    """The cubic's weight for a far element. Factored, since the expanded polynomial cancels."""
    return a * (distance - 1) * (distance - 2) * (distance - 2)


def _axes(net: Network, x: Tensor, align_corners: bool, *scales: Any) -> list[Axis]:
    """The axes to resize. The scales come one by one, or from a `.vec` overload as a list."""
    given = scales[0] if isinstance(scales[0], list) else scales
    return [
        Axis(
            dim,
            x.shape[dim],
            net.result.shape[dim],
            scale if scale and scale > 0 and not align_corners else None,
            align_corners,
        )
        for dim, scale in zip(range(2, x.ndim), [*given, None, None], strict=False)
    ]


def _nearest(net: Network, x: Tensor, axes: list[Axis], centre: float) -> Tensor:
    factors = [axis.factor if axis.is_exact else None for axis in axes]
    if x.dtype.is_floating_point and all(each and each.denominator == 1 for each in factors):
        return _by_layer(net, x, trt.InterpolationMode.NEAREST, False)
    for axis in axes:
        step = axis.step(net)
        if len(axes) == 2 and not centre:
            is_small = net.tensor(axes[0].wanted + axes[1].wanted) < _MAX_SHORTCUT_EXTENT + 1
            for factor in (1, 2):
                step = axis.step_with_shortcut(net, step, factor, is_small)
        index = ((net.arange(axis.wanted).widened() + centre) * step).to(torch.int32)
        x = net.gather(x, axis.dim, index.minimum(axis.size - 1))
    return x


def _layer_interpolates(net: Network, x: Tensor, axes: list[Axis]) -> bool:
    if x.dtype == torch.float32 and net.exact_float32:
        return all(axis.is_exact for axis in axes)
    return all(axis.given_scale is None or axis.factor for axis in axes)


def _by_layer(net: Network, x: Tensor, mode: Any, align_corners: bool) -> Tensor:
    transformations, selectors = trt.ResizeCoordinateTransformation, trt.ResizeSelector
    transformation = transformations.ALIGN_CORNERS if align_corners else transformations.HALF_PIXEL
    if mode == trt.InterpolationMode.NEAREST:
        transformation = transformations.ASYMMETRIC
    shape = net.result.shape
    return net.add(
        "resize",
        x.widened() if x.dtype == torch.bfloat16 else x,
        shape=shape,
        inputs={1: net.sizes.vector(shape)},
        resize_mode=mode,
        coordinate_transformation=transformation,
        selector_for_single_pixel=selectors.UPPER if align_corners else selectors.FORMULA,
        nearest_rounding=trt.ResizeRoundMode.FLOOR,
        cubic_coeff=CUBIC_COEFFICIENT,
    )


def _split(axis: Axis, coordinates: Tensor) -> tuple[Tensor, Tensor]:
    """The element before each point, and how far past it the point lies."""
    whole = coordinates.floor().minimum(axis.size - 1)
    return whole.to(torch.int32), (coordinates - whole).minimum(1.0)


def _blended(net: Network, x: Tensor, axis: Axis, first: Tensor, weights: list[Tensor]) -> Tensor:
    """The weighted sum of neighbours from `first` on. The input's ends repeat."""
    terms = [
        net.gather(x, axis.dim, (first + tap).maximum(0).minimum(axis.size - 1))
        * _along(weight, x, axis)
        for tap, weight in enumerate(weights)
    ]
    return sum(terms[1:], terms[0])


def _antialiased(
    net: Network, x: Tensor, axes: list[Axis], radius: int, weight: Callable[[Tensor], Tensor]
) -> Tensor:
    """Resizes with a filter that, when shrinking, widens to cover every element."""
    for axis in reversed(axes):
        if axis.size.is_always(axis.wanted):
            continue
        step = axis.step_with_shortcut(net, axis.step(net), 1)
        stretch = step.maximum(1.0)
        centres = ((net.arange(axis.wanted).widened() + 0.5) * step).unsqueeze(1)
        first = (centres - stretch * radius + 0.5).floor().maximum(0.0)
        positions = first + net.arange(2 * radius * _widest_step(axis) + 1, torch.float32)
        distance = ((positions - centres + 0.5) / stretch).abs()
        inside = (distance < radius) & (positions < axis.size)
        weights = net.where(inside, weight(distance), 0.0)
        total = weights.sum(1, keepdim=True)
        weights = weights / net.where(total.eq(0), 1.0, total)
        values = net.gather(x, axis.dim, positions.to(torch.int32).minimum(axis.size - 1))
        terms = net.where(_along(inside, x, axis), values * _along(weights, x, axis), 0.0)
        x = terms.sum(axis.dim + 1)
    return x


def _widest_step(axis: Axis) -> Size:
    if axis.given_scale:
        return Size(math.ceil(1 / axis.given_scale))
    return axis.size // (axis.wanted - int(axis.align_corners)).at_least(1) + 1


def _along(table: Tensor, x: Tensor, axis: Axis) -> Tensor:
    return table.reshape([*table.shape] + [1] * (x.ndim - axis.dim - 1))
