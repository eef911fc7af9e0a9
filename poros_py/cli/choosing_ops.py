"""From a word on the command line to the overload that a converter is to be written for."""

import difflib
import logging
import re
from collections.abc import Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import torch

from poros_py.api import compile
from poros_py.cli.models import import_first, imported
from poros_py.errors import PorosError, Unsupported, first_line
from poros_py.graph.torch_private import (
    OpOverload,
    OpOverloadPacket,
    is_kernel,
    operator_names,
    schema_of,
)
from poros_py.network.provenance import definition_of, name_of
from poros_py.network.registry import ENTRY_POINTS, converter_for, overriding
from poros_py.testing.calls import Call
from poros_py.testing.examples import best_example, guessed_calls, guessed_example, opinfo_calls

_PROBE = "it is yet to be written"

log = logging.getLogger("poros_py")


def chosen_op(word: str, modules: Sequence[str]) -> tuple[OpOverload, list[str], list[str]]:
    """The overload, the modules to import so that it is defined, and what the user should know."""
    if word.startswith("pd_op."):
        raise PorosError(f"{word} is Paddle's, and needs a rule, not a converter: see paddle_rule")
    name = word.removeprefix("torch.ops.").replace("::", ".")
    if name.startswith(("torch.", "F.")):  # Most functions have an op of their own name.
        name = re.sub(r"^(F|torch(\.nn\.functional|\.Tensor)?)\.", "", name).replace(".", "_")
    if not re.fullmatch(r"\w+(\.\w+){0,2}", name, re.ASCII):
        raise PorosError(f"{word!r} is not an op's name; give one such as aten.sinc.default")
    parts = name.split(".")
    if len(parts) == 1 or (len(parts) == 2 and f"aten::{parts[0]}" in operator_names()):
        parts.insert(0, "aten")
    imports = _define(parts, modules)
    packet = getattr(getattr(torch.ops, parts[0]), parts[1])
    overloads = [getattr(packet, each) for each in packet.overloads()]
    if len(parts) == 3 and parts[2] not in packet.overloads():
        usable = [each for each in overloads if _why_no_converter(each) is None] or overloads
        raise PorosError(f"{packet} has no overload {parts[2]}; name one of {_listed(usable)}")
    asked = overloads if len(parts) == 2 else [getattr(packet, parts[2])]
    possible = [each for each in asked if _why_no_converter(each) is None]
    if not possible:
        first = min(asked, key=lambda each: not is_kernel(each))
        raise PorosError(f"{first} cannot have a converter: {_why_no_converter(first)}")
    op = min(possible, key=lambda each: not str(each).endswith((".default", ".Tensor")))
    others = [each for each in possible if each is not op]
    return op, imports, [f"{packet} has other overloads: {_listed(others)}."] if others else []


def _define(parts: Sequence[str], modules: Sequence[str]) -> list[str]:
    """Imports what defines the op, and gives those modules' names."""
    qualified = f"{parts[0]}::{parts[1]}"
    import_first(modules)
    names = [Path(each).stem if each.endswith(".py") else each for each in modules]
    if bad := [each for each in names if not all(map(str.isidentifier, each.split(".")))]:
        raise PorosError(f"the stub could not import {bad[0]}; rename it to a valid module name")
    for entry in entry_points(group=ENTRY_POINTS):
        if qualified not in operator_names():
            imported(entry.module)
            names += [entry.module] if qualified in operator_names() else []
    if qualified not in (known := operator_names()):
        close = difflib.get_close_matches(qualified, known, cutoff=0.8)
        close += sorted(each for each in known if each.endswith(f"_{parts[1]}"))
        hint = f"Did you mean {' or '.join(close[:3]).replace('::', '.')}? " if close else ""
        raise PorosError(
            f"there is no op {parts[0]}.{parts[1]}. {hint}"
            "For a custom op, name its module with --import"
        )
    return names


