"""The 8 slice cases of Paddle's own TensorRT tests: a slice, then a batch norm."""

from typing import NamedTuple

import torch

from graphs.paddle.samples import integers, normal
from poros_py.testing.paddle import PaddleCase


class SliceCase(NamedTuple):
    program: PaddleCase
    precision: str
    is_reloaded: bool
    """Whether the engine is serialised and loaded again before it runs."""


def program(name, axes, starts, ends, data):
    def build(paddle, x):
        part = paddle.slice(x, axes, starts, ends).cast("float32")
        norm = paddle.nn.BatchNorm2D(part.shape[1])
        norm.eval()
        return norm(part)

    return PaddleCase(f"slice-{name}", build, (data,))


FLOATS, INTEGERS = normal(3, 3, 3, 3), integers(-50, 50, 3, 3, 3, 3, dtype=torch.int32)
PLAIN = program("plain", [1, 3], [0, 1], [2, 3], FLOATS)
INT32 = program("int32", [1, 3], [0, 1], [2, 3], INTEGERS)

CASES = {
    "plain": SliceCase(PLAIN, "fp32", False),
    "negative": SliceCase(program("negative", [2, 3], [-3, -2], [-1, 3], FLOATS), "fp32", False),
    "past the ends": SliceCase(program("past", [2, 3], [-5, -2], [-1, 8], FLOATS), "fp32", False),
    "fp16": SliceCase(PLAIN, "fp16", False),
    "static fp16": SliceCase(PLAIN, "fp16", True),
    "static fp32": SliceCase(PLAIN, "fp32", True),
    "int32": SliceCase(INT32, "fp32", False),
    "static int32": SliceCase(INT32, "fp32", True),
}
