from math import inf, nan

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from poros_py.network.binding import TRT_DTYPES, trt

ORDINARY = [-3.25, -1.0, -0.4, 0.0, 0.3, 0.75, 1.0, 2.5]
EXTREME = [nan, inf, -inf, -0.0]
VALUES = pytest.mark.parametrize("values", [ORDINARY, EXTREME], ids=["ordinary", "extreme"])
ALPHA, BETA = 0.25, 1.5
ACTIVATIONS = {
    "RELU": F.relu,
    "SIGMOID": F.sigmoid,
    "TANH": F.tanh,
    "LEAKY_RELU": lambda x: F.leaky_relu(x, ALPHA),
    "ELU": lambda x: F.elu(x, ALPHA),
    "SELU": lambda x: BETA * F.elu(x, ALPHA),
    "SOFTSIGN": F.softsign,
    "SOFTPLUS": lambda x: ALPHA * F.softplus(BETA * x),
    "CLIP": lambda x: F.hardtanh(x.nan_to_num(ALPHA), ALPHA, BETA),
    "HARD_SIGMOID": lambda x: F.hardtanh(ALPHA * x + BETA, 0, 1),
    "SCALED_TANH": lambda x: ALPHA * F.tanh(BETA * x),
    "THRESHOLDED_RELU": lambda x: x.masked_fill(~(x > ALPHA), 0),
    "GELU_ERF": lambda x: x * torch.special.ndtr(x),
    "GELU_TANH": lambda x: F.gelu(x.double(), approximate="tanh").float(),
}
NUMPY_UNARY = {
    **{op: op.lower() for op in ("EXP", "LOG", "SQRT", "ABS", "CEIL", "FLOOR", "ISINF", "ISNAN")},
    **{op: op.lower() for op in ("SIN", "COS", "TAN", "SINH", "COSH")},
    **{f"A{op}": f"arc{op.lower()}" for op in ("SIN", "COS", "TAN", "SINH", "COSH", "TANH")},
    "RECIP": "reciprocal",
    "NEG": "negative",
    "ROUND": "rint",
}
NUMPY_BINARY = {
    "SUM": np.add,
    "SUB": np.subtract,
    "PROD": np.multiply,
    "MAX": lambda a, b: np.where(np.isnan(b), a, np.maximum(a, b)),
    "MIN": lambda a, b: np.where(np.isnan(b), a, np.minimum(a, b)),
    "EQUAL": np.equal,
    "GREATER": np.greater,
    "LESS": np.less,
}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def unary(rig, op, x):
    return rig.add("unary", x, getattr(trt.UnaryOperation, op))


def cast(rig, x, dtype):
    return rig.add("cast", x, TRT_DTYPES[dtype])


@VALUES
def test_activations_and_unary_operations(rig, values):
    x = torch.tensor(values)
    fed = rig.input(x)
    for name, kind in trt.ActivationType.__members__.items():
        result = rig.add("activation", fed, kind, alpha=ALPHA, beta=BETA)
        rig.expect(name, result, ACTIVATIONS[name](x))
    for op, function in NUMPY_UNARY.items():
        rig.expect(op, unary(rig, op, fed), getattr(np, function)(x.numpy()))
    rig.expect("ERF", unary(rig, "ERF", fed), 1 - x.erfc())
    rig.expect("SIGN", unary(rig, "SIGN", fed), np.sign(x.numpy()))
    slope = torch.tensor([0.1])
    rig.expect("prelu", rig.add("parametric_relu", fed, rig.input(slope)), F.prelu(x, slope))
    rig.check()


@VALUES
def test_float_elementwise(rig, values):
    a, b = torch.tensor([*values, 2.0])[:, None], torch.tensor([*values, -2.0])[None]
    left, right = rig.input(a), rig.input(b)
    for op, function in {**NUMPY_BINARY, "DIV": np.divide, "POW": np.power}.items():
        rig.expect(op, rig.binary(op, left, right), function(a.numpy(), b.numpy()))
    rig.check()


def test_rounding(rig):
    ties = rig.input([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 0.49999997, 8388609.0])
    rig.expect("ties", unary(rig, "ROUND", ties), [-2.0, -2, 0, 0, 2, 2, 0, 8388609], 0)
    # The floor of the rounded quotient: Python's 1 // 0.1 is 9.
    a, b = rig.input([7.0, -7, 1, 6, 1, -1, 21]), rig.input([2.0, 2, 0.1, -3, 0, inf, 7])
    rig.expect("FLOOR_DIV", rig.binary("FLOOR_DIV", a, b), [3.0, -4, 10, -2, inf, 0, 3], 0)
    large = rig.input([-100.0, 80, 100])
    softplus = rig.add("activation", large, trt.ActivationType.SOFTPLUS, alpha=1, beta=1)
    rig.expect("softplus does not overflow", softplus, [0.0, 80, 100])
    rig.check()


