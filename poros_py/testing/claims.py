"""Checks that a converter under test really made layers, and says why if it did not."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from poros_py.conversions import Refusal
from poros_py.graph.torch_private import OpOverload, schema_of
from poros_py.network.provenance import definition_of, name_of
from poros_py.network.registry import claims_of, converter_for, load_entry_points
from poros_py.report import Fallback, Report
from poros_py.testing.failures import CheckFailed

MAX_LISTED = 12


def ops_of(converter: Any) -> tuple[Callable[..., Any], list[OpOverload]]:
    """The converter as it was registered, and the overloads that it converts. Fails if none."""
    __tracebackhide__ = True
    if (
        isinstance(converter, OpOverload)
        or hasattr(converter, "overloads")
        or not callable(converter)
    ):
        raise CheckFailed(f"{converter!r} is not a converter; give the function under @converter")
    load_entry_points()
    converter, claimed = claims_of(converter)
    if ops := [op for op in claimed if converter_for(op) is converter]:
        return converter, ops
    if not claimed:
        why = "it is not registered; put @poros.converter(torch.ops...) above it"
    elif schema_of(claimed[0]).is_mutable:
        why = f"{claimed[0]} writes in place, and a graph holds only ops that return a new tensor"
    elif (winner := converter_for(claimed[0])) is not None:
        why = f"{claimed[0]} is converted by {_named(winner)}, which has taken its place"
    else:
        why = "it is no longer registered"
    raise CheckFailed(f"{_named(converter)} is never called: {why}")


def why_no_layers(converter: Any, report: Report, captured: Collection[str]) -> str | None:
    """Why the converter made none of the engines' layers. `captured` has the model's ops."""
    converter, overloads = ops_of(converter)
    ops, named = list(map(str, overloads)), _named(converter)
    own = [each for each in report.conversions if each.op in ops]
    if any(each.layers for each in own):
        return None
    if own:
        return f"{named} made no layer for {own[0].op}: it returns an operand as it is"
    stand_in = next((each for each in report.conversions if each.stands_for in ops), None)
    instead = f"; {stand_in.decomposition} took its place" if stand_in else ""
    refused: list[Refusal | Fallback] = [*report.refusals, *report.fallbacks]
    if first := next((each for each in refused if each.op in ops), None):
        return f"{named} made no layer: it declined {first.op} ({first.reason}){instead}"
    if stand_in:
        return f"{named} made no layer for {stand_in.stands_for}{instead}"
    if folded := [op for op in ops if op in captured]:
        return (
            f"{named} is never called: {folded[0]} is computed at compile time from constants, "
            "or its result is not used; make an operand an input of the model"
        )
    held = [*captured, *(each.op for each in report.conversions)]
    packets = {op.rpartition(".")[0] for op in ops}
    kin = [op for op in held if op.rpartition(".")[0] in packets]
    return (
        f"{named} is never called: it is registered for {_listed(ops)}, "
        f"but the graph holds {_listed(kin or held) or 'no op'}"
    )


def _named(converter: Callable[..., Any]) -> str:
    return f"{name_of(converter)} ({definition_of(converter)})"


def _listed(ops: Iterable[str]) -> str:
    names = list(dict.fromkeys(ops))
    more = f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else ""
    return ", ".join(names[:MAX_LISTED]) + more
