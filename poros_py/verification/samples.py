"""Inputs to compare a compiled model with its source on."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from poros_py.graph.guards import all_hold, probe_points
from poros_py.graph.inputs import example_of
from poros_py.graph.signature import Signature
from poros_py.graph.symbols import Sizes, corner
from poros_py.graph.types import TensorType
from poros_py.graph.variant import Variant


def sizes_to_try(variant: Variant) -> list[Sizes]:
    """The min, opt and max sizes that the graph serves."""
    served = [sizes for sizes in probe_points(variant.ranges) if all_hold(variant.guards, sizes)]
    served.sort(key=lambda sizes: math.prod(sizes.values()))
    chosen = [*served[:1], corner(variant.ranges, "opt"), *served[-1:]]
    return list({tuple(sizes.values()): sizes for sizes in chosen if sizes in served}.values())


def sample_inputs(signature: Signature, given: Sequence[Any], sizes: Sizes) -> list[torch.Tensor]:
    """`given` has the user's tensor or `Input` for each input."""
    generator = torch.Generator().manual_seed(0)
    samples = []
    for type, spec in zip(signature.inputs.values(), given, strict=True):
        example = example_of(spec)
        shape = type.shape_at(sizes)
        if example is None or example.is_meta:
            samples.append(_random(type.dtype, shape, generator))
        else:
            samples.append(_tiled(example, shape))
    return samples


def describe(tensors: Sequence[torch.Tensor]) -> str:
    return ", ".join(str(TensorType(tensor.dtype, tuple(tensor.shape))) for tensor in tensors)


def _random(dtype: torch.dtype, shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype)
    # 0 and 1 are valid both as a mask and as indices; bytes are pixels.
    high = 256 if dtype == torch.uint8 else 2
    return torch.randint(high, tuple(shape), generator=generator, device="cpu").to(dtype)


def _tiled(example: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The example, cut or repeated to the shape, so that its values stay valid."""
    tensor = example.detach()
    for axis, size in enumerate(shape):
        if size != tensor.shape[axis]:
            positions = torch.arange(size, device=tensor.device) % tensor.shape[axis]
            tensor = tensor.index_select(axis, positions)
    return tensor
