"""`if` and `while` for the frontends: run on real values, recorded under `torch.export`.

Values are tensors, ints, floats and bools, symbolic or not. `None` stands for a value that is never
read on that path. A block gets every tensor and symbolic scalar as an argument, never through its
closure, and writes to none of them.

The nodes are `cond` and `while_loop`, but freer than PyTorch's own: results may alias arguments,
sizes may differ between paths and iterations, and floats are carried.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true

from poros_py.frontends.stand_ins import (
    SYMBOLIC,
    Irreconcilable,
    Scope,
    Size,
    blank,
    depends_on_data,
    narrow,
    range_of,
    require_same_kind,
    same,
    unknown_like,
    unknown_size,
    with_sizes,
)
from poros_py.graph.origin import note_location
from poros_py.graph.torch_private import (
    ValueRanges,
    is_recording,
    off_the_record,
    on_traced_node,
    record_call,
    shape_env,
    trace_subgraph,
)

Values = tuple[Any, ...]
Block = Callable[..., Sequence[Any]]


def decided(condition: Any) -> bool | None:
    """The condition's value, or None where it depends on data. One on shapes becomes a guard."""
    if isinstance(condition, torch.Tensor):
        return None if is_recording() else bool(condition)
    if not depends_on_data(condition) or statically_known_true(condition):
        return bool(condition)
    return False if statically_known_true(torch.sym_not(condition)) else None


def branch(condition: Any, then: Block, otherwise: Block, operands: Sequence[Any]) -> Values:
    """`then(*operands) if condition else otherwise(*operands)`."""
    if (taken := decided(condition)) is not None:
        return tuple((then if taken else otherwise)(*operands))
    first, second = _Trace(then, operands), _Trace(otherwise, operands)
    if len(first.results) != len(second.results):
        raise Irreconcilable("the two sides of a branch give different numbers of values")
    pairs = list(zip(first.results, second.results, strict=True))
    if any(a is None and b is not None for a, b in pairs):
        first = _Trace(lambda *args: _filled(then(*args), second.results), operands)
    if any(b is None and a is not None for a, b in pairs):
        second = _Trace(lambda *args: _filled(otherwise(*args), first.results), operands)

    results, computed = [], []
    for index, (a, b) in enumerate(zip(first.results, second.results, strict=True)):
        if a is not None:
            require_same_kind(a, b)
        known = first.known_outside(a)
        if known is None or not same(known, second.known_outside(b)):
            with off_the_record():
                known = None if a is None else _either(a, first.scope, b, second.scope)
            computed += [] if a is None else [index]
        results.append(known)
    used = _trim([first, second], [computed, computed])
    arguments = (condition, first.graph, second.graph, used)
    record_call(torch.ops.higher_order.cond, arguments, tuple(results[i] for i in computed))
    return tuple(results)


def loop(
    condition: Callable[..., Any],
    body: Block,
    carried: Sequence[Any],
    operands: Sequence[Any],
    *,
    trips: Size | None = None,
    may_stop_early: bool = False,
) -> Values:
    """`while condition(*carried, *operands): carried = body(*carried, *operands)`.

    Give `trips` where the number of iterations is known, or its limit with `may_stop_early`:
    counters and tensors that grow evenly then have known bounds, which engines need.
    """
    if not is_recording():
        while condition(*carried, *operands):
            carried = body(*carried, *operands)
        return tuple(carried)

    # Assume that nothing varies, and widen what does until an iteration changes nothing.
    slots = [_Slot(value) for value in carried]
    while True:
        step = _Trace(body, operands, slots)
        if len(step.results) != len(slots):
            raise Irreconcilable("a loop's body gives another number of values than it takes")
        changes = zip(slots, step.entering, step.results, strict=True)
        if not any([slot.widen(before, after, step.scope) for slot, before, after in changes]):  # noqa: C419
            break
    test = _Trace(lambda *args: (condition(*args),), operands, slots)

    varying = [index for index, slot in enumerate(slots) if slot.varies]
    with off_the_record():
        results = [
            slot.final(before, after, trips, may_stop_early)
            for slot, before, after in zip(slots, step.entering, step.results, strict=True)
        ]
    used = _trim([test, step], [0, varying], keep=len(varying))
    if not depends_on_data(trips):
        step.graph.meta["count"] = {"trips": trips, "may_stop_early": may_stop_early}  # To retrace.
    initial = tuple(slots[index].initial for index in varying)
    arguments = (test.graph, step.graph, initial, used)
    record_call(torch.ops.higher_order.while_loop, arguments, tuple(results[i] for i in varying))
    return tuple(results)


