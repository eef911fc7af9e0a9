"""Inputs to compare a compiled model with its source on."""

import math
import os
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from poros_py.errors import PorosError
from poros_py.graph.guards import all_hold, probe_points
from poros_py.graph.inputs import Input, example_of, tiled
from poros_py.graph.signature import Signature
from poros_py.graph.symbols import Sizes, corner
from poros_py.graph.types import TensorType
from poros_py.graph.variant import Variant

aten = torch.ops.aten

SEED = 0
_COPIES = 16
"""The memory that a comparison in float64 may take, over that of the inputs."""
_MOVE_VALUES = {
    *(aten.alias, aten.clone, aten.contiguous, aten.flatten, aten.permute, aten.reshape),
    *(aten.slice, aten.squeeze, aten.transpose, aten.unsqueeze),
}
_TAKE_ANY_VALUES = {
    *(aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution, aten.linear, aten.matmul),
    *(aten.add, aten.batch_norm, aten.gru, aten.layer_norm, aten.lstm, aten.relu, aten.tanh),
}


def sizes_to_try(variant: Variant) -> list[Sizes]:
    """The min, opt and max sizes that the graph serves."""
    served = served_sizes(variant)
    chosen = [*served[:1], corner(variant.ranges, "opt"), *served[-1:]]
    return list({tuple(sizes.values()): sizes for sizes in chosen if sizes in served}.values())


def seeded_sizes(variant: Variant) -> Sizes | None:
    """One more shape that the graph serves, if there is any: a small one, unlike the three."""
    tried = sizes_to_try(variant)
    others = [sizes for sizes in served_sizes(variant) if sizes not in tried]

    def new_sizes(sizes: Sizes) -> int:
        return sum(all(size != each[symbol] for each in tried) for symbol, size in sizes.items())

    most = max(map(new_sizes, others), default=0)
    unlike = [sizes for sizes in others if new_sizes(sizes) == most]
    return random.Random(SEED).choice(unlike[: len(unlike) // 4 + 1]) if unlike else None


def served_sizes(variant: Variant) -> list[Sizes]:
    """Sizes that the graph serves, from small to large."""
    points = probe_points(variant.ranges, variant.guards)
    served = [sizes for sizes in points if all_hold(variant.guards, sizes)]
    return sorted(served, key=lambda sizes: math.prod(sizes.values()))


def sample_inputs(
    signature: Signature, given: Sequence[Any], sizes: Sizes, seed: int = SEED
) -> list[torch.Tensor]:
    """A tensor for each input: the user's example in `given` at these sizes, or a random one."""
    _refuse_too_large(list(signature.inputs.values()), sizes)
    generator = torch.Generator().manual_seed(seed)
    samples = []
    for type, spec in zip(signature.inputs.values(), given, strict=True):
        example = example_of(spec)
        shape = type.shape_at(sizes)
        if example is None or example.is_meta:
            samples.append(_random(type.dtype, shape, generator))
        else:
            samples.append(tiled(example, shape))
    return samples


def other_inputs(
    signature: Signature, given: Sequence[Any], variant: Variant, sizes: Sizes
) -> list[torch.Tensor]:
    """Samples with other values than `sample_inputs` gives, where those are sure to be valid."""
    samples = sample_inputs(signature, given, sizes, SEED + 1)
    generator = torch.Generator().manual_seed(SEED + 1)
    inputs = variant.graph.find_nodes(op="placeholder")
    for position, (spec, node) in enumerate(zip(given, inputs, strict=True)):
        is_constant = isinstance(spec, Input) and spec.is_constant
        if (example := example_of(spec)) is not None and not (example.is_meta or is_constant):
            samples[position] = _varied(samples[position], position, _consumers(node), generator)
    return samples


def _varied(
    example: torch.Tensor, position: int, consumers: set[Any], generator: torch.Generator
) -> torch.Tensor:
    """The example with other values, if it can have any.

    An example may be an index, a mask or sorted, and an invalid one can stop a GPU for good.
    """
    if not example.numel():
        return example
    if example.dtype == torch.bool:
        if example.ndim and example.shape[-1] > 2 and (example.all() or not example.any()):
            return torch.cat([example[..., :-1], ~example[..., -1:]], -1)  # As padding would be.
        return example
    if not example.is_floating_point() or example.element_size() == 1:
        is_text = consumers == {aten.embedding} and example.ndim
        return example.roll(1, -1) if is_text else example
    if not example.equal(example.round()):
        return example / (4 if position % 2 else 2)  # It keeps signs and order, and makes no ties.
    if consumers and consumers <= _TAKE_ANY_VALUES:
        return _random(example.dtype, example.shape, generator).to(example.device)
    return example


def _consumers(node: Node) -> set[Any]:
    """The ops that take the node's values, looking through those that only move them."""
    found: set[Any] = set()
    for user in node.users:
        op = getattr(user.target, "overloadpacket", user.target)
        found |= _consumers(user) if op in _MOVE_VALUES else {op}
    return found


def _refuse_too_large(types: Sequence[TensorType], sizes: Sizes) -> None:
    needed = sum(math.prod(each.shape_at(sizes)) * each.dtype.itemsize for each in types)
    if needed * _COPIES > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        shapes = ", ".join(str(TensorType(each.dtype, each.shape_at(sizes))) for each in types)
        raise PorosError(
            f"inputs of ({shapes}) take {needed / 1e9:.1f} GB, and comparing results needs several "
            "times that, which is more than this machine has; lower max, or pass verify=False"
        )


def describe(tensors: Sequence[torch.Tensor]) -> str:
    return ", ".join(str(TensorType(tensor.dtype, tuple(tensor.shape))) for tensor in tensors)


def _random(dtype: torch.dtype, shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype)
    # 0 and 1 are valid both as a mask and as indices; bytes are pixels.
    high = 256 if dtype == torch.uint8 else 2
    return torch.randint(high, tuple(shape), generator=generator, device="cpu").to(dtype)
