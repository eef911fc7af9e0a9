"""A catalogue of broken converters. Each is right on its `benign` call, or never gets to run.

None is registered until a test does so.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import poros_py as poros
from poros_py.network import Activation, Network, Size, Tensor, Unary, Unsupported

aten = torch.ops.aten


@torch.library.custom_op("broken::rms", mutates_args=())
def _rms(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


@torch.library.custom_op("broken::centre", mutates_args=())
def _centre(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x - x.mean(dim, keepdim=True)


_rms.register_fake(lambda x, weight, eps: torch.empty_like(x))
_centre.register_fake(lambda x, dim: torch.empty_like(x))
RMS, CENTRE = torch.ops.broken.rms.default, torch.ops.broken.centre.default

_SEED = torch.Generator().manual_seed(0)
X, Y = torch.randn(2, 2, 3, 4, generator=_SEED)
WEIGHT = torch.randn(4, generator=_SEED)
ROWS = poros.Input(min=(1, 3, 4), max=(2, 3, 4))


@dataclass(frozen=True)
class Broken:
    converter: Callable[..., Any]
    op: Any
    """What it is registered for."""
    args: tuple[Any, ...]
    """A call that shows the bug. Tensors and `Input`s are inputs, and parameters are weights."""
    message: str
    """A pattern that the failure must hold, beside the converter's name."""
    benign: tuple[Any, ...] | None
    """A call that hides the bug."""
    group: str
    """The hard cases that find the bug, starting from the benign call."""
    called: Any
    """What the model calls."""


CATALOGUE: list[Broken] = []


def broken(
    op: Any,
    args: tuple[Any, ...],
    message: str = "differs",
    benign: tuple[Any, ...] | None = None,
    group: str = "",
    called: Any = None,
) -> Callable[[Any], Any]:
    def add(function: Any) -> Any:
        CATALOGUE.append(Broken(function, op, args, message, benign, group, called or op))
        return function

    return add


# These crash. PyTorch can decompose `mish`, which would hide that.


@broken(aten.mish.default, (X,), "ZeroDivisionError")
def divides_by_zero(net: Network, x: Tensor) -> Any:
    return 1 / 0


@broken(aten.mish.default, (X,), "returns None")
def forgets_to_return(net: Network, x: Tensor) -> None:
    x.tanh()


@broken(aten.mish.default, (X,), r"returns Tensor\(torch.float32, \[24\]\), where PyTorch gives")
def returns_another_shape(net: Network, x: Tensor) -> Tensor:
    return x.flatten()


@broken(aten.mish.default, (X,), "missing 1 required positional argument")
def takes_too_much(net: Network, x: Tensor, beta: float) -> Tensor:
    return x * beta


@broken(aten.mish.default, (X,), "NameError")
def has_a_bad_annotation(net: Network, x: "Tenzor") -> Tensor:  # noqa: F821
    return x


@broken(aten.aminmax.default, (X,), "returns 1 of the op's 2 results")
def returns_one_of_two(net: Network, x: Tensor, **_: Any) -> Tensor:
    return x.amin()


@broken(aten.mish.default, (X,), "KeyError")
def crashes_on_the_real_network(net: Network, x: Tensor) -> Tensor:
    return {False: x * x.exp().log1p().tanh()}[net.exact_float32]  # It is off in a trial.


@broken(CENTRE, (torch.tensor(2.0), 0), "IndexError", (X, 1), "ranks")
def crashes_on_0d(net: Network, x: Tensor, dim: int) -> Tensor:
    return x.float() - x.float().sum(dim, keepdim=True) / x.shape[dim]


# These are never called, or make nothing.


@broken(aten.xlogy.Scalar_Other, (X, Y), "graph holds aten.xlogy.Tensor", called=torch.xlogy)
def is_on_another_overload(net: Network, x: Tensor, y: float) -> Tensor:
    return x * math.log(y)


@broken(aten._softmax.default, (X, 1), "graph holds aten.softmax.int", called=torch.softmax)
def is_on_an_inner_op(net: Network, x: Tensor, dim: int, *_: Any) -> Tensor:
    return x.softmax(dim)


@broken(aten.relu_.default, (X,), "writes in place", called=lambda x: (x + 1).relu_())
def is_on_an_in_place_op(net: Network, x: Tensor) -> Tensor:
    return x.relu()


