from fractions import Fraction
from itertools import product
from math import ceil, floor

import numpy as np
import torch
import torch.nn.functional as F

HALF = Fraction(1, 2)
ROUNDINGS = {
    "FLOOR": floor,
    "CEIL": ceil,
    "HALF_UP": lambda at: floor(at + HALF),
    "HALF_DOWN": lambda at: ceil(at - HALF),
}
TRANSFORMATIONS = {
    "ASYMMETRIC": lambda index, length, size: Fraction(index * length, size),
    "HALF_PIXEL": lambda index, length, size: (index + HALF) * length / size - HALF,
    "ALIGN_CORNERS": lambda index, length, size: Fraction(index * (length - 1), size - 1),
}


def resize(rig, x, mode, transformation, **settings):
    settings |= {"resize_mode": mode, "coordinate_transformation": transformation}
    return rig.add("resize", rig.input(x), **settings)


def ramp(length):
    return torch.arange(float(length)).view(1, 1, 1, -1)


def test_nearest_resize(rig):
    for (transformation, locate), (rounding, choose) in product(
        TRANSFORMATIONS.items(), ROUNDINGS.items()
    ):
        size = 9 if transformation == "ALIGN_CORNERS" else 4  # Ratios that float32 holds.
        length = 7 if transformation == "ALIGN_CORNERS" else 6
        settings = {"nearest_rounding": rounding, "shape": (1, 1, 1, size)}
        picked = [choose(locate(index, length, size)) for index in range(size)]
        result = resize(rig, ramp(length), "NEAREST", transformation, **settings)
        rig.expect(f"{transformation} {rounding}", result, ramp(length)[..., picked])
    result = resize(rig, ramp(10), "NEAREST", "ASYMMETRIC", scales=[1, 1, 1, 0.7])
    rig.expect("scales", result, ramp(10)[..., [0, 1, 2, 4, 5, 7, 8]])
    rig.check()


def test_nearest_resize_at_awkward_ratios(rig):
    """Exact arithmetic picks element 13 for index 11 of 26 to 22; float32 picks 12."""
    for length, size in [(26, 22), (14, 46), (2, 82), (10, 6), (30, 22)]:
        index, ratio = np.arange(size, dtype=np.float32), np.float32(length) / np.float32(size)
        for transformation, rounding, at in [
            ("ASYMMETRIC", "FLOOR", index * ratio),
            ("HALF_PIXEL", "HALF_UP", (index + 0.5) * ratio),
        ]:
            settings = {"nearest_rounding": rounding, "shape": (1, 1, 1, size)}
            result = resize(rig, ramp(length), "NEAREST", transformation, **settings)
            rig.expect(
                f"{transformation} {length} to {size}", result, np.floor(at)[None, None, None]
            )
    rig.check()


def test_linear_and_cubic_resize(rig):
    for mode, torch_mode, before, after in [
        ("LINEAR", "linear", (5,), (8,)),
        ("LINEAR", "bilinear", (5, 7), (9, 4)),
        ("LINEAR", "trilinear", (3, 4, 5), (5, 3, 7)),
        ("CUBIC", "bicubic", (5, 7), (9, 4)),
    ]:
        x = rig.random(1, 2, *before)
        for transformation, corners in {"HALF_PIXEL": False, "ALIGN_CORNERS": True}.items():
            result = resize(rig, x, mode, transformation, shape=(1, 2, *after))
            expected = F.interpolate(x, after, mode=torch_mode, align_corners=corners)
            rig.expect(f"{torch_mode} {transformation}", result, expected)
    result = resize(rig, ramp(3), "LINEAR", "ASYMMETRIC", inputs={1: rig.input([1, 1, 1, 6])})
    rig.expect("asymmetric, sized by a tensor", result, [[[[0, 0.5, 1, 1.5, 2, 2]]]])
    for selector, expected in {"FORMULA": 1.5, "UPPER": 0.0}.items():
        settings = {"selector_for_single_pixel": selector, "shape": (1, 1, 1, 1)}
        result = resize(rig, ramp(4), "LINEAR", "HALF_PIXEL", **settings)
        rig.expect(selector, result, [[[[expected]]]])
    x = rig.random(1, 1, 4, 5)  # Enlarging with antialiasing is this same filter.
    settings = {"cubic_coeff": -0.5, "exclude_outside": 1, "shape": (1, 1, 7, 9)}
    expected = F.interpolate(x, (7, 9), mode="bicubic", antialias=True)
    rig.expect("exclude outside", resize(rig, x, "CUBIC", "HALF_PIXEL", **settings), expected)
    rig.check()


def test_grid_sample(rig):
    # With corners aligned these fall at -2, -0.5, 0.5, 1.5, 2.5, 4.5 and 7 along five elements.
    across = torch.tensor([-2, -1.25, -0.75, -0.25, 0.25, 1.25, 2.5])
    grid = rig.input(torch.stack([across, torch.zeros(7)], -1)[None, None])
    x = rig.input((10 * ramp(5) + 10).repeat(1, 1, 3, 1))
    for (mode, border), expected in {
        ("NEAREST", "FILL"): [0, 10, 10, 30, 30, 50, 0],
        ("NEAREST", "CLAMP"): [10, 10, 10, 30, 30, 50, 50],
        ("NEAREST", "REFLECT"): [30, 10, 10, 30, 30, 50, 20],
        ("LINEAR", "FILL"): [0, 5, 15, 25, 35, 25, 0],
        ("LINEAR", "CLAMP"): [10, 10, 15, 25, 35, 50, 50],
        ("LINEAR", "REFLECT"): [30, 15, 15, 25, 35, 45, 20],
        ("CUBIC", "CLAMP"): [10, 9.0625, 14.0625, 25, 35, 50.9375, 50],
    }.items():
        settings = {"interpolation_mode": mode, "sample_mode": border, "align_corners": True}
        result = rig.add("grid_sample", x, grid, **settings)
        rig.expect(f"{mode} {border}", result, torch.tensor([[[expected]]]).float())
    result = rig.add("grid_sample", x, grid, interpolation_mode="LINEAR", sample_mode="FILL")
    rig.expect("corners not aligned", result, [[[[0, 0, 11.25, 23.75, 36.25, 0, 0]]]])
    rig.check()


def test_grid_sample_in_three_dimensions(rig):
    x = rig.input(torch.arange(8.0).view(1, 1, 2, 2, 2))
    grid = rig.input([[[[[1.0, -1, -1], [-1, -1, 1], [0, 0, 0]]]]])
    settings = {"interpolation_mode": "LINEAR", "sample_mode": "FILL", "align_corners": True}
    rig.expect("sampled", rig.add("grid_sample", x, grid, **settings), [[[[[1, 4, 3.5]]]]])
    rig.check()
