"""Lets a trace take a branch on values that follow from weights and constants alone.

`if self.initialized:` is such a branch. The graph asserts the answer, which new weights may change.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from poros_py.capture.torch_private import assert_in_graph, attribute_reader, node_of, traced_graph
from poros_py.capture.watching import bases_written_by
from poros_py.errors import PorosError
from poros_py.graph.importing import NUMBER_READS
from poros_py.graph.in_place import DETACH
from poros_py.graph.origin import current_location
from poros_py.graph.torch_private import (
    OpOverload,
    answer_data_questions,
    expression_as_made,
    for_real,
)
from poros_py.graph.types import has_effect

Reader = Callable[[Node], Any]
"""Gives what a placeholder or an attribute of a trace stands for, or None."""


class KnownValues:
    """Serves all the traces of one model."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._weights = _named_tensors(model)
        self._read: dict[int, str] = {}
        """A line at which an answer rests on each real tensor, by the tensor's id."""
        self._written: set[int] = set()

    def answering(self, model: torch.nn.Module) -> contextlib.ExitStack:
        """Answers the running trace's questions from now until the result is exited.

        Call it before state is put in the model, which would pass for the weight of that name.
        """
        traced = _named_tensors(model)
        weights = {node_of(traced[name]): real for name, real in self._weights.items()}
        attribute = attribute_reader()

        def real_of(node: Node) -> Any:
            return attribute(node) if node.op == "get_attr" else weights.get(node)

        answers = [functools.partial(self._answer, traced_graph(), real_of)]
        answer_data_questions(lambda question: answers[0](question) if answers else None)
        scope = contextlib.ExitStack()
        scope.callback(answers.clear)  # The trace's environment must not keep the source alive.
        return scope

    def refuse_state(self, name: str, written: Iterable[Tensor]) -> None:
        """Raises if a trace has written to a tensor that one has branched on."""
        self._written.update(map(id, written))
        if lines := [line for key, line in self._read.items() if key in self._written]:
            raise PorosError(
                f"{name} cannot be captured: it writes to a tensor and branches on it at {lines[0]}"
                "; write what depends on a tensor's values with torch.where or torch.cond"
            )

    def _answer(self, graph: Graph, real_of: Reader, question: sympy.Basic) -> sympy.Basic | None:
        reads = {
            symbol: node
            for node in graph.nodes
            if node.target in NUMBER_READS
            if isinstance(number := node.meta.get("val"), torch.SymInt | torch.SymBool)
            for symbol in expression_as_made(number).free_symbols & question.free_symbols
        }
        if reads.keys() != question.free_symbols:
            return None
        needed = _with_operands(graph, reads.values())
        if (values := _given(graph, needed, real_of)) is None:
            return None
        self._read |= dict.fromkeys(map(id, values.values()), current_location())
        with for_real():
            for node in (each for each in needed if each not in values):
                op: Any = torch.detach if node.target is DETACH else node.target
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = op(*args, **kwargs)
        answer = question.xreplace({x: sympy.Integer(int(values[n])) for x, n in reads.items()})
        if answer in (sympy.true, sympy.false):
            assert_in_graph(question if answer else sympy.Not(question))
        else:
            assert_in_graph(sympy.Eq(question, answer))
        return answer


def _named_tensors(model: torch.nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _with_operands(graph: Graph, wanted: Iterable[Node]) -> list[Node]:
    """The nodes and all that they are computed from, in the trace's order."""
    needed = set(wanted)
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in needed]


def _given(graph: Graph, needed: list[Node], real_of: Reader) -> dict[Node, Any] | None:
    """The real tensors among the nodes; None unless the other nodes follow from those alone."""
    writes = (node for node in graph.nodes if node.target is not DETACH)
    if not set(needed).isdisjoint(base for node in writes for base in bases_written_by(node)):
        return None
    values = dict[Node, Any]()
    for node in needed:
        if node.op in ("placeholder", "get_attr"):
            values[node] = real_of(node)
            if type(values[node]) not in (Tensor, torch.nn.Parameter):
                return None
        elif node.target not in (DETACH, operator.getitem) and (
            not isinstance(node.target, OpOverload) or has_effect(node)
        ):
            return None
    return values
