"""The pairs. Each call is kept as text, so that what the page shows is what ran."""

import math
from typing import NamedTuple

import torch


class Pair(NamedTuple):
    title: str
    rule: str
    inputs: dict[str, torch.Tensor]
    paddle: str
    """An expression in the inputs, `paddle`, `F` (its `nn.functional`) and `ops` (its `_C_ops`)."""
    torch: str
    """An expression in the inputs, `torch`, `F` and `torchvision`: what one would write instead."""
    is_legacy: bool = False


def row(first, last):
    return torch.arange(first, last + 1.0).reshape(1, 1, 1, -1)


APART = torch.tensor([[0.0, 0, 1, 1], [1, 0, 2, 1]])

PAIRS = {
    "Convolution": [
        Pair(
            "SAME with dilation",
            "Paddle's SAME resets the dilation to 1, also in a transposed convolution.",
            {"x": row(1, 5)},
            'F.conv2d(x, paddle.ones([1, 1, 1, 3]), padding="SAME", dilation=(1, 2))',
            'F.conv2d(x, torch.ones(1, 1, 1, 3), padding="same", dilation=(1, 2))',
        ),
        Pair(
            "SAME with a stride",
            "Paddle pads by `max((ceil(n / s) - 1) * s + k - n, 0)` in all, and an odd element "
            "goes at the end. PyTorch has no SAME with a stride.",
            {"x": row(1, 4)},
            'F.conv2d(x, paddle.ones([1, 1, 1, 3]), stride=(1, 2), padding="SAME")',
            "F.conv2d(x, torch.ones(1, 1, 1, 3), stride=(1, 2), padding=(0, 1))",
        ),
        Pair(
            "Transposed SAME",
            "Paddle works the same total out from the input's size and crops it from the output, "
            "so the length is not always `n * s`. PyTorch has no such mode.",
            {"x": row(1, 5)},
            'F.conv2d_transpose(x, paddle.ones([1, 1, 1, 3]), stride=(1, 2), padding="SAME")',
            "F.conv_transpose2d(x, torch.ones(1, 1, 1, 3), None, (1, 2), (0, 1), (0, 1))",
        ),
        Pair(
            "VALID with paddings",
            "A saved op can hold both VALID and paddings. The paddings are ignored.",
            {"x": row(1, 4)},
            'ops.conv2d(x, paddle.ones([1, 1, 1, 3]), [1, 1], [0, 1], "VALID", [1, 1], 1, "NCHW")',
            "F.conv2d(x, torch.ones(1, 1, 1, 3), padding=(0, 1))",
        ),
        Pair(
            "Four paddings",
            "Paddle's order is top, bottom, left, right. PyTorch's convolution pads evenly, and "
            "`F.pad` takes left, right, top, bottom.",
            {"x": row(1, 1)},
            "F.conv2d(x, paddle.ones([1, 1, 1, 1]), padding=[1, 0, 0, 2])",
            "F.conv2d(F.pad(x, [1, 0, 0, 2]), torch.ones(1, 1, 1, 1))",
        ),
        Pair(
            "output_size",
            "In Paddle it acts as an output padding, and wins if both are given.",
            {"x": row(1, 4)},
            "ops.conv2d_transpose(x, paddle.ones([1, 1, 1, 3]), [1, 2], [0, 0], [0, 1], [1, 9], "
            '"EXPLICIT", 1, [1, 1], "NCHW")',
            "F.conv_transpose2d(x, torch.ones(1, 1, 1, 3), stride=(1, 2), output_padding=(0, 1))",
        ),
    ],
    "Resizing and sampling": [
        Pair(
            "Linear with align_mode 1",
            "Output element `i` reads the input at `i * ratio`, with no half pixel.",
            {"x": row(0, 3)},
            'F.interpolate(x, [1, 8], mode="bilinear", align_mode=1)',
            'F.interpolate(x, [1, 8], mode="bilinear")',
        ),
        Pair(
            "Resizing to one element",
            "Paddle's bilinear resize takes the first element, and PyTorch's the middle.",
            {"x": row(0, 3)},
            'F.interpolate(x, [1, 1], mode="bilinear")',
            'F.interpolate(x, [1, 1], mode="bilinear")',
        ),
        Pair(
            "Nearest with aligned corners",
            "Paddle's op reads `floor(i * (n - 1) / (out - 1) + 0.5)`. PyTorch has no such option.",
            {"x": row(0, 3)},
            'ops.nearest_interp(x, None, None, None, "NCHW", -1, 1, 7, [], "nearest", True, 0)',
            'F.interpolate(x, [1, 7], mode="nearest")',
        ),
        Pair(
            "Bicubic to the same size",
            "Where the size does not change, Paddle copies. PyTorch still applies the scale.",
            {"x": row(0, 3)},
            'F.interpolate(x, scale_factor=1.2, mode="bicubic")',
            'F.interpolate(x, scale_factor=1.2, mode="bicubic")',
        ),
        Pair(
            "The default of grid_sample",
            "`align_corners` is true by default in Paddle, and false in PyTorch.",
            {"x": row(0, 3), "grid": torch.tensor([[[[0.5, 0]]]])},
            "F.grid_sample(x, grid)",
            "F.grid_sample(x, grid)",
        ),
    ],
    "Pooling": [
        Pair(
            "The default of average pooling",
            "Paddle leaves the padding out of the divisor: `exclusive` is `not count_include_pad`.",
            {"x": torch.ones(1, 1, 1, 3)},
            "F.avg_pool2d(x, (1, 3), 1, (0, 1))",
            "F.avg_pool2d(x, (1, 3), 1, (0, 1))",
        ),
        Pair(
            "ceil_mode",
            "Paddle keeps a last window with no input in it. Its maximum is the lowest float, and "
            "its average NaN, or 0 if not `exclusive`.",
            {"x": row(1, 5)},
            "F.max_pool2d(x, (1, 2), (1, 2), (0, 1), ceil_mode=True)",
            "F.max_pool2d(x, (1, 2), (1, 2), (0, 1), ceil_mode=True)",
        ),
        Pair(
            "An average that counts uneven padding",
            "Paddle's divisor counts the trailing padding only up to the leading amount.",
            {"x": row(1, 5)},
            "F.avg_pool2d(x, (1, 3), 1, [0, 0, 0, 1], exclusive=False)",
            "F.avg_pool2d(F.pad(x, (0, 1)), (1, 3), 1)",
        ),
        Pair(
            "Padding beyond half the window",
            "Paddle allows it, and PyTorch does not.",
            {"x": row(1, 3)},
            "F.max_pool2d(x, (1, 3), 1, (0, 2))",
            "F.max_pool2d(x, (1, 3), 1, (0, 2))",
        ),
    ],
    "Shapes and slices": [
        Pair(
            "decrease_axis",
            "Paddle's `slice` op drops the axes that its last attribute lists.",
            {"x": torch.arange(5.0)},
            "ops.slice(x, [0], [2], [3], [1], [0])",
            "x[2:3]",
        ),
        Pair(
            "An index of -1 at run time",
            "Paddle saves `x[i]` as a slice from `i` to `i + 1`, and from -1 to 0 it takes the "
            "last element. In PyTorch that slice is empty.",
            {"x": torch.arange(5.0), "i": torch.tensor(-1)},
            "x[i]",
            "x[-1:0]",
        ),
        Pair(
            "squeeze with no axes",
            "An empty list means every axis to Paddle, and none to PyTorch.",
            {"x": torch.arange(3.0).reshape(1, 3, 1)},
            "paddle.squeeze(x, [])",
            "torch.squeeze(x, [])",
        ),
        Pair(
            "reshape with a 0",
            "In Paddle a 0 copies the input's size on that axis.",
            {"x": torch.arange(3.0).reshape(1, 3, 1)},
            "x.reshape([0, 0])",
            "x.reshape([0, 0])",
        ),
    ],
    "Arithmetic": [
        Pair(
            "hardsigmoid",
            "Paddle's has a slope and an offset, and PP-OCRv4's detector uses a slope of 0.2. "
            "PyTorch's slope is always 1/6.",
            {"x": torch.tensor([-2.5, 1, 2.5])},
            "F.hardsigmoid(x, slope=0.2)",
            "F.hardsigmoid(x)",
        ),
        Pair(
            "Dropout at inference",
            "In this mode, which SqueezeNet uses, Paddle multiplies by `1 - p`.",
            {"x": torch.ones(1, 2)},
            'F.dropout(x, 0.3, training=False, mode="downscale_in_infer")',
            "F.dropout(x, 0.3, training=False)",
        ),
        Pair(
            "Dividing integers",
            "The op truncates. Paddle 3.3.1 saves casts to float before it, but a legacy file "
            "holds the bare op.",
            {"x": torch.tensor([-7]), "y": torch.tensor([2])},
            'raw_op(paddle, "elementwise_div", {"X": x, "Y": y})',
            "torch.divide(x, y)",
            is_legacy=True,
        ),
        Pair(
            "Scaling integers",
            "Paddle truncates the scale and the bias first, and the result stays an integer.",
            {"x": torch.tensor([7])},
            "paddle.scale(x, 1.5, 0.5)",
            "x * 1.5 + 0.5",
        ),
        Pair(
            "argmax with a NaN",
            "Paddle passes over a NaN, and to PyTorch it is the largest.",
            {"x": torch.tensor([1, math.nan, 3])},
            "paddle.argmax(x)",
            "torch.argmax(x)",
        ),
        Pair(
            "Batch norm at inference",
            "With `trainable_statistics` and no `use_global_stats`, Paddle uses the batch's own "
            "statistics even at inference.",
            {"x": torch.tensor([[1.0], [3.0]])},
            "ops.batch_norm(x, paddle.zeros([1]), paddle.ones([1]), paddle.ones([1]), "
            'paddle.zeros([1]), True, 0.9, 1e-5, "NCHW", False, True)[0]',
            "F.batch_norm(x, torch.zeros(1), torch.ones(1), training=False)",
        ),
    ],
    "Detection": [
        Pair(
            "RoI align by default",
            "Paddle shifts each box by half a pixel unless told not to, and torchvision only if "
            "told to.",
            {"x": row(0, 3), "box": torch.tensor([[1.0, 0, 3, 1]])},
            'paddle.vision.ops.roi_align(x, box, paddle.ones([1], "int32"), 1)',
            "torchvision.ops.roi_align(x, [box], 1)",
        ),
        Pair(
            "RoI align of a box with no extent",
            "With adaptive sampling such a box has no samples, and Paddle divides by their count.",
            {"x": row(0, 3), "box": torch.tensor([[1.0, 0, 1, 1]])},
            'paddle.vision.ops.roi_align(x, box, paddle.ones([1], "int32"), 1)',
            "torchvision.ops.roi_align(x, [box], 1, aligned=True)",
        ),
        Pair(
            "The order after NMS by class",
            "Paddle's detections are by class and then by score, and torchvision's by score alone.",
            {"boxes": APART, "scores": torch.tensor([[0.5, 0], [0, 0.9]])},
            "ops.multiclass_nms3(boxes[None], scores[None], None, 0.1, -1, -1, 0.5, True, 1, -1)"
            "[0][:, 1]",
            "scores.amax(0)[torchvision.ops.nms(boxes, scores.amax(0), 0.5)]",
        ),
        Pair(
            "NMS in pixels",
            "Unless `normalized`, Paddle counts both edges as pixels of a box, so boxes that only "
            "touch overlap. `matrix_nms` does the same, and `generate_proposals` with "
            "`pixel_offset`.",
            {"boxes": APART, "scores": torch.tensor([[0.9, 0.5]])},
            "ops.multiclass_nms3(boxes[None], scores[None], None, 0.1, -1, -1, 0.3, False, 1, -1)"
            "[0][:, 1]",
            "scores[0][torchvision.ops.nms(boxes, scores[0], 0.3)]",
        ),
    ],
    "Quantisation": [
        Pair(
            "The scale and the zero point",
            "Paddle's scale is the largest magnitude, not the step, and its zero point is ignored. "
            "With `round_type=1` a tie goes away from zero.",
            {"x": torch.tensor([0.5, 2.5, 200]), "s": torch.tensor([127.0])},
            'raw_op(paddle, "quantize_linear", {"X": x, "Scale": s, "ZeroPoint": s}, ["Y"], '
            "quant_axis=-1, round_type=1)",
            "(torch.round(x / s) + s).clamp(-128, 127)",
            is_legacy=True,
        ),
    ],
    "Rarer functions": [
        Pair(
            "The arguments of unfold",
            "Paddle's are kernel, stride, padding, dilation, and PyTorch's kernel, dilation, "
            "padding, stride. Four paddings are top, left, bottom, right, unlike a convolution's.",
            {"x": row(1, 4)},
            "F.unfold(x, [1, 2], [1, 2])",
            "F.unfold(x, [1, 2], [1, 2])",
        ),
        Pair(
            "affine_grid by default",
            "Paddle aligns the corners. It then gives NaN for an axis of size 1.",
            {"theta": torch.eye(2, 3)[None]},
            "F.affine_grid(theta, [1, 1, 2, 2])",
            "F.affine_grid(theta, [1, 1, 2, 2])",
        ),
        Pair(
            "put_along_axis and scatter",
            "Paddle broadcasts the indices over the other axes.",
            {"x": torch.zeros(2, 2), "index": torch.tensor([[1]])},
            "paddle.put_along_axis(x, index, 5.0, 1)",
            "torch.scatter(x, 1, index, 5.0)",
        ),
        Pair(
            "The median of an even count",
            "Paddle takes the mean of the middle two, and PyTorch the lower.",
            {"x": torch.tensor([1.0, 2, 3, 4])},
            "paddle.median(x)",
            "torch.median(x)",
        ),
        Pair(
            "Searching for minus infinity",
            "Paddle puts whatever is not finite at the end.",
            {"x": torch.tensor([1.0, 2]), "y": torch.tensor([-math.inf])},
            "paddle.searchsorted(x, y)",
            "torch.searchsorted(x, y)",
        ),
        Pair(
            "erfinv outside its domain",
            "Paddle gives an infinity. Its `gammaincc` gives 1 outside its own.",
            {"x": torch.tensor([-2.0, 2])},
            "paddle.erfinv(x)",
            "torch.erfinv(x)",
        ),
        Pair(
            "Cross entropy of far logits",
            "Paddle takes a logit as at most 64 below the largest.",
            {"x": torch.tensor([[0.0, 100]]), "label": torch.tensor([0])},
            "F.cross_entropy(x, label)",
            "F.cross_entropy(x, label)",
        ),
        Pair(
            "The mean loss of no labels",
            "Where every label is ignored, Paddle's mean is 0.",
            {"x": torch.ones(1, 2), "label": torch.tensor([1])},
            "F.nll_loss(x, label, ignore_index=1)",
            "F.nll_loss(x, label, ignore_index=1)",
        ),
    ],
}
