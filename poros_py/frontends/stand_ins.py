"""Symbolic values that stand for what enters and leaves a block of control flow."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from poros_py.errors import PorosError
from poros_py.graph.torch_private import ValueRanges, shape_env

Size = int | torch.SymInt
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Irreconcilable(PorosError):
    """Two paths through a model give values that no one graph value can stand for."""


def depends_on_data(value: object) -> bool:
    return isinstance(value, SYMBOLIC) and bool(free_unbacked_symbols(value))


def kind_of(value: object) -> str:
    """What must be the same on every path. Sizes and values may differ."""
    if isinstance(value, torch.Tensor):
        return f"a {value.dim()}-D {value.dtype} tensor"
    if isinstance(value, bool | torch.SymBool):
        return "a bool"
    return "an int" if isinstance(value, Size) else "a float"


def require_same_kind(first: object, second: object) -> None:
    if kind_of(first) != kind_of(second):
        raise Irreconcilable(
            f"a value is {kind_of(first)} on one path and {kind_of(second)} on another"
        )


def expression(value: Any) -> Any:
    return value.node.expr if isinstance(value, SYMBOLIC) else value


def same(first: Any, second: Any) -> bool:
    """Whether two values are known to be one, without adding a guard."""
    if isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor):
        return first is second
    return first is second or bool(expression(first) == expression(second))


def range_of(size: Size) -> ValueRanges[Any]:
    if isinstance(size, int):
        return ValueRanges(size, size)
    return shape_env().bound_sympy(expression(size))


def narrow(size: Size, bounds: ValueRanges[Any]) -> None:
    if isinstance(size, torch.SymInt) and expression(size).is_Symbol:
        shape_env().constrain_symbol_range(expression(size), bounds.lower, bounds.upper)


def unknown_size(bounds: ValueRanges[Any]) -> torch.SymInt:
    size: torch.SymInt = shape_env().create_unbacked_symint()
    narrow(size, bounds)
    return size


def unknown_like(scalar: Any) -> Any:
    if isinstance(scalar, bool | torch.SymBool):
        return shape_env().create_unbacked_symbool()
    if isinstance(scalar, Size):
        return unknown_size(range_of(scalar))
    return shape_env().create_unbacked_symfloat()


def with_sizes(tensor: torch.Tensor, sizes: Sequence[Size]) -> torch.Tensor:
    return torch.empty(sizes, dtype=tensor.dtype, device=tensor.device)


def blank(example: Any) -> Any:
    """Something like `example`, for a path on which the value is never read."""
    if isinstance(example, torch.Tensor):
        return with_sizes(example, [0 if depends_on_data(n) else n for n in example.shape])
    return {"a bool": False, "an int": 0, "a float": 0.0}[kind_of(example)]


class Scope:
    """Gives a block its own symbols for whatever depends on data.

    What a block learns of them holds only where it runs: `if len(x) > 0: x.max()` must not
    teach the rest of the model that `x` is never empty.
    """

    def __init__(self) -> None:
        self._inner: dict[Any, Any] = {}

    def inward(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if any(map(depends_on_data, (*value.shape, *value.stride()))):
                return with_sizes(value, [self.inward(size) for size in value.shape])
            return torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device=value.device
            )
        if not depends_on_data(value):
            return value
        if expression(value) not in self._inner:
            self._inner[expression(value)] = (unknown_like(value), value)
        return self._inner[expression(value)][0]

    def outward(self, scalar: Any) -> Any | None:
        """A scalar of the block as the code around it knows it, or None where it does not."""
        if not depends_on_data(scalar):
            return scalar
        return next((outer for inner, outer in self._inner.values() if same(inner, scalar)), None)
