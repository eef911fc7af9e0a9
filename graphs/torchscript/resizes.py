"""Upsampling, from 1-D to 3-D."""

from graphs.torchscript.case import Case, aten, tensor
from poros_py import Input

LINE, PLANE, VOLUME = tensor(10, 2, 2), tensor(10, 2, 2, 2), tensor(10, 2, 2, 2, 2)
nearest1d, nearest2d, nearest3d = (getattr(aten, f"upsample_nearest{n}d") for n in (1, 2, 3))
exact1d, exact2d, exact3d = (getattr(aten, f"_upsample_nearest_exact{n}d") for n in (1, 2, 3))
linear, bilinear = aten.upsample_linear1d, aten.upsample_bilinear2d
trilinear, bicubic = aten.upsample_trilinear3d, aten.upsample_bicubic2d

POROS = (
    Case("nearest1d", nearest1d.default, (LINE, [10])),
    Case("nearest1d-scale", nearest1d.default, (LINE, [8], 4.0)),
    Case("nearest1d-vec", nearest1d.vec, (LINE, None, [4.0])),
    Case("nearest2d", nearest2d.default, (PLANE, [10, 8])),
    Case("nearest2d-scale", nearest2d.default, (PLANE, [8, 8], 4.0, 4.0)),
    Case("nearest2d-vec", nearest2d.vec, (PLANE, None, [5.0, 4.0])),
    Case("nearest3d", nearest3d.default, (VOLUME, [10, 8, 6])),
    Case("nearest3d-scale", nearest3d.default, (VOLUME, [8, 8, 8], 4.0, 4.0, 4.0)),
    Case("nearest3d-vec", nearest3d.vec, (VOLUME, None, [5.0, 4.0, 3.0])),
    Case("linear-aligned", linear.default, (LINE, [10], True)),
    Case("linear", linear.default, (LINE, [10], False, 5.0)),
    Case("linear-scale", linear.default, (LINE, [8], False, 4.0)),
    Case("linear-vec", linear.vec, (LINE, None, False, [4.0])),
    Case("bilinear-aligned", bilinear.default, (PLANE, [10, 8], True)),
    Case("bilinear", bilinear.default, (PLANE, [10, 8], False)),
    Case("bilinear-scale", bilinear.default, (PLANE, [10, 10], False, 5.0, 5.0)),
    Case("bilinear-vec", bilinear.vec, (PLANE, None, False, [5.0, 4.0])),
    Case("trilinear-aligned", trilinear.default, (VOLUME, [10, 8, 6], True)),
    Case("trilinear", trilinear.default, (VOLUME, [10, 8, 6], False)),
    Case("trilinear-vec", trilinear.vec, (VOLUME, None, False, [5.0, 4.0, 3.0])),
)
"""The cases of Poros's own suite. Each scale there equals the output size over the input size."""

line, plane, volume = tensor(2, 3, 7), tensor(2, 3, 5, 7), tensor(1, 2, 3, 5, 7)
images = Input(min=(1, 2, 2, 3), opt=(2, 2, 5, 7), max=(3, 2, 9, 10))

DISAGREEING_SCALES = (
    Case("nearest1d-disagrees", nearest1d.default, (line, [12], 2.5)),
    Case("nearest2d-disagrees", nearest2d.default, (plane, [9, 12], 2.5, 1.25)),
    Case("nearest3d-disagrees", nearest3d.default, (volume, [5, 9, 12], 3.0, None, 1.25)),
    Case("exact2d-disagrees", exact2d.default, (plane, [9, 12], 2.5, 1.25)),
    Case("linear-disagrees", linear.default, (line, [12], False, 2.5)),
    Case("bilinear-disagrees", bilinear.default, (plane, [9, 12], False, 2.5, 1.25)),
    Case("bicubic-disagrees", bicubic.default, (plane, [9, 12], False, 2.5, 1.25)),
    Case("trilinear-disagrees", trilinear.default, (volume, [5, 9, 12], False, 3.0, None, 1.25)),
)
"""A converter that ignores the scales fails each of these."""

OTHERS = (
    Case("bilinear-aligned-ignores-scales", bilinear.default, (plane, [9, 12], True, 2.5, 1.25)),
    Case("nearest2d-down", nearest2d.default, (plane, [3, 4])),
    Case("exact2d-down", exact2d.default, (plane, [3, 4])),
    Case("bilinear-down", bilinear.default, (plane, [3, 4], False)),
    Case("bicubic-down-aligned", bicubic.default, (plane, [3, 4], True)),
    Case("nearest1d-to-one", nearest1d.default, (line, [1])),
    Case("bilinear-to-one", bilinear.default, (plane, [1, 4], False)),
    Case("bilinear-to-one-aligned", bilinear.default, (plane, [1, 4], True)),
    Case("bilinear-from-one-aligned", bilinear.default, (tensor(2, 3, 1, 4), [3, 6], True)),
    Case("bicubic-from-one", bicubic.default, (tensor(2, 3, 1, 4), [3, 6], False)),
    Case("exact1d", exact1d.default, (line, [11])),
    Case("exact3d", exact3d.default, (volume, [4, 3, 11])),
    Case("nearest1d-vec-size", nearest1d.vec, (line, [11], None)),
    Case("nearest2d-vec-fraction", nearest2d.vec, (plane, None, [1.5, 0.7])),
    Case("nearest3d-vec-size", nearest3d.vec, (volume, [4, 3, 11], None)),
    Case("exact1d-vec", exact1d.vec, (line, None, [1.7])),
    Case("exact2d-vec", exact2d.vec, (plane, None, [1.5, 0.7])),
    Case("exact3d-vec", exact3d.vec, (volume, [4, 3, 11], None)),
    Case("linear-vec-size-aligned", linear.vec, (line, [11], True, None)),
    Case("bilinear-vec-fraction", bilinear.vec, (plane, None, False, [1.5, 0.7])),
    Case("bicubic-vec", bicubic.vec, (plane, None, False, [1.5, 0.7])),
    Case("trilinear-vec-size", trilinear.vec, (volume, [4, 3, 11], False, None)),
    Case("nearest2d-vec-dynamic", nearest2d.vec, (images, None, [2.0, 1.5])),
    Case("bilinear-vec-dynamic", bilinear.vec, (images, None, False, [1.5, 2.0])),
)
