"""A lowered graph variant as plain data: what saving, the report and the runtime all read."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from poros_py.conversions import Conversion, Refusal
from poros_py.errors import BuildError
from poros_py.graph.bounded import run_bounded
from poros_py.graph.origin import origin_of
from poros_py.graph.symbols import Sizes
from poros_py.graph.types import TensorType
from poros_py.network.records import NetworkRecord
from poros_py.network.weight_parts import WeightParts
from poros_py.overrides import Overrides
from poros_py.report import Fallback


@dataclass(frozen=True)
class Value:
    """Stands in a step's arguments for the input or result of this name."""

    name: str


@dataclass(frozen=True, eq=False)
class Weight:
    """Stands in a step's arguments for a tensor of the model. The model writes to state."""

    value: torch.Tensor
    is_state: bool


@dataclass
class Step:
    """A call of an engine or of a PyTorch op. A branch or a loop takes blocks as arguments."""

    op: Any
    """The op, or an engine's index."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[str, ...]
    """An engine has one for each output; any other step has one."""
    without_tf32: bool = False
    frees: list[str] = field(default_factory=list)
    """The values that no later step reads."""


@dataclass
class Block:
    """Steps in the order that they run in."""

    inputs: tuple[str, ...]
    steps: list[Step]
    outputs: Any

    def __post_init__(self) -> None:
        needed = set(_names(self.outputs))
        for step in reversed(self.steps):
            touched = {*_names((step.args, step.kwargs)), *step.results}
            step.frees = sorted(touched - needed)
            needed |= touched

    def weights(self) -> Iterator[Weight]:
        """The weights that it and its inner blocks read or write.

        Those of ops that only stand in for an engine are left out, as most calls need none.
        """
        given = ((x.args[0], x.args[2]) if x.op is run_bounded else x.args for x in self.steps)
        for leaf in _leaves([self.outputs, *given, *(step.kwargs for step in self.steps)]):
            if type(leaf) is Block:
                yield from leaf.weights()
            elif type(leaf) is Weight:
                yield leaf


class EngineSpec(NamedTuple):
    """What one engine takes, does and gives."""

    ops: tuple[str, ...]
    keys: tuple[int, ...]
    """Of the captured nodes that it computes, in its own order."""
    inputs: dict[str, TensorType]
    """By TensorRT's names. The last ones stand for `carried`."""
    outputs: dict[str, TensorType]
    carried: tuple[sympy.Symbol, ...]
    """Sizes that no operand has. Each is handed over as the length of an extra input."""
    opt_shapes: tuple[tuple[int, ...], ...]
    is_dynamic: bool
    layers: int
    chain_cuts: tuple[int, ...]
    """The keys before which to cut it if it stalls. With any, its kernels may stall too."""
    bound: dict[str, WeightParts]
    """Further inputs, which are computed once when it is loaded."""
    pinned: tuple[Sizes, ...] = ()
    """Each has an optimization profile of its own. The profile of the whole range comes last."""
    warm: tuple[Sizes, ...] = ()
    """Each gets specialized kernels within the range's profile."""
    batch: sympy.Symbol | None = None
    """The size whose rows it is proved to treat independently."""
    most: int = 0
    """The largest batch, where that depends on data. Its rungs are then the powers of two."""
    uses_range: bool = True
    """Whether any call can miss the pinned profiles."""

    @property
    def symbols(self) -> set[sympy.Symbol]:
        types = (*self.inputs.values(), *self.outputs.values())
        return {symbol for each in types for symbol in each.symbols}

    def shapes_at(self, sizes: Sizes) -> tuple[tuple[int, ...], ...]:
        return tuple(each.shape_at(sizes) for each in self.inputs.values())

    def rung_for(self, sizes: Sizes) -> Sizes | None:
        """The rung that serves a call: its own sizes, or those with a batch up to twice its."""
        batch, best = self.batch, None
        if self.most:
            return {**sizes, batch: min(1 << (sizes[batch] - 1).bit_length(), self.most)}
        for rung in self.pinned:
            if all(size == sizes[symbol] for symbol, size in rung.items() if symbol != batch):
                if batch is None:
                    return rung
                if sizes[batch] <= rung[batch] <= (best[batch] if best else 2 * sizes[batch]):
                    best = rung
        return best


@dataclass(frozen=True)
class Program:
    """A lowered graph variant. It holds no TensorRT object, GPU memory or callback."""

    block: Block
    engines: list[EngineSpec]
    overrides: Overrides
    written_inputs: tuple[int, ...]
    borrowed_outputs: tuple[int, ...]
    """Results that no engine made, which may be, or be views of, the model's weights."""
    fallbacks: list[Fallback]
    rewrites: list[str]
    conversions: list[Conversion]
    refusals: list[Refusal]
    networks: list[NetworkRecord] = field(default_factory=list)
    """One for each engine, until its plan is loaded. A saved program has none."""
    graph: Graph = field(default_factory=Graph)
    """The lowered graph, for the tools that look inside. A saved program's is empty."""
    rungs: tuple[Sizes, ...] = ()
    """The sizes of its batch ladder."""
    why_no_ladder: str = ""

    def sole_step(self) -> Step | None:
        """The step, where one engine makes all of the results from the inputs alone."""
        steps, outputs = self.block.steps, self.block.outputs
        if len(steps) != 1 or type((step := steps[0]).op) is not int:
            return None
        is_plain = all(type(each) is Value for each in (*step.args, *outputs))
        return step if is_plain and all(each.name in step.results for each in outputs) else None


class Plan(NamedTuple):
    """TensorRT's serialised engine, and the kernels that an earlier load compiled for it."""

    data: Any
    """Bytes, or a mapped file."""
    key: str
    kernels: bytes | None
    kernels_key: str
    is_new: bool
    """Whether it was just built, and not found in a file or the cache."""


class Failure(BuildError):
    """An engine that cannot be made, with the keys of its captured nodes."""

    def __init__(
        self, keys: tuple[int, ...], reason: str, network: NetworkRecord | None = None
    ) -> None:
        super().__init__(reason)
        self.keys = keys
        self.network = network


class Stall(Failure):
    """A build that ran past its limit of time or memory. `cuts` are likely to cure that."""

    cuts: tuple[int, ...] = ()


def explained(node: Node, reason: str) -> Fallback:
    """The node's op and source line with the reason, as a line of the report."""
    return Fallback(str(node.target), reason, origin_of(node).location)


def _names(arguments: Any) -> list[str]:
    return [leaf.name for leaf in _leaves(arguments) if type(leaf) is Value]


def _leaves(arguments: Any) -> list[Any]:
    leaves: list[Any] = []
    map_aggregate(arguments, leaves.append)
    return leaves
