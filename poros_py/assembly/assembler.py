"""From a captured graph to a route, around whatever TensorRT fails to build."""

import bisect
import dataclasses
import logging
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from poros_py.assembly.scheduling import Scheduler
from poros_py.errors import BuildError, Unsupported
from poros_py.graph.metadata import Place, annotate, key_of, place_of, reason_of
from poros_py.graph.origin import origin_of
from poros_py.graph.types import all_nodes, copy_graph, type_of
from poros_py.graph.variant import Variant
from poros_py.lowering.affine import fold_affine
from poros_py.lowering.legalizer import Legalizer
from poros_py.lowering.partition import Part
from poros_py.lowering.precision import apply_precision
from poros_py.lowering.rewrites import (
    AFTER_PRECISION,
    BARRIERS,
    BEFORE_PRECISION,
    apply_rewrites,
)
from poros_py.lowering.rewrites.matching import Rewriter
from poros_py.network.translation import translate
from poros_py.options import Options
from poros_py.report import EngineSummary, Fallback
from poros_py.runtime.engine import Engine, Site
from poros_py.runtime.route import Route

MAX_BUILD_FAILURES = 16
"""After this many, a part that still fails goes to PyTorch whole."""

log = logging.getLogger("poros_py")


@dataclass(frozen=True)
class Overrides:
    """Reasons, by a captured node's key, to keep it in PyTorch or in float32."""

    in_torch: Mapping[int, str] = field(default_factory=dict)
    in_float32: Mapping[int, str] = field(default_factory=dict)
    skipped_rewrites: frozenset[str] = frozenset()

    def with_torch(self, keys: Sequence[int] | Set[int], reason: str) -> "Overrides":
        return dataclasses.replace(self, in_torch={**dict.fromkeys(keys, reason), **self.in_torch})

    def with_float32(self, reasons: Mapping[int, str]) -> "Overrides":
        return dataclasses.replace(self, in_float32={**reasons, **self.in_float32})


@dataclass(frozen=True)
class Assembly:
    route: Route
    graph: Graph
    """The lowered graph."""
    overrides: Overrides
    engines: list[EngineSummary]
    rewrites: list[str]

    @property
    def fallbacks(self) -> list[Fallback]:
        nodes = (node for node in all_nodes(self.graph) if place_of(node) is Place.TORCH)
        return [explained(node, reason_of(node)) for node in nodes]


def explained(node: Node, reason: str) -> Fallback:
    return Fallback(str(node.target), reason, origin_of(node).location)


class _PartFails(Exception):
    def __init__(self, part: Part, reason: str) -> None:
        self.part = part
        self.reason = reason


class Assembler:
    """`states` holds the buffers that the model writes to, which its variants share."""

    def __init__(
        self, variant: Variant, options: Options, states: dict[int, torch.Tensor], site: Site
    ) -> None:
        self._site = site
        self.variant = variant
        self.options = options
        self.states = states
        self.nodes = list(all_nodes(variant.graph))
        """The captured nodes. A node's key is its position here."""
        for key, node in enumerate(self.nodes):
            annotate(node, key=key)

    def assemble(self, overrides: Overrides) -> Assembly:
        failures = 0
        while True:
            try:
                return self._assemble(overrides)
            except _PartFails as failure:
                failures += 1
                keys = {key_of(node) for node in failure.part.nodes}
                reason = failure.reason
                if failures < MAX_BUILD_FAILURES:
                    keys, reason = self._culprits(failure)
                overrides = overrides.with_torch(keys, reason)

    def _assemble(self, overrides: Overrides) -> Assembly:
        graph, rewrites = self._lower(overrides)
        scheduler = Scheduler(self.options, self.states, self._build)
        route = scheduler.route(graph, self.variant)
        return Assembly(route, graph, overrides, scheduler.summaries, rewrites)

    def _lower(self, overrides: Overrides) -> tuple[Graph, list[str]]:
        """Also gives the rewrites that were made."""
        log.debug("Converting ops")
        graph, ranges = copy_graph(self.variant.graph), self.variant.ranges
        precision, skipped = self.options.precision, overrides.skipped_rewrites
        legalizer = Legalizer(ranges, overrides.in_torch, self.options.torch_ops)
        legalizer.run(graph)
        blocks = [node.meta["block"] for node in all_nodes(graph) if "block" in node.meta]
        rewriter, made = Rewriter(legalizer, self.options.exact_float32), []
        for block in [*blocks, graph]:
            made += apply_rewrites(block, BEFORE_PRECISION, rewriter, skipped)
            fold_affine(block, precision)
            apply_precision(block, precision, ranges, overrides.in_float32)
            made += apply_rewrites(block, AFTER_PRECISION, rewriter, skipped)
            apply_rewrites(block, BARRIERS, rewriter)
        return graph, list(dict.fromkeys(made))

    def _build(self, part: Part) -> Engine:
        log.debug("Building an engine of %d ops", len(part.nodes))
        options = self.options
        try:
            net = translate(part.nodes, part.outputs, self.variant.ranges, options.exact_float32)
            return Engine(net, self._site)
        except (BuildError, Unsupported) as error:
            raise _PartFails(part, str(error)) from error

    def _culprits(self, failure: _PartFails) -> tuple[set[int], str]:
        """The op that ends the shortest start of the part that fails, and its like."""
        nodes = failure.part.nodes
        # A cut never parts an op's several results from it.
        ends = [end for end in range(1, len(nodes) + 1) if _is_whole(nodes[end - 1])]
        reasons = {ends[-1]: failure.reason}

        def fails(end: int) -> bool:
            start = set(nodes[:end])
            chosen = [node for node in nodes if node in start or _is_result_of(node, start)]
            try:
                self._build(Part(chosen, is_engine=True))
            except _PartFails as again:
                reasons[end] = again.reason
            return end in reasons

        end = ends[bisect.bisect_left(ends, True, hi=len(ends) - 1, key=fails)]
        alike = [node for node in nodes if _outline(node) == _outline(nodes[end - 1])]
        return {key_of(node) for node in alike}, reasons[end]


def _is_whole(node: Node) -> bool:
    return not any(isinstance(type_of(operand), list) for operand in node.all_input_nodes)


def _is_result_of(node: Node, nodes: set[Node]) -> bool:
    return not _is_whole(node) and node.args[0] in nodes


def _outline(node: Node) -> str:
    return repr((node.target, torch.fx.node.map_arg((node.args, node.kwargs), type_of)))
