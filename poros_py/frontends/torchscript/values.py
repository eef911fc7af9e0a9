"""TorchScript's values, where Python's own will not do."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from poros_py.errors import PorosError
from poros_py.frontends.stand_ins import SYMBOLIC, Irreconcilable, Size, depends_on_data, same
from poros_py.graph.torch_private import assert_scalar

SCALARS = (int, float, *SYMBOLIC)
UNSET = object()
"""The value of a variable on a path that never reads it."""


class Refusal(PorosError):
    """An op cannot be represented. The interpreter adds the op's name and line."""


@dataclass(eq=False)
class Instance:
    """A module, or an object of a script class."""

    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Number:
    """A 0-d tensor whose value is known, as tracing makes of sizes and of Python's numbers."""

    value: Any
    dtype: torch.dtype | None
    """None for a Python number, which yields to the other operand's dtype."""
    rounded: bool = False
    """Whether the tensor would hold `value` only approximately."""
    pinned: torch.Tensor | None = None
    """The real tensor, once something may write to it."""

    def tensor(self, pin: bool = False) -> torch.Tensor:
        tensor = self.pinned if self.pinned is not None else tensor_of(self.value, self.dtype)
        self.pinned = tensor if pin else self.pinned
        return tensor


@dataclass(frozen=True, eq=False)
class Pile:
    """A list whose length varies, held as one tensor.

    The elements are stacked, or concatenated along `axis` where their sizes on it may differ.
    """

    data: torch.Tensor
    of_scalars: bool = False
    axis: int | None = None
    count: Size = 0
    widest: Size = 0
    copied: tuple[torch.Tensor, ...] = ()
    """Tensors that the list itself would share memory with."""

    def length(self) -> Size:
        return self.data.shape[0] if self.axis is None else self.count

    def element(self, index: Size) -> Any:
        if self.axis is not None:
            raise Refusal("a list whose length and sizes both vary cannot be indexed")
        element = self.data.select(0, index)
        return element.item() if self.of_scalars else element

    def elements(self) -> list[Any]:
        if depends_on_data(self.length()):
            raise Refusal("a list whose length depends on data can only be stacked or concatenated")
        return [self.element(index) for index in range(self.length())]

    def appended(self, element: Any) -> "Pile":
        tensor = tensor_of(element, self.data.dtype) if self.of_scalars else as_tensor(element)
        rank = self.data.dim() - (self.axis is None)
        if (tensor.dim(), tensor.dtype) != (rank, self.data.dtype):
            raise Irreconcilable("a list of varying length holds several ranks or dtypes")
        if self.axis is None:
            if (axis := uneven_axis([self.data.shape[1:], tensor.shape])) is not None:
                return self.concatenated(axis).appended(tensor)
            data = torch.cat([self.data, tensor.unsqueeze(0)])
            return Pile(data, self.of_scalars, copied=(*self.copied, self.data, tensor))
        data = torch.cat([self.data, tensor], self.axis)
        widest = torch.sym_max(self.widest, tensor.shape[self.axis])
        copied = (*self.copied, self.data, tensor)
        return Pile(data, False, self.axis, self.count + 1, widest, copied)

    def concatenated(self, axis: int) -> "Pile":
        if self.axis is None:
            data = self.data.movedim(0, axis).flatten(axis, axis + 1)
            count, widest = self.data.shape[0], self.data.shape[axis + 1]
            return Pile(data, False, axis, count, widest, (*self.copied, self.data))
        return self if axis == self.axis else self.stacked().concatenated(axis)

    def stacked(self) -> "Pile":
        if self.axis is None:
            return self
        even = self.count * self.widest == self.data.shape[self.axis]
        assert_scalar(even, "the tensors of a list must be of one size to be stacked")
        data = self.data.unflatten(self.axis, (self.count, self.widest)).movedim(self.axis, 0)
        return dataclasses.replace(self, data=data, axis=None)


@dataclass(eq=False)
class ScriptList:
    items: list[Any] | Pile
    shared: bool = False
    """Whether another list may be this one, depending on the path taken."""

    def elements(self) -> list[Any]:
        if isinstance(self.items, Pile):
            self.items = self.items.elements()
        return self.items


def uneven_axis(shapes: Sequence[Sequence[Size]]) -> int | None:
    """The one axis on which the shapes may differ, if there is one."""

    def differ(a: Size, b: Size) -> bool:
        return not same(a, b) and (depends_on_data(a) or depends_on_data(b) or bool(a != b))

    by_axis = enumerate(zip(*shapes, strict=True))
    axes = [axis for axis, (first, *rest) in by_axis if any(differ(first, n) for n in rest)]
    if len(axes) > 1:
        raise Irreconcilable("a list of varying length holds sizes that differ on several axes")
    return axes[0] if axes else None


def dtype_of(scalar: Any) -> torch.dtype:
    if isinstance(scalar, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(scalar, Size) else torch.float64


def tensor_of(data: Any, dtype: torch.dtype | None, device: Any = None) -> torch.Tensor:
    """`torch.tensor`, which would fix the value of any symbol."""
    if not isinstance(data, list):
        return torch.full((), data, dtype=dtype or dtype_of(data), device=device)
    if any(isinstance(leaf, SYMBOLIC) for leaf in leaves_of(data)):
        return torch.stack([tensor_of(item, dtype, device) for item in data])
    return torch.tensor(data, dtype=dtype, device=device)


def as_tensor(value: Any) -> Any:
    return value.tensor(pin=True) if isinstance(value, Number) else value


def leaves_of(value: Any) -> Iterator[Any]:
    if isinstance(value, ScriptList):
        yield from leaves_of(value.items)
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves_of(item)
    else:
        yield value.data if isinstance(value, Pile) else value


def from_python(value: Any) -> Any:
    if isinstance(value, list | torch.Size):
        return ScriptList([from_python(item) for item in value])
    if isinstance(value, tuple):
        return tuple(map(from_python, value))
    if isinstance(value, dict):
        return {key: from_python(item) for key, item in value.items()}
    return value


def to_python(value: Any) -> Any:
    if isinstance(value, ScriptList):
        return [to_python(item) for item in value.elements()]
    if isinstance(value, tuple):
        return tuple(map(to_python, value))
    if isinstance(value, dict):
        return {key: to_python(item) for key, item in value.items()}
    return value.tensor() if isinstance(value, Number) else value
