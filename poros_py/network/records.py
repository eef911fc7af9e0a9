"""A TensorRT network as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from poros_py.errors import PorosError
from poros_py.network.weight_parts import WeightParts

Shape = tuple[int, ...]
DYNAMIC = -1
HEAVY_LAYERS = ("CONVOLUTION", "DECONVOLUTION", "MATRIX_MULTIPLY")


@dataclass(frozen=True, eq=False)
class Layer:
    """One layer. Its type, parameters and their enum values carry TensorRT's names."""

    name: str
    metadata: str
    type: str
    parameters: dict[str, Any]
    inputs: tuple[str | None, ...]  # None is an optional slot left empty.
    input_shapes: tuple[Shape | None, ...]
    outputs: tuple[str, ...]
    shapes: tuple[Shape, ...]
    dtypes: tuple[torch.dtype, ...]
    weights: dict[str, torch.Tensor] = field(repr=False)

    def __getitem__(self, parameter: str) -> Any:
        return self.parameters[parameter]

    def error(self, cause: str) -> PorosError:
        origin = f", from {' '.join(self.metadata.split())}" if self.metadata else ""
        return PorosError(f"simulated layer {self.name!r} ({self.type}{origin}): {cause}")


@dataclass(frozen=True)
class Input:
    """One input of the network."""

    name: str
    shape: Shape
    dtype: torch.dtype
    dimension_names: tuple[str | None, ...]


@dataclass(frozen=True, eq=False)
class NetworkRecord:
    """A whole network, from which the builder makes a plan and the simulator its results."""

    inputs: list[Input]
    layers: list[Layer]
    outputs: tuple[str, ...]
    profile: dict[str, tuple[list[int], list[int], list[int]]]
    """The min, opt and max shape of each input."""
    exact_float32: bool
    bound: dict[str, WeightParts] = field(default_factory=dict)
    """The inputs that are weights, by their names. The profile leaves them out."""
    is_complete: bool = True
    """Whether every setting was read. Those of a plugin cannot be."""
    why_not_simulated: str = ""
    native: Any = None
    """The `Network` itself, only where a worker cannot make it again from the records."""
    pinned: tuple[tuple[Shape, ...], ...] = ()
    """For each further optimization profile, the one shape of each input."""


def mismatch(value: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> str | None:
    """How a value departs from what TensorRT declares for it, if it does."""
    if (
        value.dtype == dtype
        and value.ndim == len(shape)
        and all(size in (DYNAMIC, found) for size, found in zip(shape, value.shape, strict=True))
    ):
        return None
    return f"{value.dtype} {list(value.shape)} where TensorRT declares {dtype} {list(shape)}"
