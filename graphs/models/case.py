"""A model with a way to make its arguments at any size, and the sizes that the sweep uses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

import poros_py as poros
from poros_py.graph.torch_private import true_float32

Arguments = tuple[Any, ...] | dict[str, Any]


class Size(NamedTuple):
    """`length` counts tokens; a case scales it to frames or samples, or ignores it."""

    batch: int
    length: int


MIN, OPT, MAX = Size(1, 4), Size(2, 8), Size(7, 24)
JUDGED = (Size(3, 13), Size(5, 19), Size(6, 7), Size(1, 11))
"""Beside min, opt, max and the ladder's batches, verification tries a seeded shape and a padded
one. So it misses one of the first three, even where only the batch varies."""
SIZES = f"compiled for {tuple(MIN)} to {tuple(MAX)}, judged at " + ", ".join(
    str(tuple(size)) for size in JUDGED
)
_IMAGE_SIZES = (
    *("grid_thw", "image_grid_thw", "merge_sizes", "image_merge_sizes"),
    *("image_sizes", "spatial_shapes", "target_sizes"),
)


@dataclass
class Case:
    """`arguments(batch, length)` gives new random values, as a tuple or as keywords."""

    model: torch.nn.Module
    arguments: Callable[[int, int], Arguments]
    note: str = ""
    """What a user would give the model that these arguments leave out."""
    device: str = "cpu"

    def at(self, size: Size) -> Arguments:
        return pytree.tree_map_only(
            torch.Tensor, lambda x: x.to(self.device), self.arguments(*size)
        )

    def inputs(self, constants: Sequence[str] = ()) -> Arguments:
        """The arguments, with an `Input` for each tensor whose shape varies or that is constant."""
        corners: Any = list(map(self.at, (MIN, OPT, MAX)))
        inputs = pytree.tree_map(_input, *corners)
        for name in constants:
            inputs[name] = _input(*(each[name] for each in corners), is_constant=True)
        return inputs

    def image_sizes(self) -> list[str]:
        """The arguments that hold the size of each image, which is the same in every call."""
        arguments = self.at(MIN)
        return [x for x in arguments if x in _IMAGE_SIZES] if isinstance(arguments, dict) else []


def call(model: Callable[..., Any], arguments: Arguments) -> Any:
    """The model's result, on a copy of the arguments, since some models write to theirs."""
    arguments = pytree.tree_map_only(torch.Tensor, torch.clone, arguments)
    with torch.no_grad(), true_float32():
        return model(**arguments) if isinstance(arguments, dict) else model(*arguments)


def _input(least: Any, usual: Any, most: Any, is_constant: bool = False) -> Any:
    if not isinstance(usual, torch.Tensor) or (least.shape == most.shape and not is_constant):
        return usual
    axes = zip(least.shape, most.shape, strict=True)
    names = [None if low == high else _axis_name(low, high) for low, high in axes]
    values = {"constant" if is_constant else "example": most}
    return poros.Input(min=least.shape, opt=usual.shape, max=most.shape, names=names, **values)


def _axis_name(low: int, high: int) -> str:
    """Axes with the same range come from the same size."""
    known = dict(zip(zip(MIN, MAX, strict=True), Size._fields, strict=True))
    return known.get((low, high), f"length_{low}_to_{high}")


def padding_mask(batch: int, length: int) -> torch.Tensor:
    """Ones, with none to two zeros at the end of each row."""
    return (torch.arange(length) < length - torch.arange(batch)[:, None] % 3).long()
