"""The 19 convolutions of Paddle's own TensorRT tests, under their names there."""

from graphs.paddle.samples import Catalogue, dynamic_input, weight

CASES = Catalogue("conv")
SHAPES = {}
"""Each case's output shape, less the batch."""


def layer(name, kind, channels, usual_batch, output, **settings):
    def build(paddle, x):
        return getattr(paddle.nn, kind)(channels, channels, 3, **settings)(x)

    image = dynamic_input((1, usual_batch, 10), channels, *[8] * len(output))
    SHAPES[CASES.add(name, build, image).name] = (channels, *output)


def transposed(name, output, stride, padding, algorithm, output_padding=(), output_size=None):
    def build(paddle, x):
        settings = ([stride] * 2, padding, list(output_padding), output_size, algorithm)
        w = weight(paddle, 3, 6, 3, 3)
        return paddle._C_ops.conv2d_transpose(x, w, *settings, 1, [1, 1], "NCHW")

    SHAPES[CASES.add(name, build, dynamic_input((1, 2, 4), 3, 5, 5)).name] = (6, *output)


WIDE = {"groups": 2, "stride": (1, 2)}
UP = {"stride": 2}

layer("Conv2d", "Conv2D", 3, 2, (6, 6))
layer("Conv2dPaddingAlgorithm", "Conv2D", 3, 2, (8, 4), padding="SAME", stride=(1, 2))
layer("Conv2dPadding", "Conv2D", 3, 2, (6, 6), padding="VALID")
transposed("Conv2dTranspose", (7, 7), 1, [1, 1], "VALID", output_size=[7, 7])
transposed("Conv2dTransposePaddingAlgorithm", (5, 5), 1, [1, 0, 1, 2], "SAME")
transposed("Conv2dTransposeOutputPadding", (8, 8), 2, [2, 2], "EXPLICIT", output_padding=[1, 1])
layer("DepthwiseConv2d", "Conv2D", 2, 3, (6, 6), groups=2)
layer("DepthwiseConv2dPadding", "Conv2D", 2, 3, (6, 3), padding="VALID", **WIDE)
layer("DepthwiseConv2dSame", "Conv2D", 2, 3, (8, 4), padding="SAME", dilation=2, **WIDE)
# Paddle's tests drop the arguments of the next two, so all three are one program there.
layer("DepthwiseConv2dTranspose", "Conv2DTranspose", 2, 3, (10, 10), groups=2)
layer("DepthwiseConv2dTransposeSame", "Conv2DTranspose", 2, 3, (10, 10), groups=2)
layer("DepthwiseConv2dTransposeValid", "Conv2DTranspose", 2, 3, (10, 10), groups=2)
layer("Conv3d", "Conv3D", 3, 1, (6, 6, 6))
layer("Conv3dPaddingAlgorithm", "Conv3D", 3, 1, (8, 8, 8), padding="SAME")
layer("DepthwiseConv3dTranspose", "Conv3DTranspose", 2, 1, (10, 10, 10))
layer("DepthwiseConv3dTransposeSame", "Conv3DTranspose", 3, 1, (8, 8, 8), padding="SAME")
# Paddle's own converter refuses this one, though Paddle runs it.
layer("Conv3dTransposeOutputPadding", "Conv3DTranspose", 3, 1, (18,) * 3, output_padding=1, **UP)
layer("Conv3dTransposeOutputPadding2", "Conv3DTranspose", 3, 1, (17,) * 3, output_padding=0, **UP)
layer("FusedConv2dAddAct", "Conv2D", 3, 2, (6, 6))

AS_MEANT = Catalogue("conv")


@AS_MEANT.case(dynamic_input((1, 3, 10), 2, 8, 8))
def depthwise_transposes_with_their_arguments(paddle, x):
    return {
        "same": paddle.nn.Conv2DTranspose(2, 2, 3, padding="SAME", dilation=2, **WIDE)(x),
        "valid": paddle.nn.Conv2DTranspose(2, 2, 3, padding="VALID", **WIDE)(x),
    }
