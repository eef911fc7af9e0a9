"""Programs in a file, so that loading need not lower the graph again.

Lowering takes seconds, most of them to import PyTorch's tracer. A saved program is read only by
the very code that wrote it, so its layout is free to change.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.fx.node import map_aggregate

from poros_py.builder.keys import Keys, machine_key
from poros_py.conversions import Conversion, Refusal
from poros_py.network.registry import has_users_converters
from poros_py.network.weight_parts import WeightParts
from poros_py.overrides import Overrides
from poros_py.program import Block, EngineSpec, Program, Step, Value, Weight
from poros_py.report import Fallback
from poros_py.saving.ops import name_of_op, op_named
from poros_py.saving.values import decoded, encoded

SavedProgram = tuple[Program, list[Keys]]
"""A program, and the keys of its engines' plans."""
_PLAIN = ("written_inputs", "borrowed_outputs", "rewrites", "rungs", "why_no_ladder")
_RECORDS = {"fallbacks": Fallback, "conversions": Conversion, "refusals": Refusal}


def lowering_key(device: torch.device) -> str | None:
    """A key that is equal wherever a graph is sure to give the same program.

    The simulator has none, since it needs the networks.
    """
    if device.type != "cuda" or has_users_converters():
        return None
    return machine_key(device, _own_code(), str(torch.__version__))


@functools.cache
def _own_code() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def encoded_program(saved: SavedProgram, name_of: Callable[[Weight], str]) -> Any:
    """The program as JSON values. `name_of` gives a weight's place in the file."""

    def argument(value: Any) -> Any:
        if isinstance(value, Block):
            return {"block": block(value)}
        if isinstance(value, Weight):
            return {"weight": (name_of(value), value.is_state, value.value.is_complex())}
        return {"value": value.name} if isinstance(value, Value) else value

    def block(each: Block) -> Any:
        steps = [
            (op, *map_aggregate((x.args, x.kwargs), argument), x.results, x.without_tf32)
            for x in each.steps
            for op in [x.op if type(x.op) is int else name_of_op(x.op)]
        ]
        return each.inputs, steps, map_aggregate(each.outputs, argument)

    def weight_parts(parts: WeightParts) -> Any:
        return *(argument(Weight(each, False)) for each in parts[:2]), *parts[2:]

    program, keys = saved
    records = {name: list(map(dataclasses.astuple, getattr(program, name))) for name in _RECORDS}
    plain = {name: getattr(program, name) for name in _PLAIN}
    engines = [
        spec._replace(bound={name: weight_parts(x) for name, x in spec.bound.items()})
        for spec in program.engines
    ]
    return encoded([block(program.block), engines, keys, plain, records])


def decoded_program(
    data: Any, overrides: Overrides, tensor_named: Callable[[str, bool], torch.Tensor]
) -> SavedProgram:
    """The program from JSON values. `tensor_named` is also told if the tensor is complex."""

    def argument(value: Any) -> Any:
        match value:
            case {"block": inner}:
                return block(*inner)
            case {"weight": (name, is_state, is_complex)}:
                return Weight(tensor_named(name, is_complex), is_state)
            case {"value": name}:
                return Value(name)
            case list() | tuple():
                return type(value)(map(argument, value))
            case slice():
                return slice(*map(argument, (value.start, value.stop, value.step)))
        return value

    def step(op: Any, args: Any, kwargs: Mapping[str, Any], *rest: Any) -> Step:
        named = {name: argument(value) for name, value in kwargs.items()}
        return Step(op if type(op) is int else op_named(op), argument(args), named, *rest)

    def block(inputs: Any, steps: Any, outputs: Any) -> Block:
        return Block(inputs, [step(*each) for each in steps], argument(outputs))

    def bound(listed: Mapping[str, Any]) -> dict[str, WeightParts]:
        return {
            name: WeightParts(argument(source).value, argument(step).value, *rest)
            for name, (source, step, *rest) in listed.items()
        }

    main, engines, keys, plain, records = decoded(data)
    lists: Any = {name: [kind(*each) for each in records[name]] for name, kind in _RECORDS.items()}
    specs = [spec._replace(bound=bound(spec.bound)) for spec in map(EngineSpec._make, engines)]
    program = Program(block(*main), specs, overrides, **plain, **lists)
    return program, [Keys(*each) for each in keys]
