import math

import pytest
import torch
from torch.nn import functional as F

import poros_py as poros
from poros_py import Input
from poros_py.testing import check

INF, NAN = math.inf, math.nan
SPECIAL = torch.tensor([0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 2.5, -7.25, INF, -INF, NAN])
HALF_PRECISIONS = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


def all_pairs(values):
    return torch.cartesian_prod(values, values).unbind(1)


def with_signs(results):
    """A reciprocal tells 0.0 from -0.0."""
    return [(each, (1 / each).sign()) for each in results]


def test_functions_of_special_values():
    names = """abs neg sign floor ceil trunc frac round reciprocal rsqrt sqrt exp exp2 expm1 log
        log2 log10 log1p erf erfc sigmoid tanh relu sinc logit square isnan isinf isfinite
        isposinf isneginf nan_to_num logical_not"""

    def apply(x):
        signed = with_signs([-x, x.trunc(), x.ceil(), x.expm1(), x.log1p()])
        return {name: getattr(torch, name)(x) for name in names.split()}, signed

    check(apply, (SPECIAL,))


def activations(x):
    names = """relu6 hardtanh hardsigmoid hardswish silu mish elu selu celu leaky_relu softplus
        logsigmoid softsign hardshrink softshrink tanhshrink"""
    return {name: getattr(F, name)(x) for name in names.split()}, F.threshold(x, 0.5, -4)


def test_activations_of_special_values():
    check(activations, (SPECIAL,))


@HALF_PRECISIONS
def test_activations_of_large_halves(dtype):
    x = torch.tensor([-6e4, -200, -12, -0.3, 0.7, 12, 200, 6e4], dtype=dtype)
    check(activations, (x,), rtol=2 * torch.finfo(dtype).eps, atol=2e-3)


@HALF_PRECISIONS
def test_extremes_of_halves_keep_either_nan(dtype):
    def apply(x, y):
        return (
            x.maximum(y),
            x.minimum(y),
            x.clamp(-1, 1),
            F.relu6(y),
            F.hardsigmoid(x),
            x.clamp(y, y * 2),
        )

    x = torch.tensor([torch.nan, 1, torch.nan, 2, -3], dtype=dtype)
    check(apply, (x, x.roll(2).abs()))


def test_small_arguments_and_tails_keep_their_digits():
    def apply(x):
        near_zero = x.expm1(), x.log1p(), F.elu(x), F.selu(x), F.celu(x, 2.0)
        tails = x.erfc(), F.softplus(x), F.softplus(x, 2, 5), F.logsigmoid(x), F.mish(x)
        return near_zero, tails

    x = torch.cat([torch.logspace(-20, 0.9, 200), torch.linspace(0.3, 0.6, 30), torch.tensor([40])])
    check(apply, (torch.cat([x, -x]),), rtol=2e-5)


def test_logarithms_of_powers_are_whole():
    inputs = (2.0 ** torch.arange(-100, 100), torch.tensor([10.0**n for n in range(-20, 30)]))
    check(lambda x, y: (x.log2(), y.log10()), inputs, atol=0)


def test_pairs_of_special_values():
    names = """eq ne lt le gt ge maximum minimum fmax fmin hypot logaddexp logaddexp2 xlogy isclose
        heaviside logical_and logical_or logical_xor"""

    def apply(x, y):
        signed = with_signs(
            [x.atan2(y), x.pow(y), x.copysign(y.nan_to_num()), x.nextafter(y) * 2.0**99]
        )
        return {name: getattr(torch, name)(x, y) for name in names.split()}, signed

    check(apply, all_pairs(SPECIAL), rtol=1e-5, atol=1e-6)


def test_powers_of_negative_bases():
    exponents = (0, 1, 2, 3, 7, 11, 12, -1, -2, -3, 0.5, -0.5, 1.5, -2.5, INF, -INF, NAN)

    def apply(x):
        return [x**each for each in exponents], [each**x for each in (2, -2, 0, 1, -1, 0.3)]

    check(apply, (SPECIAL,), rtol=1e-5)


def test_fractional_powers_of_a_reduced_value():
    check(
        lambda x: (x**1.5).sum() ** 0.3 + (x ** torch.tensor(1.5)).sum() ** torch.tensor(0.3),
        (torch.rand(5),),
    )


def test_integer_powers_are_exact():
    base, exponent = all_pairs(torch.tensor([-70, -3, -2, -1, 0, 1, 2, 3, 39, 70]))
    check(lambda x, y: (x**y, x**39, 3 ** y.abs(), x.int() ** y.int()), (base, exponent))


@pytest.mark.parametrize("shape", [(), (1,), (5,), (5, 5)])
def test_integer_powers_wrap_as_pytorchs_do(shape):
    base, exponent = torch.randint(-9, 9, shape) | 1, torch.randint(2**62, shape)
    check(lambda x, y: (x**y, (x + 1) ** y, x ** (y >> 41)), (base, exponent))


def divisions(x, y):
    return x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc")