def _why_no_converter(op: OpOverload) -> str | None:
    schema = schema_of(op)
    if not is_kernel(op):
        return "only TorchScript has it, and it never reaches the graph"
    if schema.is_mutable:
        twins = _out_of_place(op)
        instead = f"a graph holds {twins[0]} instead, so name that" if twins else ""
        return f"it writes in place, and {instead or 'an engine cannot; give it a new result'}"
    if not schema.returns or any("Tensor" not in str(each.type) for each in schema.returns):
        return "an engine can return only tensors"
    switches = {"train", "training", "dropout_p"} & {each.name for each in schema.arguments}
    if torch.Tag.nondeterministic_seeded in op.tags and not switches:
        return "it draws random numbers, which only PyTorch can match"
    if "Dimname" in str(schema) or "str dim" in str(schema):
        return "named axes never reach the graph"
    return None


def _out_of_place(op: OpOverload) -> list[OpOverload]:
    """The overloads that do the same to the same arguments, with a new tensor as the result."""
    packet = getattr(getattr(torch.ops, op.namespace), _plain_name(op), None)
    if not isinstance(packet, OpOverloadPacket):
        return []
    wanted = [(x.name, str(x.type)) for x in schema_of(op).arguments if not x.is_out]
    return [
        twin
        for twin in (getattr(packet, name) for name in packet.overloads())
        if not schema_of(twin).is_mutable
        and [(x.name, str(x.type)) for x in schema_of(twin).arguments] == wanted
    ]


def _plain_name(op: OpOverload) -> str:
    return str(op).split(".")[1].removesuffix("_")


def _listed(overloads: Sequence[Any]) -> str:
    return ", ".join(map(str, overloads))


def example_for(op: OpOverload) -> tuple[Call, str | None, list[str]]:
    """One call of the op, its OpInfo entry, and notes. Raises if no converter would be called."""
    log.debug("Looking for samples of %s", op)
    notes, found = [], None
    try:
        found = opinfo_calls(op)
    except PorosError as error:
        notes.append(f"The tests have no OpInfo samples: {error}.")
    example = best_example(found[1]) if found else guessed_example(op)
    if example is None:
        notes.append("PyTorch refused every guess at its arguments, so give the test valid ones.")
        return next(guessed_calls(op)), None, notes
    if (existing := converter_for(op)) is not None:
        notes.append(f"Yours will win over {name_of(existing)} ({definition_of(existing)}).")
    log.debug("Trying %s", op)
    return example, found and found[0], notes + _probed(example)


def _probed(example: Call) -> list[str]:
    """Compiles the example with a converter that declines, to learn whether one is called."""
    op = example.op
    if not example.inputs:
        return ["It has no tensor operand, so it is a constant unless one of its sizes varies."]

    def probe(net: Any, *_: Any, **__: Any) -> None:
        raise Unsupported(_PROBE)

    def model(*inputs: torch.Tensor) -> Any:
        return example.with_inputs(inputs)()

    try:
        with overriding(op, probe):
            settings: dict[str, Any] = {"executor": "simulator", "verify": False, "cache": False}
            report = compile(model, tuple(example.inputs), **settings).report
    except PorosError as error:
        return [f"As it is, the op cannot be compiled at all: {first_line(error)}"]
    reasons = [each.reason for each in report.refusals if each.op == str(op)]
    if _PROBE in reasons:
        decomposes = not report.fallbacks and converter_for(op) is None
        return ["It already converts through a decomposition; yours will win."] * decomposes
    reasons += [each.reason for each in report.fallbacks if each.op == str(op)]
    held = [each.stands_for or each.op for each in report.conversions]
    held = list(dict.fromkeys([*held, *(each.op for each in report.fallbacks)]))
    instead = (
        f"a graph holds {_listed(held)} instead, so name that" if held else "it is traced away"
    )
    raise PorosError(f"a converter of {op} would never be called: {[*reasons, instead][0]}")
