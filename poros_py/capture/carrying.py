"""Turns the traces of a model's phases into one graph, whose state is the tensors that it keeps.

Where the phases do different work, the graph branches on flags that are state too.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from poros_py.capture.numbering import ZEROS, Numbering
from poros_py.capture.phases import Explorer, Machine
from poros_py.capture.session import Key, Variables, keys_of
from poros_py.capture.trace import Trace
from poros_py.graph.guards import Guard, all_hold, probe_points
from poros_py.graph.metadata import annotate, block_of, make_state, names_of, state_of
from poros_py.graph.origin import Origin
from poros_py.graph.symbols import Sizes
from poros_py.graph.torch_private import storage_id
from poros_py.graph.types import (
    TensorType,
    add_constant,
    copy_graph,
    remove_dead_nodes,
    type_of,
)
from poros_py.graph.variant import Variant

aten = torch.ops.aten

Values = dict[Any, Node]
"""By an input's position, or by a tensor of state."""
_MAX_POINTS = 32
_OWN = "the state that the model keeps between calls"


class Carrier:
    """Makes the variants of one model, which share its state. `names` names a source's tensor."""

    def __init__(
        self, variables: Variables, explorer: Explorer, names: Callable[[torch.Tensor], list[str]]
    ) -> None:
        self._variables, self._explorer, self._names_in_source = variables, explorer, names
        self._names: dict[torch.Tensor, list[str]] = {}
        self._tensor = functools.cache(self._new_tensor)
        self._flag = functools.cache(lambda phase, is_first: torch.tensor(is_first))

    def variant(self, machine: Machine, size: int) -> Variant:
        """The graph for one of the machine's sizes."""
        traces = [row[size] for row in machine.traces]
        if len(traces) == 1 and not traces[0].after:
            return traces[0].variant
        live = _live_keys(machine)
        phases = _distinct_phases(machine, live)
        is_stateless = len(phases) == 1 and not live
        if not is_stateless:
            self._refuse_dynamic_shapes(machine)
            self._refuse_aliases(machine, live)
            self._refuse_other_results(machine, [traces[phase] for phase in phases])
        graph, first = Graph(), traces[phases[0]]
        inputs = first.variant.graph.find_nodes(op="placeholder")
        values: Values = {n: graph.node_copy(x) for n, x in enumerate(inputs[: _inputs(first)])}
        flags = {phase: self._flag(phase, phase == phases[0]) for phase in phases if phases[1:]}
        for tensor in (*self._state_in([traces[n] for n in phases], live), *flags.values()):
            node = values[tensor] = add_constant(graph, tensor, "state")
            annotate(node, names=self._names.get(tensor, []))
            make_state(node)
        written = [*dict.fromkeys(x for n in phases for x in self._targets(traces[n], live))]
        written += flags.values()

        def run(phases: Sequence[int], graph: Graph, values: Values) -> list[Any]:
            if phases[1:]:
                blocks = (functools.partial(run, phases[:1]), functools.partial(run, phases[1:]))
                return _branch(graph, values[flags[phases[0]]], blocks, values)
            results, new = self._inline(traces[phases[0]], graph, values, live)
            for phase, flag in flags.items():
                is_next = phase == machine.successors[phases[0]][size]
                new[flag] = add_constant(graph, torch.tensor(is_next))
            return [*results, *(new.get(target, values[target]) for target in written)]

        outputs = run(phases, graph, values)
        for target, value in zip(written, outputs[len(first.results) :], strict=True):
            if value is not values[target]:
                graph.call_function(aten.copy_.default, (values[target], value))
        graph.output(tuple(outputs[: len(first.results)]))
        remove_dead_nodes(graph)
        return dataclasses.replace(
            first.variant,
            graph=graph,
            guards=_guards(traces),
            written=(*self._sources(live), *(x for t in traces for x in t.variant.written)),
            sets_variables=True,
        )

    def _sources(self, live: Set[Key]) -> list[torch.Tensor]:
        """The source's own tensors that state starts from."""
        return [x for variable, n in live for x in self._variables.initial(variable)[1][n : n + 1]]

    def _new_tensor(self, key: Key, type: TensorType) -> torch.Tensor:
        """The first value of a tensor of state: the model's, or zeros if it has none yet."""
        for source in self._sources({key}):
            if TensorType(source.dtype, tuple(source.shape)) == type:
                tensor = source.detach().to("cpu", copy=True).contiguous()
                self._names[tensor] = self._names_in_source(source)
                return tensor
        return torch.zeros(type.shape_at({}), dtype=type.dtype, device="cpu")

    def _state_in(self, traces: Iterable[Trace], live: Set[Key]) -> list[torch.Tensor]:
        found: list[torch.Tensor] = []
        for trace in traces:
            found += self._kept(trace.before, live).values()
            found += self._kept(trace.after, live).values()
            for node in trace.variant.graph.nodes:
                if (tensor := state_of(node)) is not None:
                    self._names[tensor] = names_of(node)
                    found.append(tensor)
        return list(dict.fromkeys(found))

    def _kept(self, phase: Any, live: Set[Key]) -> dict[Key, torch.Tensor]:
        keys = (key for key in keys_of(phase) if key in live)
        return {key: self._tensor(key, phase[key[0]].types[key[1]]) for key in keys}

    def _targets(self, trace: Trace, live: Set[Key]) -> list[Any]:
        return [*_writes(trace), *self._kept(trace.after, live).values()]

    def _inline(
        self, trace: Trace, graph: Graph, values: Values, live: Set[Key]
    ) -> tuple[list[Any], Values]:
        """Adds the trace's nodes to the graph. Gives its results, and the values that it writes."""
        source, takes = trace.variant.graph, trace.takes
        inputs = source.find_nodes(op="placeholder")[: _inputs(trace)]
        nodes = {node: values[position] for position, node in enumerate(inputs)}
        before = self._kept(trace.before, live)
        for key, node in takes.items():
            # State is written back last, and by then no result may be a view of it.
            operand = values[before[key]] if key in live else None
            nodes[node] = _call(graph, aten.clone.default, (operand,), type_of(node))
        writes = _writes(trace)
        for node in source.nodes:
            if (tensor := state_of(node)) is not None:
                nodes[node] = values[tensor]
            elif node.op not in ("placeholder", "output") and node not in writes.values():
                nodes[node] = graph.node_copy(node, nodes.__getitem__)
                if block := block_of(node):
                    annotate(nodes[node], block=copy_graph(block))
        new = {target: nodes[write.all_input_nodes[-1]] for target, write in writes.items()}
        gives = trace.gives
        for key, tensor in self._kept(trace.after, live).items():
            if gives[key] is not takes.get(key):
                new[tensor] = nodes[gives[key]]
                if gives[key].op != "call_function" and gives[key] not in takes.values():
                    new[tensor] = _call(
                        graph, aten.clone.default, (new[tensor],), type_of(gives[key])
                    )
        return list(map_arg(trace.results, nodes.__getitem__)), new

    def _refuse_dynamic_shapes(self, machine: Machine) -> None:
        used = {variable for trace in machine.all_traces for variable in trace.used}
        for trace in machine.all_traces:
            for variable, value in trace.after.items():
                is_kept = any(variable in phase for phase in machine.phases)
                if value.has_dynamic_shape and variable in used and is_kept:
                    problem = "and a later call reads it, but its shape depends on the inputs"
                    fix = "compile for one size of that axis, or pass it in and return it"
                    raise self._explorer.refusal(variable, problem, fix)

    def _refuse_aliases(self, machine: Machine, live: Set[Key]) -> None:
        written = {each for trace in machine.all_traces for each in trace.written}
        groups = [group for trace in machine.all_traces for group in trace.aliases]
        for group in (*groups, *self._initial_aliases(machine)):
            keys = [each for each in group if isinstance(each, tuple) and each in live]
            readers = [each for each in group if isinstance(each, int) or each in live]
            if keys and readers[1:] and not written.isdisjoint(group):
                problem = "and it shares memory with another tensor that is written in place"
                raise self._explorer.refusal(keys[0][0], problem, "give it a clone of its own")

    def _initial_aliases(self, machine: Machine) -> Iterable[set[Key | int]]:
        groups: dict[int, set[Key | int]] = {}
        lifted = set()
        for key in keys_of(machine.phases[0]):
            (source,) = self._sources({key})
            groups.setdefault(storage_id(source), set()).add(key)
            lifted.add(id(source))
        reachable = self._variables.reachable
        for tensor in reachable.tensors:
            if tensor.layout == torch.strided and (storage := storage_id(tensor)) in groups:
                holders = len(reachable.referrers[id(tensor)])
                if id(tensor) not in lifted or holders > len(groups[storage]):
                    groups[storage].add(storage)
        return groups.values()

    def _refuse_other_results(self, machine: Machine, traces: Sequence[Trace]) -> None:
        def results(trace: Trace) -> Any:
            return trace.variant.outputs, map_arg(trace.results, type_of)

        for trace in traces:
            if results(trace) != results(traces[0]):
                first, other = traces[0].before, trace.before
                variable = next(x for x in {**first, **other} if first.get(x) != other.get(x))
                problem = "and the structure or the shapes of its results change with it"
                fix = "call the model until they are steady, and compile it then"
                raise self._explorer.refusal(variable, problem, fix)


