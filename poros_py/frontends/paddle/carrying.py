"""How Paddle values enter and leave a traced block, which takes only tensors and sizes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from poros_py.frontends.paddle.arrays import Layout, Listed, Packed
from poros_py.frontends.paddle.program import OMITTED
from poros_py.frontends.paddle.values import Known, Ratio, Stacked, as_tensors, is_number

T = TypeVar("T")


class Captured:
    """Outer values as the flat operands of a block, whose graph cannot reach outside itself."""

    def __init__(self, ids: Sequence[int], scope: dict[int, Any]) -> None:
        self.values = {OMITTED: None} | {value: scope[value] for value in ids}
        self.operands: list[Any] = []
        for value in self.values.values():
            _replaced(value, self.operands.append)

    def scope(self, operands: Sequence[Any]) -> dict[int, Any]:
        inner = iter(operands)
        return {key: _replaced(v, lambda _: next(inner)) for key, v in self.values.items()}


def _replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    """`value` with each tensor and symbolic size in it replaced, in a fixed order."""
    match value:
        case list():
            return [_replaced(item, replace) for item in value]
        case Known():
            return Known.of(_replaced(value.items, replace), value.array.shape, value.dtype)
        case Ratio():
            return Ratio(*_replaced([value.numerator, value.denominator], replace))
        case Stacked():
            return Stacked(_replaced(value.parts, replace))
        case Listed():
            return Listed(tuple(_replaced(list(value.items), replace)))
        case Packed():
            data, sizes = _replaced([value.data, value.sizes], replace)
            return Packed(data, sizes, value.axis)
    return value if value is None or is_number(value) else replace(value)


class _Widened(Exception):
    """A block gave more than was assumed of its values, and must be traced again."""


class Carrier:
    """Turns the values that blocks give into tensors, two places for each, and back.

    The shape of an array's elements, or of a variable that a loop sets first, is known only once
    a block has been traced. So `settle` traces until no block shows anything new.
    """

    def __init__(self, device: torch.device, start: Sequence[Any] = ()) -> None:
        self._device = device
        self._unset = {index for index, value in enumerate(start) if value is None}
        self._arrays: set[int] = set()
        self._layouts: dict[int, Layout] = {}
        self._learn(start)

    def settle(self, trace: Callable[[], T]) -> T:
        while True:
            try:
                return trace()
            except _Widened:
                continue

    def flatten(self, values: Sequence[Any]) -> tuple[Any, ...]:
        if self._learn(values):
            raise _Widened
        return tuple(x for index, value in enumerate(values) for x in self._tensors(index, value))

    def unflatten(self, tensors: Sequence[Any]) -> list[Any]:
        values = list(tensors[::2])
        for index in self._arrays:
            layout = self._layouts.get(index)
            values[index] = (
                Packed(values[index], tensors[2 * index + 1], layout.ragged_axis or 0)
                if layout
                else Listed()
            )
        return values

    def _tensors(self, index: int, value: Any) -> tuple[Any, Any]:
        layout = self._layouts.get(index)
        if index in self._arrays:
            packed = layout and (value or Listed()).packed(layout, self._device)
            return (packed.data, packed.sizes) if packed else (None, None)
        if value is None and layout:
            shape = [0 if size is None else size for size in layout.shape]
            return torch.zeros(shape, dtype=layout.dtype, device=self._device), None
        if isinstance(value, list):
            raise TypeError("a list of tensors cannot leave a loop or a branch")
        return as_tensors(value, self._device), None

    def _learn(self, values: Sequence[Any]) -> bool:
        """Says whether the values showed anything new."""
        before = self._summary()
        for index, value in enumerate(values):
            if isinstance(value, Listed | Packed):
                self._arrays.add(index)
                if layout := value.layout(self._device):
                    self._layouts[index] = self._layouts.get(index, layout).join(layout)
            elif index in self._unset and value is not None and index not in self._layouts:
                self._layouts[index] = Layout.of(as_tensors(value, self._device))
        return self._summary() != before

    def _summary(self) -> tuple[set[int], dict[int, list[bool]]]:
        ragged = {i: [size is None for size in each.shape] for i, each in self._layouts.items()}
        return set(self._arrays), ragged
