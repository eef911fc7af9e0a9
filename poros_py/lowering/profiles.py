"""Gives a program's engines the optimization profiles that its overrides ask for."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import sympy
from torch.fx import Graph, Node

from poros_py.graph.bounded import run_bounded
from poros_py.graph.guards import all_hold
from poros_py.graph.metadata import block_of, ranges_of
from poros_py.graph.symbols import Range, Sizes, corner
from poros_py.graph.types import type_of
from poros_py.graph.variant import Variant
from poros_py.lowering.independence import first_to_mix
from poros_py.lowering.precision import MATMULS_AND_CONVOLUTIONS, op_name
from poros_py.program import Block, EngineSpec, Program, Step, explained

MAX_RUNGS = 8
_MAX_ENUMERATED = 4096


class _Part(NamedTuple):
    """An engine that a pinned profile can make faster."""

    engine: int
    symbols: set[sympy.Symbol]
    nodes: list[Node]
    outputs: list[Node]


class _Ladder(NamedTuple):
    batch: sympy.Symbol | None = None
    engines: frozenset[int] = frozenset()
    """Those that are proved to treat the batch's rows independently."""
    rungs: tuple[Sizes, ...] = ()
    why_not: str = ""


def with_profiles(program: Program, variant: Variant) -> Program:
    """The program with pinned profiles in each engine that can gain from them."""
    wanted = program.overrides.profiles
    # Not those of inner blocks: verification cannot send a call into one at a chosen shape.
    parts = list(_parts(program.engines, program.block, program.graph)) if wanted else []
    ladder = _ladder(parts, variant) if wanted.ladder else _Ladder()
    engines, networks = [*program.engines], [*program.networks]
    for part in parts:
        spec, is_padded = engines[part.engine], part.engine in ladder.engines
        pinned = _distinct([*wanted.pinned, *ladder.rungs * is_padded], part.symbols)
        spec = spec._replace(pinned=pinned, batch=ladder.batch if is_padded else None)
        # A warm shape that is padded up to a pinned one needs no kernels of its own.
        warm = _distinct((x for x in wanted.warm if not spec.rung_for(x)), part.symbols)
        engines[part.engine] = spec._replace(warm=warm, uses_range=_uses_range(spec, variant))
        shapes = tuple(map(spec.shapes_at, pinned))
        networks[part.engine] = dataclasses.replace(networks[part.engine], pinned=shapes)
    return dataclasses.replace(
        program,
        engines=engines,
        networks=networks,
        rungs=ladder.rungs,
        why_no_ladder=ladder.why_not,
    )


def with_rounded_counts(program: Program, variant: Variant) -> Program:
    """The program with a count that depends on data, as of boxes, padded to a power of two.

    Each new shape would stall an engine that has convolutions, and get no CUDA graph.
    """
    engines = [*program.engines]

    def visit(block: Block, graph: Graph) -> None:
        nodes = {node.name: node for node in graph.nodes}
        for step in (each for each in block.steps if each.op is run_bounded):
            inner = nodes[step.results[0]].all_input_nodes[0]
            inner_graph, ranges = block_of(inner), ranges_of(inner)
            assert inner_graph is not None and ranges is not None
            for part in _parts(engines, step.args[0], inner_graph):
                for count in sorted(part.symbols - variant.ranges.keys(), key=str):
                    if not first_to_mix(part.nodes, part.outputs, count):
                        spec = engines[part.engine]
                        engines[part.engine] = spec._replace(batch=count, most=ranges[count].max)
            visit(step.args[0], inner_graph)

    visit(program.block, program.graph)
    return dataclasses.replace(program, engines=engines)


def gains_from_pinning(nodes: Iterable[Node]) -> bool:
    """Whether an engine of these nodes has a matmul or a convolution."""
    return any(op_name(node) in MATMULS_AND_CONVOLUTIONS for node in nodes)


def served(variant: Variant, candidates: Iterable[Sizes]) -> tuple[Sizes, ...]:
    """Those of the sizes that the variant serves, each once."""
    ranges = variant.ranges
    return tuple(
        sizes
        for sizes in _distinct(candidates, ranges)
        if all(ranges[symbol].min <= size <= ranges[symbol].max for symbol, size in sizes.items())
        if all_hold(variant.guards, sizes)
    )


def _distinct(candidates: Iterable[Sizes], symbols: Iterable[sympy.Symbol]) -> tuple[Sizes, ...]:
    """The sizes of these symbols alone, with no repeats."""
    ordered = sorted(symbols, key=str)
    values = dict.fromkeys(tuple(sizes[symbol] for symbol in ordered) for sizes in candidates)
    return tuple(dict(zip(ordered, each, strict=True)) for each in values)


def _ladder(parts: list[_Part], variant: Variant) -> _Ladder:
    """The ladder along the first size for which any engine is proved."""
    mixing: list[Node] = []
    for batch in _candidates(variant):
        found = {
            x.engine: first_to_mix(x.nodes, x.outputs, batch) for x in parts if batch in x.symbols
        }
        if proved := frozenset(engine for engine, node in found.items() if node is None):
            opt = corner(variant.ranges, "opt")
            rungs = [{**opt, batch: size} for size in _rungs(variant.ranges[batch])]
            return _Ladder(batch, proved, served(variant, rungs))
        mixing += filter(None, found.values())
    if not mixing:
        return _Ladder()
    why = explained(mixing[0], "it is not proved to treat rows independently")
    return _Ladder(why_not=f"There is no batch ladder because of {why}.")


def _uses_range(spec: EngineSpec, variant: Variant) -> bool:
    """Whether any call may find no pinned profile. Guards that rule one out are ignored."""
    symbols = list(spec.symbols)
    spans = [range(variant.ranges[x].min, variant.ranges[x].max + 1) for x in symbols]
    return math.prod(map(len, spans)) > _MAX_ENUMERATED or any(
        spec.rung_for(dict(zip(symbols, each, strict=True))) is None
        for each in itertools.product(*spans)
    )


def _candidates(variant: Variant) -> list[sympy.Symbol]:
    """The sizes that may be a batch: those on the first two axes of an input."""
    shapes = [type_of(node).shape for node in variant.graph.find_nodes(op="placeholder")]
    sizes = [size for axis in (0, 1) for shape in shapes for size in shape[axis : axis + 1]]
    return [size for size in dict.fromkeys(sizes) if size in variant.ranges]


def _rungs(limits: Range) -> list[int]:
    """The powers of two nearest to opt, and max."""
    powers = [2**n for n in range(limits.max.bit_length()) if 2**n >= limits.min]
    near = sorted({*powers, limits.max}, key=lambda size: abs(math.log(size / max(limits.opt, 1))))
    return sorted(near[:MAX_RUNGS])


def _parts(engines: Sequence[EngineSpec], block: Block, graph: Graph) -> Iterator[_Part]:
    """The block's own engines that have dynamic shapes, and gain from pinning them."""
    nodes = {node.name: node for node in graph.nodes}
    for step in block.steps:
        if type(step.op) is int and (spec := engines[step.op]).is_dynamic:
            inside = _between(step, nodes)
            if gains_from_pinning(inside):
                yield _Part(step.op, spec.symbols, inside, [nodes[name] for name in step.results])


def _between(step: Step, nodes: dict[str, Node]) -> list[Node]:
    """An engine's nodes, in order: those that lead from its operands to its results."""
    operands = {getattr(each, "name", None) for each in step.args}
    found: set[Node] = set()
    waiting = [nodes[name] for name in step.results]
    while waiting:
        node = waiting.pop()
        if node.op == "call_function" and node.name not in operands and node not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return [node for node in nodes.values() if node in found]
