"""Runs a lowered graph in PyTorch with the casts that its engines have, so that nothing is built.

Each op computes in float32 and rounds its result, as an engine does that accumulates in float32 and
fuses nothing. What an engine gets wrong beyond that is the fault of TensorRT or of a converter.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from poros_py.graph.metadata import Place, annotate, block_of, key_of, place_of
from poros_py.graph.torch_private import pytree
from poros_py.graph.types import HALF_DTYPES, all_nodes, copy_graph, tensor_types, type_of
from poros_py.graph.variant import Variant
from poros_py.lowering import lowered_graph
from poros_py.lowering.precision import apply_precision, is_cast, multiplies, resolved
from poros_py.lowering.rewrites import AFTER_PRECISION
from poros_py.lowering.scheduling import program_of
from poros_py.options import Options
from poros_py.overrides import Overrides
from poros_py.runtime.executable import Executable
from poros_py.simulator.layers.common import tf32
from poros_py.verification.trial import Trial

Op = Callable[..., Any]


class Casts(NamedTuple):
    """Where some overrides have the float32 graph round its values."""

    narrowed: set[Node]
    """The ops that work in fp16 or bf16."""
    operands: set[tuple[Node, Node]]
    """Each operand that an op takes in fp16 or bf16, with that op."""
    in_tf32: set[Node]


class Emulator:
    """One variant under any overrides that leave the same ops to PyTorch as `overrides` does."""

    def __init__(self, variant: Variant, options: Options, overrides: Overrides) -> None:
        self._variant, self._options = variant, options
        unrounded = dataclasses.replace(
            overrides,
            in_float32=dict.fromkeys(map(key_of, all_nodes(variant.graph)), ""),
            skipped_rewrites=overrides.skipped_rewrites | {x.__name__ for x in AFTER_PRECISION},
        )
        self._graph = lowered_graph(variant, options, unrounded)[0]
        self.nodes = list(all_nodes(self._graph))
        self.ops = [node for node in self.nodes if place_of(node) is Place.ENGINE]
        """The ops of the engines, in the model's own dtypes."""
        self._states: dict[int, torch.Tensor] = {}
        self._last: tuple[Overrides, Casts, Executable] | None = None

    def casts(self, overrides: Overrides) -> Casts:
        return self._under(overrides)[0]

    def result(self, overrides: Overrides, trial: Trial) -> Any:
        """What the trial would observe of engines that were built under the overrides."""
        return trial.emulated(self._under(overrides)[1], self._states.values())

    def unrounded(self, trial: Trial, wrap: Callable[[Node], Op]) -> Any:
        """The result with no casts, where `wrap` gives what to call in place of each op."""
        self._last = None  # Its weights make room.
        graph, copies = self._copy()
        executable = self._executable(graph, {copies[node]: wrap(node) for node in self.ops})
        return trial.emulated(executable, self._states.values())

    def _under(self, overrides: Overrides) -> tuple[Casts, Executable]:
        if self._last is None or self._last[0] != overrides:
            self._last = None
            self._last = overrides, *self._rounded(overrides)
        return self._last[1:]

    def _rounded(self, overrides: Overrides) -> tuple[Casts, Executable]:
        (graph, copies), options = self._copy(), resolved(self._options, overrides)
        for block in [*filter(None, map(block_of, all_nodes(graph))), graph]:
            apply_precision(block, options.precision, self._variant.ranges, overrides.in_float32)
        casts = Casts(set(), set(), set())
        for node in self.ops:
            copy, key = copies[node], key_of(node)
            for old, new in zip(node.all_input_nodes, copy.all_input_nodes, strict=False):
                if _is_narrowed(old, new):
                    casts.operands.add((old, node))
                    casts.narrowed.add(node)
            is_exact = options.exact_float32 or key in overrides.in_float32
            if (
                multiplies(node)
                and not _has_half(copy)
                and (key in overrides.in_tf32 or not is_exact)
            ):
                casts.in_tf32.add(node)
        in_tf32 = {copies[node] for node in casts.in_tf32}
        ops = {
            node: functools.partial(_rounding, node.target, type_of(node), node in in_tf32)
            for node in all_nodes(graph)
            if place_of(node) is Place.ENGINE and node.target is not operator.getitem
            if node in in_tf32 or any(map(_has_half, node.all_input_nodes))
        }
        return casts, self._executable(graph, ops)

    def _copy(self) -> tuple[Graph, dict[Node, Node]]:
        graph = copy_graph(self._graph)
        return graph, dict(zip(all_nodes(self._graph), all_nodes(graph), strict=True))

    def _executable(self, graph: Graph, ops: Mapping[Node, Op]) -> Executable:
        return _without_engines(graph, ops, self._variant, self._options, self._states)


class InPyTorch:
    """The captured graph in its own dtypes. `wrap` may give what to call in place of an op."""

    def __init__(
        self, variant: Variant, options: Options, wrap: Callable[[Node], Op | None]
    ) -> None:
        captured = Overrides().with_torch(map(key_of, all_nodes(variant.graph)), "")
        graph = lowered_graph(variant, options, captured)[0]
        ops = {node: op for node in all_nodes(graph) if (op := wrap(node))}
        self.keys = sorted(set(map(key_of, ops)))
        """Those of the wrapped ops."""
        self._states: dict[int, torch.Tensor] = {}
        self._executable = _without_engines(graph, ops, variant, options, self._states)
        self.device = self._executable.device

    def result(self, trial: Trial) -> Any:
        return trial.emulated(self._executable, self._states.values())


def _without_engines(
    graph: Graph,
    ops: Mapping[Node, Op],
    variant: Variant,
    options: Options,
    states: dict[int, torch.Tensor],
) -> Executable:
    """A lowered graph for PyTorch to run, with `ops` called in place of their nodes' own."""
    # An index that rounding puts out of range would stop a GPU for good.
    device = torch.device("cpu") if any(map(_truncates, all_nodes(graph))) else options.device
    for node in all_nodes(graph):
        if place_of(node) is Place.ENGINE or node in ops:
            node.target = ops.get(node, node.target)
            annotate(node, place=Place.HOST)
    program = program_of(graph, variant.ranges, options, Overrides(), [])
    return Executable(program, (), variant, device, states)


def _rounding(op: Any, types: Any, in_tf32: bool, /, *args: Any, **kwargs: Any) -> Any:
    def taken(x: torch.Tensor) -> torch.Tensor:
        if x.dtype in HALF_DTYPES:
            return x.float()
        return tf32(x) if in_tf32 and x.ndim > 1 else x

    def given(x: Any, type: Any) -> Any:
        return x.to(type.dtype) if isinstance(x, torch.Tensor) and type is not None else x

    args, kwargs = pytree.tree_map_only(torch.Tensor, taken, (args, kwargs))
    results = op(*args, **kwargs)
    return list(map(given, results, types)) if isinstance(types, list) else given(results, types)


def _has_half(node: Node) -> bool:
    return any(each.dtype in HALF_DTYPES for each in tensor_types(node))


def _is_narrowed(old: Node, new: Node) -> bool:
    return _has_half(new) and not _has_half(old)


def _truncates(node: Node) -> bool:
    """Whether it casts floats to integers."""
    if not is_cast(node) or type_of(node).dtype not in (torch.int32, torch.int64):
        return False
    return any(x.dtype.is_floating_point for y in node.all_input_nodes for x in tensor_types(y))
