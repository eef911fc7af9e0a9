"""`Input`: a tensor argument whose shape varies."""

import copy
import operator
from collections.abc import Mapping, Sequence

import torch

from poros_py.errors import PorosError


class Input:
    """Stands for a tensor whose shape lies between `min` and `max`; `opt` is the one to tune for.

    `example` gives values of the kind that the model expects, such as token ids, for
    verification; it also sets the defaults of `opt` and `dtype`. `names` maps axes to names, and
    axes that share a name, in any input, are always equal in size.
    """

    def __init__(
        self,
        *,
        min: Sequence[int],
        opt: Sequence[int] | None = None,
        max: Sequence[int],
        dtype: torch.dtype | None = None,
        example: torch.Tensor | None = None,
        names: Mapping[int, str] | None = None,
    ) -> None:
        if opt is None:
            opt = max if example is None else example.shape
        self.min, self.opt, self.max = _shape("min", min), _shape("opt", opt), _shape("max", max)
        self.dtype = dtype or (torch.float32 if example is None else example.dtype)
        self.example = example
        self._check_shapes()
        self._check_example()
        rank = len(self.min)
        if any(not -rank <= axis < rank for axis in names or {}):
            raise PorosError(f"Input: names={names} has an axis that rank {rank} lacks")
        self.names = {axis % rank: name for axis, name in (names or {}).items()}

    def _check_shapes(self) -> None:
        if not len(self.min) == len(self.opt) == len(self.max):
            raise PorosError(f"{self}: min, opt and max differ in rank; give each every axis")
        for axis, (low, opt, high) in enumerate(zip(self.min, self.opt, self.max, strict=True)):
            if low > high:
                raise PorosError(f"{self}: min is above max on axis {axis}; swap them")
            if not low <= opt <= high:
                raise PorosError(f"{self}: opt must lie between min and max on axis {axis}")
            if low < 0 or low == 0 < high:
                raise PorosError(f"{self}: axis {axis} starts at {low}; start its range at 1")

    def _check_example(self) -> None:
        if not isinstance(self.dtype, torch.dtype):
            raise PorosError(f"Input: dtype is {self.dtype!r}; give one such as torch.float32")
        example = self.example
        if example is not None and (example.ndim, example.dtype) != (len(self.min), self.dtype):
            raise PorosError(
                f"{self}: the example is {example.dtype} of rank {example.ndim}; "
                "give one of the input's own dtype and rank"
            )

    def __repr__(self) -> str:
        return f"Input(min={self.min}, opt={self.opt}, max={self.max}, dtype={self.dtype})"


def example_of(given: torch.Tensor | Input) -> torch.Tensor | None:
    return given.example if isinstance(given, Input) else given


def on_host(given: torch.Tensor | Input) -> torch.Tensor | Input:
    """A copy that holds no memory of a GPU, and that later writes do not reach."""
    if isinstance(given, torch.Tensor):
        return given if given.is_meta else given.detach().to("cpu", copy=True)
    kept = copy.copy(given)
    kept.example = None if given.example is None else example_of(on_host(given.example))
    return kept


def _shape(name: str, sizes: Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, sizes))
    except TypeError:
        raise PorosError(f"Input: {name} is {sizes!r}; give a shape, such as (1, 3)") from None
