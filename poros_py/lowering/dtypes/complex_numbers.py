"""complex64 as a real and an imaginary part. What has no rule here goes by its decomposition."""

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from poros_py.errors import Unsupported
from poros_py.graph.torch_private import OpOverload, pytree
from poros_py.graph.types import type_of
from poros_py.lowering.decomposing import Definition
from poros_py.lowering.dtypes.ops import CASTS, DATA, MOVES, WRITES, call_with, dtypes_of, name_of
from poros_py.network.registry import Function

DTYPES = (torch.complex64,)

_LINEAR = MOVES | WRITES | {"add", "sub", "rsub", "neg", "sum", "mean", "cumsum", "trace"}
"""They act on the real and on the imaginary parts alike."""
_RULES: dict[str, Definition] = {}


class Parts(NamedTuple):
    """Tensors or numbers. A real operand has no imaginary part."""

    real: Any
    imag: Any

    @staticmethod
    def of(z: Any) -> "Parts":
        if isinstance(z, Tensor) and z.is_complex():
            pairs = torch.view_as_real(z)
            return Parts(pairs.select(-1, 0), pairs.select(-1, 1))
        if isinstance(z, complex):
            return Parts(z.real, z.imag)
        return Parts(z.float() if isinstance(z, Tensor) else z, None)

    @staticmethod
    def both(z: Any) -> "Parts":
        """With 0 for the imaginary part of a real operand."""
        real, imag = Parts.of(z)
        if imag is None:
            imag = torch.zeros_like(real) if isinstance(real, Tensor) else 0.0
        return Parts(real, imag)


def emulation_of(node: Node) -> Definition | None:
    name = name_of(node.target)
    if dtypes_of(node) & {torch.complex128, torch.complex32}:
        return None
    if name in CASTS:
        return _cast_to(type_of(node).dtype)
    return _on_each_part(node.target) if name in _LINEAR else _RULES.get(name)


