"""The one plan of a fully converted model, with what a C++ program needs to call it."""

from typing import Any

from poros_py.assembly.assembler import Assembly
from poros_py.assembly.recipe import Recipe
from poros_py.errors import PorosError
from poros_py.graph.signature import Slot
from poros_py.graph.symbols import bounds, corner
from poros_py.graph.types import dtype_name, type_of
from poros_py.network.binding import trt
from poros_py.runtime.engine import Engine
from poros_py.runtime.schedule import Value


def sole_plan(recipe: Recipe, assemblies: list[Assembly]) -> tuple[bytes, dict[str, Any]]:
    if reason := _why_not_one_plan(assemblies):
        raise PorosError(f"{recipe.name} is not one plan: {reason}; `save` keeps any model")
    (assembly,), (variant,) = assemblies, recipe.variants
    schedule, signature = assembly.route.schedule, recipe.signature
    (step,), (engine,) = schedule.steps, assembly.route.engines
    types = {node.name: type_of(node) for node in assembly.graph.nodes}

    def described(tensor: str, name: str, value: Value) -> dict[str, Any]:
        type = types[value.name]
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

    arguments = dict(zip(schedule.inputs, signature.inputs, strict=True))
    tensors = dict(zip(step.results, engine.plan.outputs, strict=True))
    results = [leaf.name for leaf in variant.outputs.leaves if type(leaf) is Slot]
    inputs = zip(engine.plan.inputs, step.args, strict=True)
    outputs = zip(results, schedule.outputs, strict=True)
    return engine.plan.data, {
        "tensorrt": f"{trt.__name__} {trt.__version__}",
        "inputs": [described(tensor, arguments[value.name], value) for tensor, value in inputs],
        "outputs": [described(tensors[value.name], name, value) for name, value in outputs],
        "conditions": recipe.conditions,
    }


def _why_not_one_plan(assemblies: list[Assembly]) -> str | None:
    if len(assemblies) > 1:
        return f"it takes {len(assemblies)} graph variants within the range of its inputs"
    route, fallbacks = assemblies[0].route, assemblies[0].fallbacks
    if fallbacks:
        return f"PyTorch runs {fallbacks[0]}"
    steps = route.schedule.steps
    if len(steps) != 1 or not isinstance(engine := steps[0].call, Engine):
        return f"it has {len(route.engines)} engines among {len(steps)} steps"
    made = list(map(Value, steps[0].results))
    if not all(type(each) is Value and each in made for each in route.schedule.outputs):
        return "it returns an input, a weight or a number"
    if len(steps[0].args) != len(engine.plan.inputs) or not all(
        type(x) is Value for x in steps[0].args
    ):
        return "it reads a buffer, or only the size of an input"
    return None
