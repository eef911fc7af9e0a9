"""Small models after public bug reports against Paddle's TensorRT path."""

from graphs.paddle.samples import Catalogue, dynamic_input, normal
from graphs.paddle.windows import resize

CASES = Catalogue("reported")
ROWS = dynamic_input((1, 2, 4), 3)


@CASES.case(ROWS, ROWS)
def stack_of_dynamic_inputs(paddle, a, b):
    return paddle.stack([a, b], axis=0)


@CASES.case(normal(1, 2, 4, 5))
def nearest_with_aligned_corners(paddle, x):
    return resize(paddle, x, "nearest", (7, 8), corners=True, mode=1)


@CASES.case(normal(1, 2, 7, 5))
def adaptive_pool_that_does_not_divide(paddle, x):
    return paddle.nn.functional.adaptive_avg_pool2d(x, 3)


@CASES.case(normal(5))
def index_to_a_scalar(paddle, x):
    return x[2] * 2
