"""Captured graphs as JSON, with their weights set aside."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from poros_py.errors import PorosError
from poros_py.graph.guards import Guard
from poros_py.graph.metadata import annotate, attribute_of, make_state, metadata, names_of, state_of
from poros_py.graph.origin import Origin
from poros_py.graph.pytrees import outline_of, tree_of
from poros_py.graph.signature import Layout
from poros_py.graph.symbols import Range, Ranges
from poros_py.graph.variant import Variant
from poros_py.saving.ops import name_of_op, op_named
from poros_py.saving.values import decoded, encoded


class GraphWriter:
    """Encodes graphs, and gathers their tensors."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._keys: dict[int, str] = {}

    def variant(self, variant: Variant) -> Any:
        return {
            "graph": self._graph(variant.graph),
            "outputs": encoded_layout(variant.outputs),
            "ranges": encoded_ranges(variant.ranges),
            "guards": list(map(_encoded_guard, variant.guards)),
        }

    def _graph(self, graph: Graph) -> list[Any]:
        return list(map(self._node, graph.nodes))

    def _node(self, node: Node) -> Any:
        meta = metadata(node)
        data = {"name": node.name, "type": encoded(meta.get("type"))}
        if node.op == "placeholder":
            return {"kind": "input", **data}
        if node.op == "output":
            return {"kind": "output", **data, "results": encoded(node.args[0])}
        if node.op == "call_function":
            origin = meta.get("origin")
            return {
                "kind": "call",
                **data,
                "op": name_of_op(node.target),
                "args": encoded(list(node.args)),
                "kwargs": {name: encoded(value) for name, value in node.kwargs.items()},
                "origin": origin and [origin.op, origin.location, origin.call],
                **({"number": encoded(meta["number"])} if "number" in meta else {}),
            }
        if "block" in meta:
            return {"kind": "block", **data, "graph": self._graph(meta["block"])}
        kind = next((each for each in ("constant", "state") if each in meta), None)
        if kind is None:
            raise PorosError(
                f"the model cannot be saved: it holds a {type(meta['object']).__name__}"
            )
        return {
            "kind": kind,
            **data,
            "tensor": self.key(attribute_of(node)),
            "names": names_of(node),
        }

    def key(self, value: torch.Tensor) -> str:
        """The name of the tensor in the file, to which it is added if it is new."""
        if id(value) not in self._keys:
            key = self._keys[id(value)] = f"weights/{len(self._keys)}"
            plain = value.resolve_conj().resolve_neg()
            dense = plain.to("cpu", memory_format=torch.contiguous_format, copy=True)
            self.tensors[key] = torch.view_as_real(dense) if dense.is_complex() else dense
        return self._keys[id(value)]


class GraphReader:
    """Decodes graphs, whose tensors are those of a file."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = tensors
        self._complex: dict[str, torch.Tensor] = {}

    def variant(self, data: Any) -> Variant:
        guards = tuple(map(_decoded_guard, data["guards"]))
        graph, outputs = self._graph(data["graph"]), decoded_layout(data["outputs"])
        states = tuple(each for each in map(state_of, graph.nodes) if each is not None)
        return Variant(graph, outputs, decoded_ranges(data["ranges"]), guards, states)

    def _graph(self, nodes: list[Any]) -> Graph:
        graph = Graph()
        made: dict[str, Node] = {}
        for data in nodes:
            node = made[data["name"]] = self._node(graph, data, made)
            annotate(node, type=decoded(data["type"]))
        graph.output_node()  # Raises if there is none.
        return graph

    def _node(self, graph: Graph, data: Any, made: dict[str, Node]) -> Node:
        kind, name = data["kind"], data["name"]
        if kind == "input":
            node = graph.placeholder(name)
        elif kind == "output":
            node = graph.output(decoded(data["results"], made))
        elif kind == "call":
            args = tuple(decoded(data["args"], made))
            kwargs = {key: decoded(value, made) for key, value in data["kwargs"].items()}
            node = graph.create_node("call_function", op_named(data["op"]), args, kwargs, name)
            if data["origin"]:
                annotate(node, origin=Origin(*data["origin"]))
            if "number" in data:
                annotate(node, number=decoded(data["number"]))
        elif kind == "block":
            node = graph.create_node("get_attr", "block", name=name)
            annotate(node, block=self._graph(data["graph"]))
        elif kind in ("constant", "state"):
            node = graph.create_node("get_attr", "constant", name=name)
            annotate(node, constant=self._tensor(data), names=list(data["names"]))
            if kind == "state":
                make_state(node)
        else:
            raise ValueError(f"a node is of kind {kind!r}")
        return node

    def tensor(self, key: str, is_complex: bool) -> torch.Tensor:
        """The tensor of this name: the same object each time."""
        value = self._tensors[key]
        return self._complex.setdefault(key, torch.view_as_complex(value)) if is_complex else value

    def _tensor(self, data: Any) -> torch.Tensor:
        key, type = data["tensor"], decoded(data["type"])
        value = self.tensor(key, type.dtype.is_complex)
        if (value.dtype, value.shape) != (type.dtype, type.shape):
            raise ValueError(f"{key} is not {type}")
        return value


def encoded_layout(layout: Layout) -> Any:
    return {"nest": encoded(outline_of(layout.tree)), "leaves": encoded(list(layout.leaves))}


def decoded_layout(data: Any) -> Layout:
    return Layout(tree_of(decoded(data["nest"])), tuple(decoded(data["leaves"])))


def encoded_ranges(ranges: Ranges) -> Any:
    return [encoded([symbol, *limits]) for symbol, limits in ranges.items()]


def decoded_ranges(data: Any) -> Ranges:
    return {symbol: Range(*limits) for symbol, *limits in decoded(data)}


def _encoded_guard(guard: Guard) -> Any:
    return {
        "condition": encoded(guard.condition),
        "location": guard.location,
        "unless": [list(map(_encoded_guard, others)) for others in guard.unless],
    }


def _decoded_guard(data: Any) -> Guard:
    unless = tuple(tuple(map(_decoded_guard, others)) for others in data["unless"])
    return Guard(decoded(data["condition"]), data["location"], False, unless=unless)