@dataclass
class _Slot:
    """One carried value, and what is known to vary about it."""

    initial: Any
    varies: bool = False
    ranges: dict[int, ValueRanges[Any]] = field(default_factory=dict)
    """The sizes that vary, by axis. An int counts as one size."""

    def entering(self, scope: Scope) -> Any:
        if not _sizes(self.initial) and not isinstance(self.initial, torch.Tensor):
            return unknown_like(self.initial)
        return self._made_of(
            unknown_size(self.ranges[axis]) if axis in self.ranges else scope.inward(size)
            for axis, size in enumerate(_sizes(self.initial))
        )

    def widen(self, before: Any, after: Any, scope: Scope) -> bool:
        """Makes room for what one iteration gave. Says whether there was need."""
        if after is None:
            if self.varies:
                raise Irreconcilable("a loop's value is undefined after an iteration")
            return False
        if self.initial is None:
            self.initial, self.varies = blank(after), True
            return True
        require_same_kind(before, after)
        if not self.varies and same(before, after):
            return False
        widened, self.varies = not self.varies, True
        sizes = zip(_sizes(self.initial), _sizes(before), _sizes(after), strict=True)
        for axis, (start, old, new) in enumerate(sizes):
            if axis not in self.ranges:
                if not same(old, new):
                    self.ranges[axis], widened = range_of(start) | range_of(new), True
            elif not (depends_on_data(old) and range_of(start).issubset(range_of(old))):
                raise Irreconcilable("a size in a loop's first iteration does not fit the others")
            elif not range_of(new).issubset(self.ranges[axis]):
                self.ranges[axis], widened = _widened(self.ranges[axis], range_of(new)), True
        return widened

    def final(self, before: Any, after: Any, trips: Size | None, may_stop_early: bool) -> Any:
        if not self.varies:
            return self.initial
        if not _sizes(self.initial) and not isinstance(self.initial, torch.Tensor):
            return unknown_like(self.initial)
        sizes = _sizes(self.initial)
        for axis, bounds in self.ranges.items():
            start, old = sizes[axis], _sizes(before)[axis]
            stride = _sizes(after)[axis] - old
            if trips is not None and not depends_on_data(stride):
                end = start + trips * stride
                narrow(old, bounds & (range_of(start) | range_of(end - stride)))
                bounds &= range_of(start) | range_of(end)
                if not may_stop_early and not depends_on_data(end):
                    sizes[axis] = end
                    continue
            sizes[axis] = unknown_size(bounds)
        return self._made_of(sizes) if self.ranges else self._unchanged()

    def _made_of(self, sizes: Iterable[Size]) -> Any:
        if isinstance(self.initial, torch.Tensor):
            return with_sizes(self.initial, list(sizes))
        return next(iter(sizes))

    def _unchanged(self) -> Any:
        if isinstance(self.initial, torch.Tensor):
            return with_sizes(self.initial, self.initial.shape)
        return unknown_like(self.initial)


class _Trace:
    """A block as a graph. Its inputs are the slots that vary, then each distinct operand."""

    def __init__(self, block: Block, operands: Sequence[Any], slots: Sequence[_Slot] = ()) -> None:
        self.scope = Scope()
        fixed = [*(slot.initial for slot in slots if not slot.varies), *operands]
        distinct = {id(v): v for v in fixed if isinstance(v, (torch.Tensor, *SYMBOLIC))}
        self.operands = list(distinct.values())
        with off_the_record(), shape_env().ignore_fresh_unbacked_symbols():
            inner = {key: self.scope.inward(value) for key, value in distinct.items()}
            self.entering = [
                slot.entering(self.scope)
                if slot.varies
                else inner.get(id(slot.initial), slot.initial)
                for slot in slots
            ]
        self._outer = {id(inner[key]): value for key, value in distinct.items()}
        varying = [value for slot, value in zip(slots, self.entering, strict=True) if slot.varies]
        self.results: Values = ()

        def run(*_: Any) -> Values:
            on_traced_node(note_location)
            self.results = tuple(block(*self.entering, *(inner.get(id(v), v) for v in operands)))
            return self.results

        self.graph: GraphModule = trace_subgraph(run, [*varying, *inner.values()])

    def known_outside(self, result: Any) -> Any | None:
        """The result as a constant or as one of the operands, if it is one."""
        if isinstance(result, (torch.Tensor, *SYMBOLIC)):
            return self._outer.get(id(result))
        return result


def _trim(traces: list[_Trace], outputs: list[list[int] | int], keep: int = 0) -> Values:
    """Cuts the graphs down to `outputs`, drops the operands that none uses, and gives the rest."""
    for trace, wanted in zip(traces, outputs, strict=True):
        output = trace.graph.graph.output_node()
        values: Any = output.args[0]
        output.args = (
            values[wanted] if isinstance(wanted, int) else tuple(values[i] for i in wanted),
        )
    inputs = [trace.graph.graph.find_nodes(op="placeholder")[keep:] for trace in traces]
    used = []
    for operand, *nodes in zip(traces[0].operands, *inputs, strict=True):
        if any(node.users for node in nodes):
            used.append(operand)
        else:
            for node in nodes:
                node.graph.erase_node(node)
    for trace in traces:
        trace.graph.graph.set_codegen(torch.fx.graph.CodeGen())
        trace.graph.recompile()
    return tuple(used)


def _filled(results: Sequence[Any], examples: Values) -> Values:
    return tuple(
        blank(example) if result is None and example is not None else result
        for result, example in zip(results, examples, strict=True)
    )


def _either(a: Any, a_scope: Scope, b: Any, b_scope: Scope) -> Any:
    if isinstance(a, torch.Tensor):
        sizes = zip(a.shape, b.shape, strict=True)
        return with_sizes(a, [_either(m, a_scope, n, b_scope) for m, n in sizes])
    outer = a_scope.outward(a)
    if outer is not None and same(outer, b_scope.outward(b)):
        return outer
    return unknown_size(range_of(a) | range_of(b)) if _sizes(a) else unknown_like(a)


def _sizes(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return list(value.shape)
    return [value] if isinstance(value, Size) and not isinstance(value, bool) else []


def _widened(old: ValueRanges[Any], new: ValueRanges[Any]) -> ValueRanges[Any]:
    """Jumps past `new` on whichever side it escapes, so that few passes are needed."""
    whole = ValueRanges.unknown_int()
    floor = next((bound for bound in (1, 0) if new.lower >= bound), whole.lower)
    return ValueRanges(
        old.lower if new.lower >= old.lower else floor,
        old.upper if new.upper <= old.upper else whole.upper,
    )