@broken(aten.mish.default, (X,), "at compile time", called=lambda x: x + aten.mish(WEIGHT))
def gets_only_constants(net: Network, x: Tensor) -> Tensor:
    return x


@broken(aten.mish.default, (X,), r"declined aten.mish.default \(not today\); .*took its place")
def always_declines(net: Network, x: Tensor) -> Tensor:
    raise Unsupported("not today")


@broken(aten.leaky_relu.default, (X, 0.2), "does not take negative_slope=0.2")
def lacks_a_parameter(net: Network, x: Tensor) -> Tensor:
    return net.activation(x, Activation.LEAKY_RELU, alpha=0.01)


@broken(aten.abs.default, (X.abs(),), "returns an operand as it is")
def does_nothing(net: Network, x: Tensor) -> Tensor:
    return x


# These are wrong, and only sometimes.


@broken(CENTRE, (X, -1), benign=(X, 1), group="axes")
def wrong_for_negative_axes(net: Network, x: Tensor, dim: int) -> Tensor:
    return x.float() - x.float().mean(abs(dim), keepdim=True)


@broken(CENTRE, (X[:, :1], 1), benign=(X, 1), group="size 1")
def wrong_at_size_1(net: Network, x: Tensor, dim: int) -> Tensor:
    count = x.shape[dim].at_least(2) if x.ndim else 1
    return x.float() - x.float().sum(dim, keepdim=True) / count


@broken(CENTRE, (ROWS, 0), benign=(X, 0), group="dynamic shapes")
def wrong_for_dynamic_shapes(net: Network, x: Tensor, dim: int) -> Tensor:
    count = x.shape[dim] if x.ndim else Size(1)
    return x.float() - x.float().sum(dim, keepdim=True) / count.max


@broken(RMS, ((X * 300).half(), WEIGHT.half(), 1e-5), benign=(X, WEIGHT, 1e-5), group="dtypes")
def wrong_in_fp16(net: Network, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if not x.dtype.is_floating_point:
        raise Unsupported("it takes floats")
    squares = x.square().clamp(max=torch.finfo(x.dtype).max)  # They do not fit in float16.
    return x.float() * (squares.float().mean(-1, keepdim=True) + eps).rsqrt() * weight


@broken(RMS, (X / 1000, WEIGHT, 1e-5), benign=(X, WEIGHT, 1e-5), group="values")
def has_eps_outside_the_root(net: Network, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide / (wide.square().mean(-1, keepdim=True).sqrt() + eps) * weight).to(x.dtype)


@broken(RMS, (X, torch.nn.Parameter(WEIGHT), 0.0), benign=(X, WEIGHT, 0.0), group="operands")
def wrong_for_a_constant(net: Network, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    scale = weight if weight.value is None else weight.value.abs()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * scale).to(x.dtype)


@broken(aten.relu.default, (X.where(X > 0, math.nan),), "NaN", (X,), "values")
def loses_nan(net: Network, x: Tensor) -> Tensor:
    return net.where(x > 0, x, 0)


@broken(aten.mish.default, (X * 100,), "infinite|NaN", (X,), "values")
def overflows(net: Network, x: Tensor) -> Tensor:
    square = (x.float().exp() + 1).square()
    return x * (square - 1) / (square + 1)


@broken(aten.leaky_relu.default, (X, 0.2), benign=(X,), group="arguments")
def ignores_an_argument(net: Network, x: Tensor, negative_slope: float) -> Tensor:
    return net.where(x > 0, x, x * 0.01)


@broken(aten.floor_divide.default, ((X * 9).long(), 2), benign=(X, 2), group="dtypes")
def truncates_integers(net: Network, x: Tensor, y: Tensor) -> Tensor:
    quotient = x.float() / y
    return (quotient.floor() if x.dtype.is_floating_point else quotient).to(net.result.dtype)


@broken(aten.neg.default, (X,), r"(?s)differs.*UNARY.*ABS")
def wrong_in_a_raw_layer(net: Network, x: Tensor) -> Tensor:
    return net.wrap(net.raw.add_unary(x.raw, Unary.ABS))


@broken(aten.sin.default, (X,), "a part of aten.sinc", called=torch.sinc)
def wrong_inside_a_decomposition(net: Network, x: Tensor) -> Tensor:
    return x.cos()
