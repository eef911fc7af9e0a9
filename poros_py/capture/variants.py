"""Captures a model for the whole range of its inputs, in as few graphs as will do."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx.node import map_aggregate

from poros_py.capture.fixed_sizes import MAX_VARIANTS, FixedSize
from poros_py.capture.merging import merged
from poros_py.capture.phases import StateError
from poros_py.capture.tracing import Tracer
from poros_py.errors import PorosError
from poros_py.graph.guards import Guard, all_hold, boundary_points, first_broken, probe_points
from poros_py.graph.metadata import annotate
from poros_py.graph.symbols import Range, Ranges, Sizes, Symbolic, bounds, corner, plain
from poros_py.graph.torch_private import pytree
from poros_py.graph.types import TensorType, all_nodes, type_of
from poros_py.graph.variant import Variant

_PROBES = 3
_MAX_TRACES = 32
_TOO_MANY = f"the model takes over {MAX_VARIANTS} graph variants within it"
_MAX_SCANNED = 100_000


@dataclasses.dataclass(frozen=True)
class Captured:
    variants: list[Variant]
    requirements: list[Guard]
    """Conditions on sizes without which the model itself fails."""


def capture(tracer: Tracer, ranges: Ranges) -> Captured:
    """Traces once, then again at any size that the graphs so far do not hold for."""
    while True:
        try:
            revision, captured = tracer.revision, _cover(tracer, ranges)
        except FixedSize as fixed:
            tracer.stops_at_fixed_size = False
            _refuse_if_each_differs(tracer, fixed)
            continue
        if revision == tracer.revision:
            return Captured(list(map(_narrow, captured.variants)), captured.requirements)


def _refuse_if_each_differs(tracer: Tracer, fixed: FixedSize) -> None:
    """Refuses after the few cheapest traces, if each of them takes a graph of its own."""
    variants: list[Variant] = []
    with _unless_it_fails():
        for sizes in fixed.points[:_PROBES]:
            if not any(all_hold(variant.guards, sizes) for variant in variants):
                variants = _joined(variants, tracer.trace(sizes))
    if len(variants) == _PROBES:
        raise _narrowed(fixed.guard, _TOO_MANY)


def _cover(tracer: Tracer, ranges: Ranges) -> Captured:
    variants, traces = [_first_trace(tracer, ranges)], 1
    # Broadcasting one of two tied sizes from 1 would work, but is not what a range asks for.
    requirements = [each for each in variants[0].guards if each.inside_op and each.ties_two_sizes]
    corners = [corner(ranges, which) for which in ("opt", "min", "max")]
    constants = tracer.constant_inputs
    # What the model needs at one shape of its constant inputs says nothing of the others.
    per_shape = collections.defaultdict[tuple[int, ...], list[Guard]](list)
    for sizes in itertools.chain(constants.points(), _points(ranges, variants)):
        shape = tuple(sizes[symbol] for symbol in constants.symbols)
        needed = per_shape[shape] if shape else requirements
        if any(all_hold(variant.guards, sizes) for variant in variants):
            continue
        if sizes not in corners and not all_hold([*requirements, *per_shape[shape]], sizes):
            continue
        broken = first_broken([variant.guards for variant in variants], sizes)
        try:
            variant = _trace_for(tracer, sizes, variants)
        except FixedSize as fixed:
            lines = [{x.location for x in each.guards if x.fixes} for each in variants]
            if sum(fixed.guard.location in each for each in lines) >= _PROBES:
                raise _narrowed(fixed.guard, _TOO_MANY) from None
            raise
        except StateError:
            raise
        except PorosError as error:
            if sizes in corners:
                raise _narrowed(broken, str(error).rpartition("; ")[0]) from error
            needed.append(broken)
            continue
        variants[:], traces = _joined(variants, variant), traces + 1
        if len(variants) > MAX_VARIANTS or traces > _MAX_TRACES:
            raise _narrowed(broken, _TOO_MANY)
    return Captured(variants, requirements)


def _points(ranges: Ranges, variants: Sequence[Variant]) -> Iterator[Sizes]:
    """The sizes to try: those spread over the ranges, then those where a guard so far turns."""
    yield from probe_points(ranges)
    seen: set[Guard] = set()
    while new := [guard for each in variants for guard in each.guards if guard not in seen]:
        seen.update(new)
        yield from boundary_points(ranges, new)


def _joined(variants: Sequence[Variant], new: Variant) -> list[Variant]:
    for index, known in enumerate(variants):
        if (both := merged(known, new)) is not None:
            return [*variants[:index], both, *variants[index + 1 :]]
    return [*variants, new]


def _first_trace(tracer: Tracer, ranges: Ranges) -> Variant:
    opt = corner(ranges, "opt")
    if 1 in opt.values():
        with _unless_it_fails():
            return tracer.trace({symbol: max(size, 2) for symbol, size in opt.items()})
    return tracer.trace(opt)


def _trace_for(tracer: Tracer, sizes: Sizes, known: Sequence[Variant]) -> Variant:
    """A graph that holds for `sizes`, with as few of them fixed at 1 as will do."""
    larger = dict(sizes)
    for symbol in [symbol for symbol, size in sizes.items() if size == 1]:
        if not any(all_hold(variant.guards, {**larger, symbol: 2}) for variant in known):
            larger[symbol] = 2
    if larger != sizes:
        with _unless_it_fails():
            variant = tracer.trace(larger)
            if all_hold(variant.guards, sizes):
                return variant
    return tracer.trace(sizes)


@contextlib.contextmanager
def _unless_it_fails() -> Iterator[None]:
    """Goes on if the model does not run at the sizes. State that cannot be kept is still raised."""
    try:
        yield
    except StateError:
        raise
    except PorosError:
        pass


def _narrowed(guard: Guard, cause: str) -> PorosError:
    return PorosError(
        f"the range of the inputs cannot be served whole: the model needs {guard}, and {cause}; "
        "narrow the range or change that line"
    )


def _narrow(variant: Variant) -> Variant:
    """Tells the graph what its guards imply: tighter ranges, and sizes that are fixed or equal."""
    same: dict[sympy.Symbol, Any] = {}
    ranges = {symbol: _tighten(symbol, variant) for symbol in variant.ranges}
    for guard in (guard for guard in variant.guards if guard.ties_two_sizes):
        kept, dropped = (same.get(side, side) for side in guard.condition.args)
        if kept != dropped:
            same = {s: kept if t == dropped else t for s, t in same.items()} | {dropped: kept}
            low = max(ranges[kept].min, ranges[dropped].min)
            high = min(ranges[kept].max, ranges[dropped].max)
            ranges[kept] = Range(low, min(max(ranges[kept].opt, low), high), high)
    for symbol in ranges:
        low, _, high = ranges[same.get(symbol, symbol)]
        if low == high:
            same[symbol] = sympy.Integer(low)
    if variant.guards:
        _substitute(variant.graph, same, ranges)
    return dataclasses.replace(variant, ranges=ranges)


def _tighten(symbol: sympy.Symbol, variant: Variant) -> Range:
    low, opt, high = variant.ranges[symbol]
    guards = [guard for guard in variant.guards if guard.condition.free_symbols == {symbol}]

    def first_allowed(values: range) -> int:
        allowed = (n for n in values[:_MAX_SCANNED] if all(g.allows(symbol, n) for g in guards))
        return next(allowed, values[0])

    low, high = first_allowed(range(low, high + 1)), first_allowed(range(high, low - 1, -1))
    return Range(low, first_allowed(range(min(max(opt, low), high), high + 1)), high)


def _substitute(graph: torch.fx.Graph, same: dict[sympy.Symbol, Any], ranges: Ranges) -> None:
    @functools.cache
    def dim(size: Any) -> Any:
        size = size if isinstance(size, int) else plain(size.xreplace(same))
        if getattr(size, "is_integer", None) is True and size.free_symbols <= ranges.keys():
            low, high = bounds(size, ranges)
            return low if low == high else size
        return size

    def argument(value: Any) -> Any:
        if not isinstance(value, Symbolic):
            return value
        expr = dim(value.expr)
        return Symbolic(expr) if isinstance(expr, sympy.Basic) else expr

    for node in all_nodes(graph):
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), argument)
        type = pytree.tree_map_only(
            TensorType,
            lambda each: TensorType(each.dtype, tuple(map(dim, each.shape))),
            type_of(node),
        )
        annotate(node, type=type)
