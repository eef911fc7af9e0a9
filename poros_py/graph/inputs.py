"""`Input`: a tensor argument whose shape varies, or an int whose value does."""

import copy
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from poros_py.errors import PorosError
from poros_py.graph.symbols import Range

MAX_ELEMENTS = 2**31 - 1
"""In one tensor of TensorRT's."""


class Input:
    """Stands for a tensor whose shape lies between `min` and `max`; `opt` is the one to tune for.

    `example` gives values of the kind that the model expects, such as token ids, for
    verification; it also sets the defaults of `opt` and `dtype`. `names` maps axes to names, or
    lists a name or None for each axis. Axes that share a name, in any input, are always equal.

    With ints in place of the shapes it stands for an int in that range, and `names` is one name.

    `constant` is an example of integers that every call passes, such as an image's size. They are
    compiled in, so the model may read them in Python, and a call with other values raises. `min`
    and `max` then default to its shape.
    """

    def __init__(
        self,
        *,
        min: Sequence[int] | int | None = None,
        opt: Sequence[int] | int | None = None,
        max: Sequence[int] | int | None = None,
        dtype: torch.dtype | None = None,
        example: torch.Tensor | None = None,
        names: Mapping[int, str] | Sequence[str | None] | str | None = None,
        constant: torch.Tensor | None = None,
    ) -> None:
        self.is_constant = constant is not None
        if constant is not None:
            example = _integers(constant, example)
            min, max = (example.shape if each is None else each for each in (min, max))
        if min is None or max is None:
            raise PorosError("Input: give min and max, or a constant")
        self.values: Range | None = None
        """The range of an int, whose shapes are all ()."""
        if isinstance(min, int) and isinstance(max, int):
            self.values = _values(min, max if opt is None else opt, max)
            if dtype is not None or example is not None:
                raise PorosError(f"{self} is an int, with no dtype or example; or give shapes")
            if names is not None and (not isinstance(names, str) or min < 0):
                raise PorosError(f"{self}: names is {names!r}; give one name, and a min from 0 up")
            self.min = self.opt = self.max = tuple[int, ...]()
            self.dtype, self.names = torch.int64, {} if names is None else {0: names}
            self.example: torch.Tensor | None = None
            return
        if not isinstance(example, torch.Tensor | None):
            raise PorosError(f"Input: example is a {type(example).__name__}; give a torch.Tensor")
        if opt is None:
            opt = max if example is None else example.shape
        self.min, self.opt, self.max = _shape("min", min), _shape("opt", opt), _shape("max", max)
        self.dtype = dtype or (torch.float32 if example is None else example.dtype)
        self.example = example
        self._check_shapes()
        self._check_example()
        self.names = _names({} if names is None else names, len(self.min))

    def _check_shapes(self) -> None:
        if not len(self.min) == len(self.opt) == len(self.max):
            raise PorosError(f"{self}: min, opt and max differ in rank; give each every axis")
        for axis, (low, opt, high) in enumerate(zip(self.min, self.opt, self.max, strict=True)):
            if low > high:
                raise PorosError(f"{self}: min is above max on axis {axis}; swap them")
            if not low <= opt <= high:
                raise PorosError(f"{self}: opt must lie between min and max on axis {axis}")
            if low < 0:
                raise PorosError(f"{self}: axis {axis} starts at {low}; start its range at 0 or 1")
        if math.prod(self.max) > MAX_ELEMENTS:
            raise PorosError(
                f"{self}: max has {math.prod(self.max):,} elements, and TensorRT's limit is "
                f"{MAX_ELEMENTS:,}; give the largest shape that you will call the model with"
            )

    def _check_example(self) -> None:
        if not isinstance(self.dtype, torch.dtype):
            raise PorosError(f"Input: dtype is {self.dtype!r}; give one such as torch.float32")
        example = self.example
        if example is not None and (example.ndim, example.dtype) != (len(self.min), self.dtype):
            raise PorosError(
                f"{self}: the example is {example.dtype} of rank {example.ndim}; "
                "give one of the input's own dtype and rank"
            )
        if example is not None and not example.numel() and 0 not in self.max:
            raise PorosError(f"{self}: the example is empty; give one that has values")

    def __repr__(self) -> str:
        if self.values is not None:
            return "Input(min={}, opt={}, max={})".format(*self.values)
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


def tiled(example: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The example, cut or repeated to the shape, so that its values stay valid."""
    tensor = example.detach()
    for axis, size in enumerate(shape):
        if size != tensor.shape[axis]:
            positions = torch.arange(size, device=tensor.device) % tensor.shape[axis]
            tensor = tensor.index_select(axis, positions)
    return tensor


def _integers(constant: Any, example: Any) -> torch.Tensor:
    if example is not None:
        raise PorosError("Input: a constant is its own example; leave out example=")
    if not isinstance(constant, torch.Tensor) or constant.is_meta:
        raise PorosError(f"Input: constant is {constant!r}; give a torch.Tensor with values")
    if constant.is_floating_point() or constant.is_complex():
        raise PorosError(f"Input: constant is {constant.dtype}; give integers or bools")
    return constant.detach().clone()


def _values(low: int, opt: Any, high: int) -> Range:
    if not isinstance(opt, int) or not low <= opt <= high:
        raise PorosError(f"Input: min, opt and max are {low}, {opt!r}, {high}; give ints in order")
    if high - min(low, 0) > MAX_ELEMENTS:
        raise PorosError(f"Input: an int may take {MAX_ELEMENTS:,} values at most; lower max")
    return Range(low, opt, high)


def _shape(name: str, sizes: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, sizes))
    except TypeError:
        raise PorosError(f"Input: {name} is {sizes!r}; give a shape, such as (1, 3)") from None


def _names(names: Mapping[int, str] | Sequence[str | None], rank: int) -> dict[int, str]:
    if isinstance(names, list | tuple) and len(names) == rank:
        names = {axis: name for axis, name in enumerate(names) if name is not None}
    if not isinstance(names, Mapping) or not all(
        isinstance(axis, int) and isinstance(name, str) for axis, name in names.items()
    ):
        raise PorosError(
            f"Input: names is {names!r}; map axes to names, as in {{0: 'batch'}}, "
            f"or list a name or None for each of the {rank} axes"
        )
    if any(not -rank <= axis < rank for axis in names):
        raise PorosError(f"Input: names={names} has an axis that rank {rank} lacks")
    return {axis % rank: name for axis, name in names.items()}
