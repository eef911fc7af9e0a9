"""The grid sampler programs of Paddle's own TensorRT tests, and what those never reach."""

from itertools import product

from graphs.paddle.samples import Catalogue, dynamic_input

CASES = Catalogue("grid")
MODES = ("bilinear", "nearest")
IMAGE, GRID = dynamic_input(1, 3, (32, 32, 64), (32, 32, 64)), dynamic_input(1, 3, (3, 3, 6), 2)


def aligned(mode, padding):
    def build(paddle, x, grid):
        return paddle.nn.functional.grid_sample(x, grid, mode, padding, align_corners=True)

    return build


for _mode, _padding in product(MODES, ("zeros", "reflection")):
    CASES.add(f"{_mode}-{_padding}", aligned(_mode, _padding), IMAGE, GRID)


def every_setting(paddle, x, grid):
    sample = paddle.nn.functional.grid_sample
    settings = product(MODES, ("zeros", "border", "reflection"), (True, False))
    return {str(setting): sample(x, grid, *setting) for setting in settings}


# A third of the coordinates of a normal grid lie outside [-1, 1].
BEYOND = Catalogue("grid")
BEYOND.add(
    "4-D",
    every_setting,
    dynamic_input(2, 3, (4, 8, 12), (5, 7, 9)),
    dynamic_input(2, 5, (3, 4, 6), 2),
)
BEYOND.add(
    "5-D", every_setting, dynamic_input(1, 2, 4, (4, 5, 8), 6), dynamic_input(1, 3, 3, (2, 3, 6), 3)
)
