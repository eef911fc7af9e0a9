"""From a model and its inputs to a captured model."""

from poros_py.capture.captured_model import CapturedModel
from poros_py.capture.tracing import Tracer
from poros_py.capture.value_checks import add_value_checks
from poros_py.capture.variants import capture
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.graph.inputs import on_host
from poros_py.options import Options
from poros_py.overrides import Overrides


def capture_model(given: CompileInputs, options: Options) -> CapturedModel:
    tracer = Tracer(given.source, given.signature, given.input_devices)
    found = capture(tracer, given.signature.ranges)
    if options.checks:
        add_value_checks(found.variants)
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