def test_integers_and_booleans(rig):
    a, b = [2**53 + 1, -(2**60) - 3, 7, -7, 2**53 + 1], [3, 7, -2, 2, 2]
    left, right = rig.input(a), rig.input(b)
    for op, function in {**NUMPY_BINARY, "FLOOR_DIV": np.floor_divide}.items():
        rig.expect(op, rig.binary(op, left, right), function(a, b))
    truncated = [(2**53 + 1) // 3, -((2**60 + 3) // 7), -3, -3, 2**52]
    rig.expect("DIV", rig.binary("DIV", left, right), truncated)
    neighbours = rig.input([value - 1 for value in a])
    rig.expect("EQUAL neighbours", rig.binary("EQUAL", left, neighbours), [False] * 5)
    rig.expect("MAX neighbours", rig.binary("MAX", neighbours, left), a)
    for op, function in {"ABS": np.abs, "SIGN": np.sign, "NEG": np.negative}.items():
        rig.expect(op, unary(rig, op, left), function(a))
    p, q = np.array([True, True, False, False, True]), np.array([True, False, True, False, False])
    first, second = rig.input(p), rig.input(q)
    for op, expected in {"AND": p & q, "OR": p | q, "XOR": p ^ q}.items():
        rig.expect(op, rig.binary(op, first, second), expected)
    rig.expect("NOT", unary(rig, "NOT", first), ~p)
    rig.expect("select", rig.add("select", first, left, right), np.where(p, a, b))
    rig.check()


def test_integer_power_is_computed_in_float32(rig):
    bases, exponents = [2, -3, 0, 3], [10, 3, 0, 19]
    for dtype in (torch.int32, torch.int64):
        fed = [rig.input(torch.tensor(values, dtype=dtype)) for values in (bases, exponents)]
        result = rig.binary("POW", *fed)
        rig.expect(str(dtype), cast(rig, result, torch.float32), [1024.0, -27, 1, 3**19], 1e-6)
        is_exact = rig.binary("EQUAL", result, rig.input(torch.tensor([3**19], dtype=dtype)))
        rig.expect(f"{dtype} is exact", is_exact, [False] * 4)
    rig.check()


def test_casts(rig):
    x = rig.input([-2.7, -0.5, -0.0, 0.9, 2.5, 3.5])
    for dtype in (torch.int32, torch.int64):
        expected = torch.tensor([-2, 0, 0, 0, 2, 3], dtype=dtype)
        rig.expect(f"truncated to {dtype}", cast(rig, x, dtype), expected)
    wild = rig.input([nan, inf, -inf, 3e9, -3e9, 0.0, 1e-30])
    low, high = -(2**31), 2**31 - 1
    saturated = torch.tensor([0, high, low, high, low, 0, 0], dtype=torch.int32)
    rig.expect("saturated int32", cast(rig, wild, torch.int32), saturated)
    infinite = cast(rig, rig.input([inf, -inf]), torch.int64)
    rig.expect("saturated int64", infinite, [2**63 - 1, -(2**63)])
    rig.expect("float to bool", cast(rig, wild, torch.bool), [True] * 5 + [False, True])
    flags = cast(rig, rig.input([0, 2**32, -1, 256]), torch.bool)
    rig.expect("int to bool and on", cast(rig, flags, torch.float32), [0.0, 1, 1, 1])
    fine = torch.tensor([1.00390625, 1.01171875, 3.14159, 70000.0, 1e-30, 3e38])
    for dtype in (torch.float16, torch.bfloat16):
        fed = rig.input(fine)
        back = cast(rig, cast(rig, fed, dtype), torch.float32)
        rounded = fine.to(dtype).float()
        rig.expect(f"through {dtype}", rig.add("identity", back), rounded, 0)
        rig.expect(f"lost in {dtype}", rig.binary("SUB", fed, back), fine - rounded, 0)
    rig.check()


def test_sixteen_bit_floats(rig):
    for dtype in (torch.float16, torch.bfloat16):
        x, w = torch.tensor([0.1, -2.3, 300]).to(dtype), torch.tensor([3.3, 0.7, 300]).to(dtype)
        fed = rig.input(x)
        rig.expect(f"{dtype} product", rig.binary("PROD", fed, rig.constant(w)), x * w, 0)
        rig.expect(f"{dtype} exp", unary(rig, "EXP", fed), x.exp())
        rig.expect(f"{dtype} less", rig.binary("LESS", fed, rig.input(w)), x < w)
    rig.check()


def test_scale(rig):
    x = torch.rand(2, 3, 2, 2) + 0.5
    fed = rig.input(x)
    for mode, shape in {"UNIFORM": (1,), "CHANNEL": (3, 1, 1), "ELEMENTWISE": (3, 2, 2)}.items():
        shift, scale, power = torch.rand(3, *shape) + 0.5
        held = map(rig.weights, (shift, scale, power))
        result = rig.add("scale_nd", fed, getattr(trt.ScaleMode, mode), *held, 1)
        rig.expect(mode, result, (x * scale + shift) ** power)
    rig.check()
