"""Lays a lowered graph out as steps."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from poros_py.graph.evaluation import CONTROL_FLOW
from poros_py.graph.metadata import Place, attribute_of, place_of
from poros_py.graph.types import type_of
from poros_py.graph.variant import Variant
from poros_py.lowering.partition import Part, partition
from poros_py.lowering.precision import MATMULS_AND_CONVOLUTIONS, op_name
from poros_py.network.translation import inputs_of
from poros_py.options import Options
from poros_py.report import EngineSummary
from poros_py.runtime.engine import Engine
from poros_py.runtime.route import Route
from poros_py.runtime.schedule import Schedule, Step, Value, without_tf32


class Scheduler:
    def __init__(
        self, options: Options, states: dict[int, torch.Tensor], build: Callable[[Part], Engine]
    ) -> None:
        self._options = options
        self._states = states
        self._build = build
        self._engines: list[Engine] = []
        self._held: dict[int, torch.Tensor] = {}
        self.summaries: list[EngineSummary] = []

    def route(self, graph: Graph, variant: Variant) -> Route:
        writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        targets = {write.args[0] for write in writes}
        inputs = graph.find_nodes(op="placeholder")
        # An input that was written to and returned is returned itself, as PyTorch would.
        returned = {write.args[1]: write.args[0] for write in writes if write.args[0] in inputs}
        output = graph.output_node()
        results = tuple(returned.get(result, result) for result in output.args[0])  # type: ignore[union-attr]
        output.args = (results,)
        schedule = self._schedule(graph)
        return Route(
            schedule,
            variant.outputs,
            variant.guards,
            self._options.device,
            tuple(self._engines),
            written_inputs=tuple(index for index, node in enumerate(inputs) if node in targets),
            borrowed_outputs=tuple(
                index
                for index, result in enumerate(results)
                if isinstance(result, Node) and place_of(result) is not Place.ENGINE
            ),
            owned_storages=tuple(self._held.values()),
        )

    def _schedule(self, graph: Graph) -> Schedule:
        steps: list[Step] = []
        for part in partition(graph, self._options.fallback, self._options.min_ops):
            steps += [self._engine_step(part)] if part.is_engine else map(self._step, part.nodes)
        inputs = tuple(node.name for node in graph.find_nodes(op="placeholder"))
        return Schedule(inputs, steps, self._arguments(graph.output_node().args[0]))

    def _engine_step(self, part: Part) -> Step:
        engine, inputs, outputs = self._build(part), inputs_of(part.nodes), part.outputs
        self._engines.append(engine)
        self.summaries.append(
            EngineSummary(
                tuple(str(n.target) for n in part.nodes if n.target is not operator.getitem),
                tuple(str(type_of(node)) for node in inputs),
                tuple(str(type_of(node)) for node in outputs),
                engine.plan.layers,
                len(engine.plan.data),
            )
        )
        return Step(engine, self._arguments(tuple(inputs)), {}, tuple(n.name for n in outputs))

    def _step(self, node: Node) -> Step:
        call: Any = CONTROL_FLOW.get(node.target, node.target)
        options = self._options
        if (
            options.executor == "gpu"
            and options.exact_float32
            and op_name(node) in MATMULS_AND_CONVOLUTIONS
        ):
            call = functools.partial(without_tf32, call)
        return Step(call, self._arguments(node.args), self._arguments(node.kwargs), (node.name,))

    def _arguments(self, arguments: Any) -> Any:
        return map_aggregate(arguments, self._argument)

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, torch.device):
            return self._options.device  # The trace holds the device that it was made on.
        if not isinstance(argument, Node):
            return argument
        if argument.op != "get_attr":
            return Value(argument.name)
        if "block" in argument.meta:
            return self._schedule(argument.meta["block"])
        value = attribute_of(argument)
        if isinstance(value, torch.Tensor) and id(value) not in self._held:
            device = self._options.device
            if "state" in argument.meta:
                moved = self._states.setdefault(id(value), value.to(device, copy=True))
            else:
                moved = value.to(device)
            self._held[id(value)] = moved
        return self._held.get(id(value), value)
