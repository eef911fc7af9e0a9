"""From a model and its inputs to a captured model."""

from torch.fx import Graph

from poros_py.capture.captured_model import CapturedModel
from poros_py.capture.tracing import Tracer
from poros_py.capture.value_checks import add_value_checks
from poros_py.capture.variants import capture
from poros_py.errors import PorosError
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.graph.inputs import on_host
from poros_py.graph.torch_private import OpOverload, schema_of
from poros_py.graph.types import all_nodes, draws_random_numbers, is_random, remove_dead_nodes
from poros_py.options import Options
from poros_py.overrides import Overrides


def capture_model(given: CompileInputs, options: Options) -> CapturedModel:
    tracer = Tracer(given)
    try:
        found = capture(tracer, given.signature.ranges)
    except PorosError as error:
        if given.source.framework == "PyTorch" and given.source.inputs is None:
            error.args = (
                f"{error}; or let poros.optimize(model, run) compile the parts that it can",
            )
        raise
    _drop_unused_draws([variant.graph for variant in found.variants])
    if options.checks:
        add_value_checks(found.variants)
    tracer.constant_inputs.add_checks(found.variants)
    return CapturedModel(
        given.source.name,
        given.signature,
        found.variants,
        [Overrides() for _ in found.variants],
        options,
        list(map(str, found.requirements)),
        tracer.unused_weights(found.variants),
        given.device,
        examples=list(map(on_host, given.given)),
    )


def _drop_unused_draws(graphs: list[Graph]) -> None:
    """Drops the random numbers if none is used. Else each matters, as it moves the generator on."""
    if not any(map(draws_random_numbers, graphs)):
        for graph in graphs:
            for node in [node for node in all_nodes(graph) if is_random(node)]:
                if isinstance(node.target, OpOverload) and not schema_of(node.target).is_mutable:
                    node.graph.erase_node(node)
            remove_dead_nodes(graph)
