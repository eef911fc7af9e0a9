"""Lays a lowered graph out as a program, with a network for each of its engines."""

import itertools
import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from poros_py.errors import Unsupported
from poros_py.graph.check_op import assume
from poros_py.graph.importing import is_assumption
from poros_py.graph.metadata import (
    Place,
    attribute_of,
    block_of,
    key_of,
    place_of,
    ranges_of,
    reason_of,
    state_of,
)
from poros_py.graph.origin import origin_of
from poros_py.graph.symbols import Ranges
from poros_py.graph.types import TensorType, all_nodes, constant_of, type_of
from poros_py.lowering.chains import chain_cuts
from poros_py.lowering.partition import Part, partition
from poros_py.lowering.precision import MATMULS_AND_CONVOLUTIONS, op_name
from poros_py.lowering.profiles import gains_from_pinning
from poros_py.network.provenance import conversions_of, refusals_of
from poros_py.network.reading import record_of
from poros_py.network.records import NetworkRecord
from poros_py.network.translation import ConversionFailed, inputs_of, translate
from poros_py.options import Options
from poros_py.overrides import Overrides
from poros_py.program import Block, EngineSpec, Failure, Program, Step, Value, Weight, explained

_SHARE_IN_PLAN = 0.35


def program_of(
    graph: Graph, ranges: Ranges, options: Options, overrides: Overrides, rewrites: list[str]
) -> Program:
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    targets = {write.args[0] for write in writes}
    inputs = graph.find_nodes(op="placeholder")
    # An input that was written to and returned is returned itself, as PyTorch would.
    returned = {write.args[1]: write.args[0] for write in writes if write.args[0] in inputs}
    output = graph.output_node()
    results = tuple(returned.get(result, result) for result in output.args[0])  # type: ignore[union-attr]
    output.args = (results,)
    layout = _Layout(options, overrides)
    block = layout.block(graph, ranges)
    in_torch = (node for node in all_nodes(graph) if place_of(node) is Place.TORCH)
    return Program(
        block,
        layout.engines,
        overrides,
        written_inputs=tuple(index for index, node in enumerate(inputs) if node in targets),
        borrowed_outputs=tuple(
            index
            for index, result in enumerate(results)
            if isinstance(result, Node) and place_of(result) is not Place.ENGINE
        ),
        fallbacks=[explained(node, reason_of(node)) for node in in_torch],
        rewrites=rewrites,
        conversions=conversions_of(graph),
        refusals=refusals_of(graph),
        networks=layout.networks,
        graph=graph,
    )


class _Layout:
    """Makes a block of each graph, and gathers the engines of all of them."""

    def __init__(self, options: Options, overrides: Overrides) -> None:
        self._ranges: Ranges = {}
        """Those of the block that is being laid out."""
        self._options, self._cuts = options, overrides.cuts
        self._pinned = (*overrides.profiles.pinned, *overrides.profiles.warm)
        self.engines: list[EngineSpec] = []
        self.networks: list[NetworkRecord] = []

    def block(self, graph: Graph, ranges: Ranges) -> Block:
        outer, self._ranges = self._ranges, ranges
        steps: list[Step] = []
        for part in partition(graph, self._options.fallback, self._options.min_ops, self._cuts):
            steps += [self._engine_step(part)] if part.is_engine else map(self._step, part.nodes)
        inputs = tuple(node.name for node in graph.find_nodes(op="placeholder"))
        self._ranges = outer
        return Block(inputs, steps, self._arguments(graph.output_node().args[0]))

    def _engine_step(self, part: Part) -> Step:
        options, inputs, outputs = self._options, inputs_of(part.nodes), part.outputs
        ops = [node for node in part.nodes if node.target is not operator.getitem]
        keys = tuple(dict.fromkeys(map(key_of, ops or part.nodes)))
        bound_from = _bound_from(part) if options.binds_weights else None
        pinned = self._pinned if gains_from_pinning(part.nodes) else ()
        try:
            net = translate(
                part.nodes, outputs, self._ranges, options.exact_float32, bound_from, pinned
            )
        except Unsupported as error:
            is_known = isinstance(error, ConversionFailed)
            raise Failure((key_of(error.node),) if is_known else keys, str(error)) from error  # type: ignore[attr-defined]
        network = record_of(net, with_types=options.simulates)
        carried = tuple(net.sizes.carried)
        types = [*map(type_of, inputs), *(TensorType(torch.bool, (size,)) for size in carried)]
        spec = EngineSpec(
            tuple(str(node.target) for node in ops),
            keys,
            dict(zip(network.profile, types, strict=True)),
            dict(zip(network.outputs, map(type_of, outputs), strict=True)),
            carried,
            tuple(tuple(opt) for _, opt, _ in network.profile.values()),
            any(low != high for low, _, high in network.profile.values()),
            net.raw.num_layers,
            chain_cuts(network.layers, {node.name: key_of(node) for node in ops}),
            network.bound,
        )
        if network.native is None:
            net.weights.clear()  # The network is in a cycle, which would keep them for a while.
        self.engines.append(spec)
        self.networks.append(network)
        results = tuple(node.name for node in outputs)
        return Step(len(self.engines) - 1, self._arguments(tuple(inputs)), {}, results)

    def _step(self, node: Node) -> Step:
        is_exact = self._options.exact_float32 and op_name(node) in MATMULS_AND_CONVOLUTIONS
        args, kwargs = self._arguments((node.args, node.kwargs))
        if is_assumption(node):
            return Step(assume, (args[0], _if_broken(node)), {}, (node.name,))
        return Step(node.target, args, kwargs, (node.name,), is_exact)

    def _arguments(self, arguments: Any) -> Any:
        return map_arg(arguments, self._argument)

    def _argument(self, node: Node) -> Any:
        if node.op != "get_attr":
            return Value(node.name)
        if block := block_of(node):
            return self.block(block, ranges_of(node) or self._ranges)
        value = attribute_of(node)
        return Weight(value, state_of(node) is not None) if torch.is_tensor(value) else value


def _if_broken(assumption: Node) -> str:
    condition = str(assumption.args[1]).partition("expression ")[2].rpartition(" on node ")[0]
    return (
        f"an assertion failed: the graph needs {condition} of what depends on a tensor's values "
        f"at {origin_of(assumption).location}; if the model takes this call, as by broadcasting "
        "a size of 1, use poros.optimize, which runs such calls in PyTorch"
    )


def _bound_from(part: Part) -> int:
    """The size from which a matmul's weight is left out of the plan.

    The smallest third stays in. TensorRT merges matmuls of one input only if their weights are
    constants, which makes BERT 19% faster at batch 1.
    """
    operands = {operand for node in part.nodes for operand in node.all_input_nodes}
    sizes = sorted(each.numel() for each in map(constant_of, operands) if each is not None)
    share, sums = _SHARE_IN_PLAN * sum(sizes), itertools.accumulate(sizes)
    return next((size for size, below in zip(sizes, sums, strict=True) if below > share), 0)
