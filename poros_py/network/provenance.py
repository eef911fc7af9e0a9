"""Records on a lowered graph which converter or decomposition made each op and each layer."""

import functools
import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node

from poros_py.conversions import Conversion, Refusal
from poros_py.graph.metadata import Place, place_of
from poros_py.graph.origin import origin_of
from poros_py.graph.types import all_nodes

log = logging.getLogger("poros_py")


@dataclass
class _Provenance:
    stands_for: str = ""
    decompositions: tuple[str, ...] = ()
    converter: Callable[..., Any] | None = None
    layers: range = range(0)
    constants: int = 0
    """Results that are constants, which become layers only where they are used."""
    refusals: list[Refusal] = field(default_factory=list)
    """Kept on the output node, since the nodes that they are about may be gone."""


def _provenance(node: Node) -> _Provenance:
    found: _Provenance = node.meta.get("provenance") or _Provenance()
    return found


def note_decomposition(inner: Node, outer: Node, decomposition: Callable[..., Any]) -> None:
    """Records that `inner` is part of what the decomposition makes of `outer`."""
    known = _provenance(outer)
    target = str(outer.target) if hasattr(outer.target, "overloadpacket") else origin_of(outer).op
    inner.meta["provenance"] = _Provenance(
        known.stands_for or target, (*known.decompositions, name_of(decomposition))
    )


def note_layers(node: Node, converter: Callable[..., Any], layers: range, constants: int) -> None:
    known = _provenance(node)
    node.meta["provenance"] = _Provenance(
        known.stands_for, known.decompositions, converter, layers, constants
    )


def note_refusal(node: Node, converter: Callable[..., Any], reason: str, crashed: bool) -> None:
    """Records that a user's converter did not convert the node, and warns if it crashed."""
    refusal = Refusal(
        str(node.target),
        name_of(converter),
        definition_of(converter),
        reason,
        origin_of(node).location,
        crashed,
    )
    (output,) = node.graph.find_nodes(op="output")  # During a rewrite it is not the last node.
    known = output.meta.setdefault("provenance", _Provenance()).refusals
    if crashed and all(each.reason != reason for each in known):
        log.warning(
            "poros_py: %s is converted another way or left to PyTorch: %s", node.target, reason
        )
    if refusal not in known:
        known.append(refusal)


def layers_of(node: Node) -> range:
    """The indices of the layers that the node became, in its engine's network."""
    return _provenance(node).layers


def conversion_of(node: Node) -> Conversion | None:
    """What made the node's layers. None until its network is made, or if it is in no engine."""
    known = _provenance(node)
    if known.converter is None or place_of(node) is not Place.ENGINE:
        return None
    return Conversion(
        str(node.target),
        name_of(known.converter),
        definition_of(known.converter),
        len(known.layers) + known.constants,
        origin_of(node).location,
        known.stands_for,
        ", then ".join(known.decompositions),
    )


def conversions_of(graph: Graph) -> list[Conversion]:
    return list(filter(None, map(conversion_of, all_nodes(graph))))


def refusals_of(graph: Graph) -> list[Refusal]:
    return [each for node in all_nodes(graph) for each in _provenance(node).refusals]


def name_of(function: Callable[..., Any]) -> str:
    """The qualified name of a converter or a decomposition."""
    function = plain_function(function)
    module = getattr(function, "__module__", None)
    if module == "poros_py.graph.torch_private":
        return "PyTorch's composite kernel"
    return f"{module}.{function.__qualname__}".replace(".<locals>", "").removesuffix(".__call__")


def definition_of(function: Callable[..., Any]) -> str:
    """The file and line where a converter starts, its decorators included."""
    code = getattr(plain_function(function), "__code__", None)
    return "an unknown file" if code is None else f"{code.co_filename}:{code.co_firstlineno}"


def plain_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function behind decorators, a partial or a callable object."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return plain_function(function.func)
    return function if inspect.isroutine(function) else type(function).__call__
