"""What lowering came to for a graph that is one engine, so that loading need not lower it again.

Lowering takes seconds, most of them to import PyTorch's tracer.
"""

import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.fx import Graph

from poros_py.assembly.assembler import Assembly, Overrides
from poros_py.errors import PorosError
from poros_py.graph.metadata import annotate
from poros_py.graph.types import TensorType, type_of
from poros_py.graph.variant import Variant
from poros_py.network.plan import Plan
from poros_py.network.registry import has_users_converters
from poros_py.report import EngineSummary
from poros_py.runtime.engine import Engine, Prebuilt, Site
from poros_py.runtime.keys import Keys, machine_key
from poros_py.runtime.route import Route
from poros_py.runtime.schedule import Schedule, Step, Value


class Shortcut(NamedTuple):
    """Plain values alone, so that a file can hold it."""

    types: dict[str, TensorType]
    inputs: tuple[str, ...]
    operands: list[str]
    results: tuple[str, ...]
    outputs: list[str]
    keys: tuple[str, ...]
    plan: tuple[Any, ...]
    summary: tuple[Any, ...]
    rewrites: list[str]


def lowering_key(device: torch.device) -> str | None:
    """Equal wherever a graph is sure to give the same engine. The simulator needs the network."""
    if device.type != "cuda" or has_users_converters():
        return None
    return machine_key(device, _own_code(), str(torch.__version__))


@functools.cache
def _own_code() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def shortcut_of(assembly: Assembly) -> Shortcut | None:
    schedule = assembly.route.schedule
    if schedule.sole_engine() is None:
        return None
    (step,), (engine,), (summary,) = schedule.steps, assembly.route.engines, assembly.engines
    plan, names = engine.plan, {*schedule.inputs, *step.results}
    if engine.keys is None or len(step.args) != len(plan.inputs):
        return None
    return Shortcut(
        {node.name: type_of(node) for node in assembly.graph.nodes if node.name in names},
        schedule.inputs,
        [value.name for value in step.args],
        step.results,
        [value.name for value in schedule.outputs],
        tuple(engine.keys),
        dataclasses.astuple(plan)[1:],
        dataclasses.astuple(summary),
        assembly.rewrites,
    )


def assembly_by(
    shortcut: Shortcut, variant: Variant, overrides: Overrides, site: Site
) -> Assembly | None:
    """None if the plan does not load. Its graph has only the types of the inputs and results."""
    keys = Keys(*shortcut.keys)
    if (data := site.store.get(keys.plan)) is None:
        return None
    dtypes = [shortcut.types[name].dtype for name in shortcut.operands]
    try:
        engine = Engine(Prebuilt(keys, Plan(data, *shortcut.plan), dtypes), site)
    except PorosError:
        return None
    graph = Graph()
    for name, type in shortcut.types.items():
        node = graph.placeholder(name)
        node.name = name
        annotate(node, type=type)
    step = Step(engine, tuple(map(Value, shortcut.operands)), {}, shortcut.results)
    schedule = Schedule(shortcut.inputs, [step], tuple(map(Value, shortcut.outputs)))
    device = site.pool.device
    route = Route(schedule, variant.outputs, variant.guards, device, (engine,), (), (), ())
    return Assembly(route, graph, overrides, [EngineSummary(*shortcut.summary)], shortcut.rewrites)
