"""The two squeezes of Paddle's oneDNN tests, which its default CPU predictor gets wrong in NHWC."""

from graphs.paddle.samples import Catalogue, normal

CASES = Catalogue("squeeze")
SHAPES = {}


def add(name, shape, axis, squeezed):
    def alone(paddle, x):
        return paddle.squeeze(x, [axis])

    def after_conv(paddle, x):
        return alone(paddle, paddle.nn.Conv2D(shape[-1], shape[-1], 1, data_format="NHWC")(x))

    for build in (alone, after_conv):
        SHAPES[CASES.add(f"{name}-{build.__name__}", build, normal(*shape)).name] = squeezed


add("width", (2, 2, 1, 3), -2, (2, 2, 3))
add("channels", (2, 3, 2, 1), -1, (2, 3, 2))
