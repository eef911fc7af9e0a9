"""Convolution, slice, squeeze and grid sample."""

from graphs.torchscript.case import Case, aten, tensor
from poros_py import Input

END = 2**63 - 1
BILINEAR, NEAREST, BICUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)

image, block = tensor(2, 4, 7, 9), tensor(3, 4, 5, 6)
images = Input(min=(1, 4, 5, 5), opt=(2, 4, 7, 9), max=(3, 4, 12, 11))


def _convolution(name: str, op: object, *arguments: object) -> Case:
    return Case(name, op, arguments, max_error=1e-5)


CONVOLUTIONS = (
    _convolution("conv1d", aten.conv1d.default, tensor(2, 4, 9), tensor(6, 4, 3), tensor(6), 2, 1),
    _convolution(
        "conv2d-groups", aten.conv2d.default, image, tensor(6, 2, 3, 2), None, [2, 1], [1, 2], 2, 2
    ),
    _convolution("conv2d-same", aten.conv2d.padding, image, tensor(6, 4, 2, 4), None, 1, "same"),
    _convolution("conv2d-dynamic", aten.conv2d.default, images, tensor(6, 4, 3, 3), tensor(6), 2),
    _convolution(
        "conv3d", aten.conv3d.default, tensor(1, 2, 4, 5, 6), tensor(3, 2, 2, 3, 1), None, [1, 2, 3]
    ),
    _convolution(
        "transposed-output-padding",
        aten.conv_transpose2d.input,
        *(image, tensor(4, 3, 3, 3), tensor(6), [2, 3], [0, 1], [1, 2], 2),
    ),
    _convolution(
        "as-traced",
        aten._convolution.default,
        *(image, tensor(6, 4, 3, 3), tensor(6), [1, 2], [1, 0], [1, 1], False, [0, 0], 1),
        *(False, False, True, True),
    ),
)

SLICES = (
    Case("slice", aten.slice.Tensor, (block, 1, 1, 3)),
    Case("slice-from-the-end", aten.slice.Tensor, (block, -1, -4, -1)),
    Case("slice-step", aten.slice.Tensor, (block, 3, 1, END, 2)),
    Case("slice-past-both-ends", aten.slice.Tensor, (block, 2, -100, 100, 3)),
    Case("slice-open", aten.slice.Tensor, (block, 0, None, 2)),
    Case("slice-dynamic-past-the-end", aten.slice.Tensor, (images, 2, 2, 8)),
)

SQUEEZES = (
    Case("squeeze-all", aten.squeeze.default, (tensor(1, 3, 1, 5),)),
    Case("squeeze-axis", aten.squeeze.dim, (tensor(1, 3, 1, 5), -2)),
    Case("squeeze-axes-not-all-of-size-one", aten.squeeze.dims, (tensor(1, 3, 1, 5), [0, 1])),
    Case("squeeze-dynamic", aten.squeeze.dim, (images, 0)),
)

grid = tensor(2, 5, 6, 2)
"""Normal values, so a third of the coordinates lie outside the image."""


def _sample(name: str, *arguments: object) -> Case:
    return Case(f"grid-{name}", aten.grid_sampler.default, arguments, max_error=1e-5)


GRID_SAMPLES = (
    _sample("bilinear", image, grid, BILINEAR, ZEROS, False),
    _sample("border-aligned", image, grid, BILINEAR, BORDER, True),
    _sample("nearest-reflection", image, grid, NEAREST, REFLECTION, True),
    _sample("bicubic", image, grid, BICUBIC, ZEROS, False),
    _sample("volume", tensor(1, 2, 3, 4, 5), tensor(1, 2, 3, 4, 3), BILINEAR, BORDER, False),
)