def _rule(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _RULES.update(dict.fromkeys(names, function))
        return function

    return register


@_rule("complex")
def joined(real: Tensor, imag: Tensor) -> Tensor:
    if real.ndim != imag.ndim or str(real.shape) != str(imag.shape):  # This asks nothing of sizes.
        real, imag = torch.broadcast_tensors(real, imag)
    return torch.view_as_complex(torch.stack([real, imag], -1))


@functools.cache
def _on_each_part(op: OpOverload) -> Definition:
    def part(index: int, argument: str, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return value.to_real()
        if argument in DATA and value is not None:
            return pytree.tree_map(lambda z: Parts.both(z)[index], value)
        if isinstance(value, complex):
            raise Unsupported(f"{argument} is a complex number")
        return value

    def on_each_part(*args: Any, **kwargs: Any) -> Any:
        parts = (call_with(op, args, kwargs, functools.partial(part, index)) for index in (0, 1))
        results = pytree.tree_map(joined, *parts)
        # A complex operand may give only the shape of a real result, as in `x.expand_as(z)`.
        is_complex = pytree.tree_leaves(op(*args, **kwargs))[0].is_complex()
        return results if is_complex else pytree.tree_map(real, results)

    return on_each_part


@functools.cache
def _cast_to(dtype: torch.dtype) -> Definition:
    def cast_of_parts(z: Tensor, *_: Any, **__: Any) -> Tensor:
        a, b = Parts.both(z)
        if dtype == torch.bool:
            return (a != 0) | (b != 0)  # type: ignore[no-any-return]
        return joined(a, b) if dtype.is_complex else a.to(dtype, copy=True)

    return cast_of_parts


@_rule("real")
def real(z: Tensor) -> Any:
    return Parts.of(z).real.clone()


@_rule("imag")
def imag(z: Tensor) -> Any:
    return Parts.of(z).imag.clone()


@_rule("ones_like", "new_ones")
def ones(z: Tensor, size: Any = None, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.full(z.shape if size is None else size, 1, dtype=dtype or z.dtype)


@_rule("conj", "_conj", "conj_physical", "_conj_physical")
def conjugate(z: Tensor) -> Tensor:
    a, b = Parts.of(z)
    return joined(a, -b)


@_rule("mH", "adjoint", "matrix_H")
def adjoint(z: Tensor) -> Tensor:
    return conjugate(z.transpose(-2, -1) if z.ndim else z)


@_rule("polar")
def polar(magnitude: Tensor, phase: Tensor) -> Tensor:
    return joined(magnitude * phase.cos(), magnitude * phase.sin())


@_rule("abs")
def magnitude(z: Tensor) -> Tensor:
    return torch.hypot(*Parts.of(z))


@_rule("angle")
def angle(z: Tensor) -> Tensor:
    a, b = Parts.of(z)
    return torch.atan2(b, a)


@_rule("sgn")
def direction(z: Tensor) -> Tensor:
    size = magnitude(z)
    return joined(*(torch.where(size == 0, 0.0, part / size) for part in Parts.of(z)))


@_rule("mul")
def multiply(x: Any, y: Any) -> Tensor:
    (a, b), (c, d) = Parts.of(x), Parts.of(y)
    if b is None or d is None:
        return joined(a * c, a * d if b is None else b * c)
    return joined(a * c - b * d, a * d + b * c)


@_rule("div", "true_divide")
def divide(x: Any, y: Any, *, rounding_mode: None = None) -> Tensor:
    """Smith's division, which squares neither part of the divisor and so does not overflow."""
    (a, b), (c, d) = Parts.both(x), Parts.of(y)
    if d is None:
        return joined(a / c, b / c)
    c, d = (part if isinstance(part, Tensor) else torch.full((), part) for part in (c, d))
    is_wide = c.abs() >= d.abs()
    large, small = torch.where(is_wide, c, d), torch.where(is_wide, d, c)
    ratio = torch.where(large == 0, 0.0, small / large)
    scale = torch.where(large == 0, 0.0, large + small * ratio)
    u, v = torch.where(is_wide, 1.0, ratio), torch.where(is_wide, ratio, 1.0)
    return joined((a * u + b * v) / scale, (b * u - a * v) / scale)


@_rule("reciprocal")
def reciprocal(z: Tensor) -> Tensor:
    return divide(1.0, z)


@_rule("exp")
def exp(z: Tensor) -> Tensor:
    a, b = Parts.of(z)
    size = a.exp()
    return joined(size * b.cos(), torch.where(b == 0, b, size * b.sin()))


@_rule("log")
def log(z: Tensor) -> Tensor:
    return joined(magnitude(z).log(), angle(z))


@_rule("sqrt")
def sqrt(z: Tensor) -> Tensor:
    a, b = Parts.of(z)
    larger = (magnitude(z) / 2 + a.abs() / 2).sqrt()
    smaller = torch.where(larger == 0, 0.0, b.abs() / (2 * larger))
    return joined(
        torch.where(a >= 0, larger, smaller), torch.where(a >= 0, smaller, larger).copysign(b)
    )


@_rule("pow")
def power(z: Any, exponent: Any) -> Any:
    if not isinstance(exponent, int | float):
        return NotImplemented
    if exponent in (1, 2, 3):
        return functools.reduce(multiply, [z] * int(exponent)).clone()
    return polar(magnitude(z) ** exponent, angle(z) * exponent)


@_rule("eq")
def equal(x: Tensor, y: Any) -> Any:
    (a, b), (c, d) = Parts.both(x), Parts.both(y)
    return (a == c) & (b == d)


@_rule("ne")
def unequal(x: Tensor, y: Any) -> Any:
    return ~equal(x, y)


@_rule("isnan")
def isnan(z: Tensor) -> Tensor:
    return torch.view_as_real(z).isnan().any(-1)


@_rule("isinf")
def isinf(z: Tensor) -> Tensor:
    return torch.view_as_real(z).isinf().any(-1)


@_rule("linalg_vector_norm")
def vector_norm(z: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Any:
    return torch.linalg.vector_norm(magnitude(z), *args)


@_rule("matmul", "mm", "bmm", "mv", "dot")
def matmul(x: Tensor, y: Tensor) -> Tensor:
    """One real matmul of twice the depth and width, which avoids SHARED_MATMUL_OPERAND."""
    (a, b), (c, d) = Parts.of(x), Parts.of(y if y.ndim > 1 else y.unsqueeze(-1))
    blocks = torch.cat([torch.cat([c, d], -1), torch.cat([-d, c], -1)], -2)
    product = (torch.cat([a, b], -1) @ blocks).unflatten(-1, (2, c.shape[-1]))
    z = joined(product.select(-2, 0), product.select(-2, 1))
    return z if y.ndim > 1 else z.squeeze(-1)


@_rule("einsum")
def einsum(equation: str, operands: Sequence[Tensor], **_: Any) -> Any:
    """The products of all parts, as one einsum with a further axis for each operand."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        once = sorted(each for each in given if each.isalpha() and given.count(each) == 1)
        result = "..." * ("..." in given) + "".join(once)
    spare = [each for each in string.ascii_letters if each not in equation][: len(operands)]
    terms = ",".join(term + axis for term, axis in zip(given.split(","), spare, strict=True))
    pairs = [torch.stack(list(Parts.both(z)), -1) for z in operands]
    products = torch.einsum(f"{terms}->{result}{''.join(spare)}", *pairs)
    for _index in spare[1:]:
        (ac, ad), (bc, bd) = (row.unbind(-1) for row in products.unbind(-2))
        products = torch.stack([ac - bd, ad + bc], -1)
    return torch.view_as_complex(products)
