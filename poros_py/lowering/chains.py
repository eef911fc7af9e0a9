"""Finds chains of light layers in which TensorRT's time is exponential (BUILDER_IS_EXPONENTIAL).

It computes a value anew for each use, so its time follows the number of paths through the chain.
That is only a guess, so it decides where to cut an engine that has stalled, not whether to.
"""

import itertools
from collections import ChainMap
from collections.abc import Iterable, Mapping

from poros_py.network.records import HEAVY_LAYERS, Layer

SAFE_PATHS = 200
"""A chain with this many compiles in about a second, and one with 8,000 not in minutes."""

_Paths = tuple[int, int]
"""The position of the last matmul or convolution before a tensor, and the paths from there."""


def chain_cuts(layers: list[Layer], keys: Mapping[str, int]) -> tuple[int, ...]:
    """The keys of the nodes before which to cut, so that each piece has few paths.

    `keys` are by the names that the layers' metadata holds.
    """
    cuts: list[int] = []
    known: dict[str, _Paths] = {}
    for key, numbered in itertools.groupby(enumerate(layers), lambda x: keys.get(x[1].metadata)):
        found = _paths(group := list(numbered), known)
        if key is not None and known and any(n > SAFE_PATHS for _, n in found.values()):
            cuts.append(key)
            known, found = {}, _paths(group, {})
        known |= found
    return tuple(dict.fromkeys(cuts))


def _paths(layers: Iterable[tuple[int, Layer]], known: dict[str, _Paths]) -> dict[str, _Paths]:
    found: dict[str, _Paths] = {}
    either = ChainMap(found, known)
    for position, layer in layers:
        operands = [either.get(name, (-1, 1)) for name in layer.inputs if name]
        if layer.type in HEAVY_LAYERS:
            paths = position, 1
        elif layer.type == "SHAPE" or not operands:
            paths = -2, 0
        else:
            last = max(start for start, _ in operands)
            counts = [count for start, count in operands if start == last]
            paths = last, max(counts) if layer.type == "CONCATENATION" else sum(counts)
        found |= dict.fromkeys(layer.outputs, paths)
    return found
