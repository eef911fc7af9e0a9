"""The one plan of a fully converted model, with what a C++ program needs to call it."""

import dataclasses
from typing import Any

from poros_py.capture.captured_model import CapturedModel
from poros_py.errors import PorosError
from poros_py.graph.signature import Slot
from poros_py.graph.symbols import bounds, corner
from poros_py.graph.types import dtype_name
from poros_py.network.binding import trt
from poros_py.overrides import Profiles
from poros_py.program import Program, Value
from poros_py.runtime.executable import Executable


def self_contained(captured: CapturedModel, executables: list[Executable]) -> CapturedModel | None:
    """What to compile for a plan with all of its weights and one profile, if the present is not."""
    programs = [each.program for each in executables]
    if _why_not_one_plan(programs) or not ((spec := programs[0].engines[0]).bound or spec.pinned):
        return None
    options = dataclasses.replace(captured.options, binds_weights=False)
    overrides = [dataclasses.replace(each, profiles=Profiles()) for each in captured.overrides]
    return dataclasses.replace(captured, options=options, overrides=overrides)


def sole_plan(
    captured: CapturedModel, executables: list[Executable]
) -> tuple[bytes, dict[str, Any]]:
    if reason := _why_not_one_plan([each.program for each in executables]):
        raise PorosError(f"{captured.name} is not one plan: {reason}; `save` keeps any model")
    (executable,), (variant,) = executables, captured.variants
    block, (engine,) = executable.program.block, executable.engines
    (step,), types = block.steps, engine.spec.inputs | engine.spec.outputs

    def described(tensor: str, name: str) -> dict[str, Any]:
        type = types[tensor]
        limits = [bounds(size, variant.ranges) for size in type.shape]
        return {
            "tensor": tensor,
            "name": name,
            "dtype": dtype_name(type.dtype),
            "shape": [size if isinstance(size, int) else str(size) for size in type.shape],
            "min": [low for low, _ in limits],
            "opt": list(type.shape_at(corner(variant.ranges, "opt"))),
            "max": [high for _, high in limits],
        }

    arguments = dict(zip(block.inputs, captured.signature.inputs, strict=True))
    tensors = dict(zip(step.results, engine.spec.outputs, strict=True))
    results = [leaf.name for leaf in variant.outputs.leaves if type(leaf) is Slot]
    inputs = zip(engine.spec.inputs, step.args, strict=True)
    outputs = zip(results, block.outputs, strict=True)
    return engine.plan.data, {
        "tensorrt": f"{trt.__name__} {trt.__version__}",
        "inputs": [described(tensor, arguments[value.name]) for tensor, value in inputs],
        "outputs": [described(tensors[value.name], name) for name, value in outputs],
        "conditions": captured.conditions,
    }


def _why_not_one_plan(programs: list[Program]) -> str | None:
    if len(programs) > 1:
        return f"it takes {len(programs)} graph variants within the range of its inputs"
    (program,), steps = programs, programs[0].block.steps
    if program.fallbacks:
        return f"PyTorch runs {program.fallbacks[0]}"
    if len(steps) != 1 or type(steps[0].op) is not int:
        return f"it has {len(program.engines)} engines among {len(steps)} steps"
    if program.engines[0].carried or not all(type(each) is Value for each in steps[0].args):
        return "it reads a buffer, or only the size of an input"
    return None if program.sole_step() else "it returns an input, a weight or a number"
