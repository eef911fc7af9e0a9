import pytest
import torch

import poros_py as poros
from poros_py.testing import check

each_dtype = pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16], ids=str)


def whole_range(dtype):
    limits = torch.iinfo(dtype)
    x = torch.randint(limits.min, limits.max + 1, (4, 8), dtype=dtype)
    x[0, :4] = torch.tensor([limits.min, limits.max, 0, 1])
    return x


@each_dtype
def test_arithmetic_wraps(dtype):
    def model(x, y):
        odd = y | 1
        return (
            *(x + y, x - y, x * y, -x, x.abs(), x * 100 // 7, x // odd, x % odd, ~x, x << 3),
            *(x >> 2, x & 15, x ^ y, x**2, (x + y).float(), x / 3, x * y > 5, x + y.int()),
        )

    check(model, (whole_range(dtype), whole_range(dtype).flip(1)))


@pytest.mark.slow
@each_dtype
def test_moves_and_reductions(dtype):
    def model(x):
        return (
            *(x.T[1:], torch.cat([x, x.flip(0)]), x.amax(1), x.sum(1), x.sum(0, dtype=dtype)),
            *(x.clamp(3, 90), torch.where(x > 9, x, 2), x.masked_fill(x < 0, 1), x.any(1)),
        )

    check(model, (poros.Input(min=(1, 8), max=(4, 8), example=whole_range(dtype)),))


@each_dtype
def test_casts_wrap(dtype):
    floats = torch.tensor([0.0, 0.9, 1.5, 100.2, 127.0] + [-0.9, -77.5] * dtype.is_signed)
    wide = torch.tensor([0, 255, 256, -129, 70000, -(2**40) - 3])
    check(lambda a, b: (a.to(dtype), b.to(dtype), b.to(dtype).long()), (floats, wide))


def test_an_image_goes_in_and_comes_out():
    convolution = torch.nn.Conv2d(3, 3, 1)

    def model(image):
        x = convolution(image.permute(0, 3, 1, 2)[:, [2, 1, 0]] / 255)
        return x, (image > 100).to(torch.uint8).permute(0, 2, 1, 3) * 255

    image = torch.randint(256, (2, 4, 4, 3), dtype=torch.uint8)
    check(model, (poros.Input(min=(1, 4, 4, 3), max=(2, 4, 4, 3), example=image),))