def _live_keys(machine: Machine) -> set[Key]:
    """The tensors that some result depends on, in the next call or a later one."""
    live: set[Key] = set()
    while (found := {k for trace in machine.all_traces for k in trace.reads(live)}) != live:
        live = found
    return live


def _distinct_phases(machine: Machine, live: Set[Key]) -> list[int]:
    """The phases that need a graph of their own, starting with the first to run."""
    phases = list(range(len(machine.phases)))
    columns = list(zip(*machine.traces, strict=True))
    numberings = [Numbering(_points(*each)) for each in zip(columns, machine.sizes, strict=True)]

    def work(phase: int, from_zeros: bool = False) -> list[Any]:
        done = []
        for numbering, trace in zip(numberings, machine.traces[phase], strict=True):
            start = {key: type_of(node) for key, node in machine.traces[0][0].takes.items()}
            unset = {k: type_of(n) for k, n in trace.takes.items() if type_of(n) != start.get(k)}
            zeros = {k: numbering.named(ZEROS, type) for k, type in unset.items() if from_zeros}
            seen, kept = trace.numbered(numbering, zeros)
            done.append((seen, {key: number for key, number in kept.items() if key in live}))
        return done

    if all(work(phase) == work(0) for phase in phases[1:]):
        return [0]
    # As in `if self.h is None: self.h = torch.zeros(...)`, the first call may be like the second.
    is_never_again = not any(0 in row for row in machine.successors)
    if is_never_again and machine.successors[0] == machine.successors[1]:
        return phases[work(0) == work(1, from_zeros=True) :]
    return phases


