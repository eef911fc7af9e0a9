"""Where a Paddle op and its PyTorch namesake disagree, each on a minimal input."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional as F

from graphs.paddle.legacy import raw_op
from graphs.paddle.samples import dynamic_input, normal
from graphs.paddle.windows import resize
from poros_py.testing.paddle import PaddleCase

LOWEST = torch.finfo(torch.float32).min


class Difference(NamedTuple):
    case: PaddleCase
    in_torch: Callable | None
    """The PyTorch call that one would take for the same, where there is one."""
    values: list | None
    """What Paddle gives, flattened, where that is short."""
    shape: tuple | None


DIFFERENCES = []


def differs(*inputs, in_torch=None, values=None, shape=None, is_legacy=False):
    def add(build):
        case = PaddleCase(f"differs-{build.__name__}", build, inputs, is_legacy)
        DIFFERENCES.append(Difference(case, in_torch, values, shape))

    return add


def row(first, last):
    return torch.arange(first, last + 1.0).reshape(1, 1, 1, -1)


KERNEL = torch.ones(1, 1, 1, 3)


def conv(paddle, x, **settings):
    return paddle.nn.functional.conv2d(x, paddle.ones([1, 1, 1, 3]), **settings)


def conv_transpose(paddle, x, **settings):
    kernel = paddle.ones([1, 1, 1, 3])
    return paddle.nn.functional.conv2d_transpose(x, kernel, stride=(1, 2), **settings)


@differs(
    row(1, 5),
    in_torch=lambda x: F.conv2d(x, KERNEL, padding="same", dilation=2),
    values=[3, 6, 9, 12, 9],
)
def same_resets_dilation(paddle, x):
    return conv(paddle, x, padding="SAME", dilation=2)


@differs(row(1, 4), in_torch=lambda x: F.conv2d(x, KERNEL, None, 2, (0, 1)), values=[6, 7])
def same_with_stride(paddle, x):
    return conv(paddle, x, padding="SAME", stride=2)


@differs(row(1, 4), shape=(1, 1, 1, 8))
def transposed_same_of_an_even_size(paddle, x):
    return conv_transpose(paddle, x, padding="SAME")


@differs(row(1, 5), shape=(1, 1, 1, 9))
def transposed_same_of_an_odd_size(paddle, x):
    return conv_transpose(paddle, x, padding="SAME")


@differs(row(1, 6), values=[9, 12])
def valid_ignores_padding(paddle, x):
    kernel = paddle.ones([1, 1, 1, 3])
    return paddle._C_ops.conv2d(x, kernel, [1, 1], [2, 2], "VALID", [1, 2], 1, "NCHW")


@differs(row(1, 1), values=[0, 0, 0, 1, 0, 0], shape=(1, 1, 2, 3))
def four_paddings(paddle, x):
    return paddle.nn.functional.conv2d(x, paddle.ones([1, 1, 1, 1]), padding=[1, 0, 0, 2])


@differs(row(1, 4), values=[1, 1, 3, 2, 5, 3, 7, 4, 4, 0])
def output_size_acts_as_output_padding(paddle, x):
    return conv_transpose(paddle, x, output_size=[1, 10])


@differs(row(1, 4), shape=(1, 1, 1, 9))
def output_size_wins_over_output_padding(paddle, x):
    settings = ([1, 2], [0, 0], [0, 1], [1, 9], "EXPLICIT", 1, [1, 1], "NCHW")
    return paddle._C_ops.conv2d_transpose(x, paddle.ones([1, 1, 1, 3]), *settings)


@differs(
    row(0, 3),
    in_torch=lambda x: F.interpolate(x, (1, 8), mode="bilinear"),
    values=[0, 0.5, 1, 1.5, 2, 2.5, 3, 3],
)
def align_mode_1(paddle, x):
    return resize(paddle, x, "bilinear", (1, 8), mode=1)


@differs(row(0, 3), in_torch=lambda x: F.interpolate(x, 1, mode="bilinear"), values=[0])
def bilinear_to_one_element(paddle, x):
    return resize(paddle, x, "bilinear", (1, 1))


@differs(row(0, 3), in_torch=lambda x: F.interpolate(x, 1, mode="bicubic"), values=[-3 / 32])
def bicubic_to_one_element(paddle, x):
    return resize(paddle, x, "bicubic", (1, 1))


@differs(row(0, 3), in_torch=lambda x: F.interpolate(x, (1, 7)), values=[0, 1, 1, 2, 2, 3, 3])
def nearest_with_aligned_corners(paddle, x):
    return resize(paddle, x, "nearest", (1, 7), corners=True)


@differs(row(0, 3), in_torch=lambda x: F.interpolate(x, None, 1.2, "bicubic"), values=[0, 1, 2, 3])
def bicubic_to_the_same_size(paddle, x):
    return resize(paddle, x, "bicubic", scale=(1.2, 1.2))


@differs(row(0, 3), torch.tensor([[[[0.5, 0]]]]), in_torch=F.grid_sample, values=[2.25])
def grid_sample_aligns_corners(paddle, x, grid):
    return paddle.nn.functional.grid_sample(x, grid)


@differs(
    torch.ones(1, 1, 1, 3), in_torch=lambda x: F.avg_pool2d(x, (1, 3), 1, (0, 1)), values=[1, 1, 1]
)
def average_leaves_padding_out(paddle, x):
    return paddle.nn.functional.avg_pool2d(x, (1, 3), 1, (0, 1))


@differs(
    row(1, 5),
    in_torch=lambda x: F.max_pool2d(x, (1, 2), (1, 2), (0, 1), ceil_mode=True),
    values=[1, 3, 5, LOWEST],
)
def ceil_mode_keeps_an_empty_window(paddle, x):
    return paddle.nn.functional.max_pool2d(x, (1, 2), (1, 2), (0, 1), ceil_mode=True)


@differs(
    row(1, 5),
    in_torch=lambda x: F.avg_pool2d(x, (1, 2), (1, 2), (0, 1), True, False),
    values=[1, 2.5, 4.5, math.nan],
)
def ceil_mode_averages_an_empty_window(paddle, x):
    return paddle.nn.functional.avg_pool2d(x, (1, 2), (1, 2), (0, 1), ceil_mode=True)


@differs(
    row(1, 5), in_torch=lambda x: F.avg_pool2d(F.pad(x, (0, 1)), (1, 3), 1), values=[2, 3, 4, 4.5]
)
def inclusive_average_with_uneven_padding(paddle, x):
    return paddle.nn.functional.avg_pool2d(x, (1, 3), 1, [0, 0, 0, 1], exclusive=False)


@differs(row(1, 3), in_torch=lambda x: F.max_pool2d(x, (1, 3), 1, (0, 2)), values=[1, 2, 3, 3, 3])
def pool_padding_past_half_the_kernel(paddle, x):
    return paddle.nn.functional.max_pool2d(x, (1, 3), 1, (0, 2))


@differs(row(1, 2), in_torch=lambda x: F.avg_pool2d(x, (1, 3), 2), values=[1.5])
def pool_window_longer_than_the_input(paddle, x):
    return paddle.nn.functional.avg_pool2d(x, (1, 3), 2)


@differs(row(1, 2), in_torch=lambda x: F.conv2d(x, KERNEL, stride=2), values=[3])
def kernel_longer_than_the_input(paddle, x):
    return conv(paddle, x, stride=2)


@differs(torch.arange(5.0), in_torch=lambda x: x[2:3], values=[2], shape=())
def decrease_axis(paddle, x):
    return paddle._C_ops.slice(x, [0], [2], [3], [1], [0])


@differs(torch.arange(5.0), torch.tensor(-1), in_torch=lambda x, i: x[i : i + 1], values=[4])
def index_minus_one_at_run_time(paddle, x, index):
    return x[index]


@differs(normal(1, 3, 1), in_torch=lambda x: torch.ops.aten.squeeze.dims(x, []), shape=(3,))
def squeeze_with_no_axes(paddle, x):
    return paddle.squeeze(x, [])


@differs(dynamic_input((1, 2, 4), 3), shape=(4, 3))
def squeeze_of_a_dynamic_axis(paddle, x):
    return paddle.squeeze(x, [0])


@differs(normal(1, 3, 1), in_torch=lambda x: x.reshape(0, 0), shape=(1, 3))
def reshape_copies_a_zero(paddle, x):
    return x.reshape([0, 0])


@differs(torch.tensor([-2.5, 1, 2.5]), in_torch=F.hardsigmoid, values=[0, 0.7, 1])
def hardsigmoid_has_a_slope(paddle, x):
    return paddle.nn.functional.hardsigmoid(x, slope=0.2)


@differs(torch.ones(1, 1), in_torch=lambda x: F.dropout(x, 0.3, training=False), values=[0.7])
def dropout_downgrades(paddle, x):
    return paddle.nn.functional.dropout(x, 0.3, training=False, mode="downscale_in_infer")


@differs(torch.tensor([-7]), torch.tensor([2]), in_torch=torch.divide, values=[-3], is_legacy=True)
def integer_divide_truncates(paddle, x, y):
    return raw_op(paddle, "elementwise_div", {"X": x, "Y": y})


@differs(torch.tensor([7]), in_torch=lambda x: x * 1.5 + 0.5, values=[7])
def scale_truncates_its_terms(paddle, x):
    return paddle.scale(x, 1.5, 0.5)


@differs(torch.tensor([1, math.nan, 3]), in_torch=torch.argmax, values=[2])
def argmax_skips_nan(paddle, x):
    return paddle.argmax(x)


@differs(
    torch.tensor([[1.0], [3.0]]),
    in_torch=lambda x: F.batch_norm(x, torch.zeros(1), torch.ones(1), eps=1e-9),
    values=[-1, 1],
)
def batch_norm_with_trainable_statistics(paddle, x):
    terms = (paddle.zeros([1]), paddle.ones([1]), paddle.ones([1]), paddle.zeros([1]))
    return paddle._C_ops.batch_norm(x, *terms, True, 0.9, 1e-9, "NCHW", False, True)[0]


# Paddle 3.3.1 agrees with PyTorch on the rest, where 2.6 and 3.0 did not.


@differs(torch.tensor([0.5, 1.5, 2.5]), values=[0, 2, 2])
def round_goes_to_even(paddle, x):
    return paddle.round(x)


@differs(
    row(0, 4), torch.tensor([[[[g, 0] for g in (-0.75, -0.25, 0.25, 0.75)]]]), values=[0, 2, 2, 4]
)
def nearest_grid_sample_goes_to_even(paddle, x, grid):
    return paddle.nn.functional.grid_sample(x, grid, mode="nearest")


@differs(row(1, 90), shape=(1, 1, 1, 62))
def scaled_size_is_rounded_in_float64(paddle, x):
    return paddle.nn.functional.interpolate(x, scale_factor=(1.0, 0.7))
