"""A captured model's own graphs, run in PyTorch, as the oracle where the source is not at hand."""

import dataclasses

import torch

from poros_py.capture.captured_model import CapturedModel
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.frontends.source import Source
from poros_py.graph.inputs import Input
from poros_py.graph.symbols import corner
from poros_py.graph.variant import Variant
from poros_py.lowering import lower
from poros_py.overrides import Overrides
from poros_py.runtime.dispatch import Dispatcher
from poros_py.runtime.executable import Executable


def graph_as_source(captured: CapturedModel) -> tuple[CompileInputs, list[Variant]]:
    """The source with its inputs, and the variants as trials of that source need them."""
    signature, device = captured.signature, captured.options.device
    states: dict[int, torch.Tensor] = {}
    executables = [
        Executable(lower(variant, captured.options, overrides), (), variant, device, states)
        for variant, nodes in zip(captured.variants, captured.nodes, strict=True)
        for overrides in [Overrides().with_torch(range(len(nodes)), "the oracle")]
    ]
    reference = Dispatcher(signature, executables, device)
    source = Source(captured.name, "PyTorch", torch.nn.Module(), reference)
    given = captured.examples or [
        Input(min=shape, max=shape, dtype=type.dtype)
        for type in signature.inputs.values()
        for shape in [type.shape_at(corner(signature.ranges, "min"))]
    ]
    written = tuple(states.values())
    variants = [dataclasses.replace(each, written=written) for each in captured.variants]
    return CompileInputs(source, signature, given, device), variants