def _guards(traces: Sequence[Trace]) -> tuple[Guard, ...]:
    """The guards of every phase but one that was given a tensor at the example's size."""
    exact = (t for t in traces if not any(t.before[x].has_dynamic_shape for x in t.used))
    return tuple(dict.fromkeys(guard for trace in exact for guard in trace.variant.guards))


def _points(traces: Sequence[Trace], traced: Sizes) -> list[Sizes]:
    guards = [guard for trace in traces for guard in trace.variant.guards]
    if any(trace.before[x].has_dynamic_shape for trace in traces for x in trace.used):
        return [traced]
    served = [x for x in probe_points(traces[0].variant.ranges) if all_hold(guards, x)]
    return [traced, *served[:: len(served) // _MAX_POINTS + 1]]


def _inputs(trace: Trace) -> int:
    return len(trace.variant.graph.find_nodes(op="placeholder")) - len(trace.takes)


def _writes(trace: Trace) -> dict[Any, Node]:
    """The trace's own writes, by an input's position or by a written buffer."""
    graph = trace.variant.graph
    inputs = graph.find_nodes(op="placeholder")
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    targets = [write.all_input_nodes[0] for write in writes]
    keys = [inputs.index(each) if each in inputs else state_of(each) for each in targets]
    return dict(zip(keys, writes, strict=True))


def _call(graph: Graph, op: Any, args: tuple[Any, ...], type: Any) -> Node:
    node = graph.call_function(op, args)
    annotate(node, type=type, origin=Origin(str(op), _OWN, node.name))
    return node


def _branch(
    graph: Graph, flag: Node, fills: Iterable[Callable[[Graph, Values], list[Any]]], values: Values
) -> list[Any]:
    """Adds a `cond` over two blocks that `fills` fill, and gives its results."""
    blocks = []
    for fill in fills:
        block = Graph()
        operands = {key: block.placeholder(node.name) for key, node in values.items()}
        for key, operand in operands.items():
            annotate(operand, type=type_of(values[key]))
        outputs = fill(block, operands)
        tensors = [each for each in outputs if isinstance(each, Node)]
        block.output(tuple(tensors))
        remove_dead_nodes(block)
        blocks.append(graph.create_node("get_attr", "block"))
        annotate(blocks[-1], block=block)
    types = list(map(type_of, tensors))
    cond = _call(graph, torch.ops.higher_order.cond, (flag, *blocks, tuple(values.values())), types)
    results = iter([_call(graph, operator.getitem, (cond, n), x) for n, x in enumerate(types)])
    return [next(results) if isinstance(each, Node) else each for each in outputs]