def test_integer_division_is_exact():
    x = torch.tensor([[5950571286963681280], [-(2**62) - 1], [2**53 + 1], [7], [-7], [0]])
    y = torch.tensor([196613, -196613, 2, -2, 1, -1, 2**60 + 1])
    check(lambda x, y: (divisions(x, y), divisions(x, 196613), divisions(x.int(), -3)), (x, y))


def test_float_remainders_are_exact():
    # PyTorch's CPU kernel gives NaN where the quotient overflows, so none does.
    values = torch.cat([SPECIAL, torch.tensor([0.1, -0.3, 1e-20, 16777215, 1e10, -3e17])])
    check(lambda x, y: (x % y, x.fmod(y), x % 2, x.fmod(-4)), all_pairs(values), atol=0)


def test_float_floor_division_is_pythons():
    values = torch.cat([SPECIAL, torch.tensor([0.1, -0.3, 0.9, 1000.1])])
    check(lambda x, y: with_signs([x // y, x // 2]), all_pairs(values), atol=0)


def test_float_floor_division_is_exact_beside_whole_quotients():
    generator = torch.Generator().manual_seed(0)
    powers = torch.randint(-100, 100, (4000,), generator=generator)
    y = torch.randn(4000, generator=generator) * 2.0**powers
    whole = (2 ** (torch.rand(4000, generator=generator) * 20)).round()
    x = torch.stack([(whole * y).nextafter(y * toward) for toward in (INF, 0)] + [whole * y])
    check(lambda x, y: (x // y, -x // y), (x, y), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_exponents_and_neighbours_are_exact(dtype):
    limits = torch.finfo(dtype)
    x = torch.tensor([1, -2, 0.75, -1000, 1 - limits.eps / 2, limits.max, INF], dtype=dtype)
    check(lambda x: (x.frexp(), x.nextafter(x * 2), x.nextafter(-x)), (x,), atol=0)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_bitwise_ops_on_integers(dtype):
    limits = torch.iinfo(dtype)
    x, y = all_pairs(torch.tensor([0, 1, -1, 5, -6, 31, 63, limits.max, limits.min], dtype=dtype))
    check(lambda x, y: (x & y, x | y, x ^ y, ~x, x & 255, x << y, x >> y, x << 3, x >> 2), (x, y))


def test_promotion():
    def apply(whole, flag, half, scalar, byte):
        return (
            (whole / whole.flip(0), whole * 0.5, whole + 2**20, whole + flag, whole > 2.5),
            (flag + flag, flag * flag, flag / 2, flag & True, flag < flag.flip(0), flag.sign()),
            (half * scalar, half + whole, half * 1e-6 * 1e5, half == 0.1, half.add(whole, alpha=3)),
            (whole.clamp(0.5, 3), whole.sigmoid(), whole.sqrt(), whole.relu(), whole.abs()),
            (torch.where(flag, whole, 0.5), whole.masked_fill(flag, 2.7), 1 - whole, whole < 2**40),
            (byte / 255, byte > 7, byte == 0),
        )

    whole, flag = torch.tensor([7, -7, 2], dtype=torch.int32), torch.tensor([True, False, False])
    half, byte = torch.tensor([0.1, 300, -2]).half(), torch.tensor([0, 7, 255], dtype=torch.uint8)
    check(apply, (whole, flag, half, torch.tensor(1.5), byte))


@HALF_PRECISIONS
def test_halves_do_not_overflow_on_the_way(dtype):
    def apply(x, y):
        chosen = torch.where(x > 0, x, y), x.masked_fill(y > 0, torch.finfo(dtype).min)
        return chosen, x.hypot(y), x.addcmul(x, y, value=1e-3), x.lerp(y, 0.25), x / 1e6

    check(apply, (torch.randn(8, dtype=dtype) * 1000, torch.randn(8, dtype=dtype) * 1000))


def test_sizes_as_operands_and_in_factories():
    def apply(x):
        n = x.shape[0]
        ranges = torch.arange(n), torch.arange(n, 0, -2), torch.arange(0.5, n, 0.25)
        filled = torch.full((n, 2), n), x.new_ones(n), torch.full_like(x, -INF), torch.eye(n, 3)
        used = x * n, x / n, x.add(x, alpha=n), x.clamp(max=n), x > n, x.abs() ** n, F.glu(x)
        return ranges, filled, used, torch.linspace(x[0, 0], x[0, 1], 7)

    check(apply, (Input(min=(1, 4), opt=(3, 4), max=(9, 4)),))


def test_integer_linspace_falls_back():
    def space(x):
        return torch.linspace(x[0], x[1], 7, dtype=torch.int64)

    (fallback,) = poros.compile(space, (torch.tensor([1.0, 9.0]),)).report.fallbacks
    assert "float64" in fallback.reason


def test_remainders_build_quickly_where_sizes_start_at_one():
    rows = poros.Input(min=(2, 1), max=(5, 9), names={0: "rows", 1: "columns"})
    check(lambda x, y: (x % y, x[1:] % y[:-1], x[1:].flatten() // y[:-1].T.flatten()), (rows, rows))
