"""A captured graph at fixed sizes, as the straight line of ops that one call runs."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from poros_py.graph.bounded import run_bounded
from poros_py.graph.evaluation import CONTROL_FLOW
from poros_py.graph.metadata import attribute_of, block_of
from poros_py.graph.symbols import Sizes, Symbolic, evaluate
from poros_py.graph.types import tensor_types
from poros_py.inspection.divergence.steps import Run, Step, ancestors

aten = torch.ops.aten

ATTENTION = "scaled_dot_product_attention"
_CPU = torch.device("cpu")


class Trace:
    """Branches are inlined and loops unrolled, as these inputs decide. Writes are left out."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[torch.Tensor],
        sizes: Sizes,
        splits_attention: bool = False,
    ) -> None:
        self._sizes, self._splits_attention = sizes, splits_attention
        self._made: list[Step] = []
        self._conditions = Run(is_wide=False)
        self.decisions: list[tuple[Step, bool]] = []
        """Each condition of a branch or a loop, and whether it held."""
        self.inputs = [
            self._add(node, "input", value=value.detach().cpu())
            for node, value in zip(graph.find_nodes(op="placeholder"), inputs, strict=True)
        ]
        results = self._inline(graph, *self.inputs)
        self.outputs = [self._add(graph.output_node(), "output", (each,)) for each in results]
        roots = [*self.inputs, *self.outputs, *(step for step, _ in self.decisions)]
        self.steps = ancestors(roots, lambda step: step.operands)
        for step in self.steps:
            for operand in step.operands:
                operand.users.append(step)
        self.live = [step for step in self.steps if step.is_live]
        self._conditions.values.clear()

    def _add(
        self,
        node: Node,
        name: str,
        args: Any = (),
        kwargs: Any = None,
        value: Any = None,
        op: Any = None,
    ) -> Step:
        step = Step(len(self._made), node, name, op or node.target, args, dict(kwargs or {}), value)
        leaves: list[Any] = []
        map_aggregate((args, step.kwargs), leaves.append)
        step.operands = list(dict.fromkeys(x for x in leaves if type(x) is Step))
        step.is_live = name in ("input", "output") or any(x.is_live for x in step.operands)
        self._made.append(step)
        return step

    def _inline(self, graph: Graph, *operands: Any) -> Any:
        values = dict(zip(graph.find_nodes(op="placeholder"), operands, strict=True))

        def resolve(argument: Any) -> Any:
            if isinstance(argument, Symbolic):
                return evaluate(argument.expr, self._sizes)
            if isinstance(argument, torch.device):
                return _CPU
            return values[argument] if isinstance(argument, Node) else argument

        for node in graph.nodes:
            args, kwargs = map_aggregate((node.args, node.kwargs), resolve)
            if node.op == "output":
                return args[0]
            if node.op == "get_attr":
                values[node] = block_of(node) or self._add(node, "weight", value=attribute_of(node))
            elif node.target in CONTROL_FLOW:
                values[node] = self._control_flow(*args)
            elif node.target is run_bounded:
                values[node] = self._inline(args[1], *args[2])
            elif node.target is operator.getitem and type(args[0]) is not Step:
                values[node] = args[0][args[1]]
            elif node.op == "call_function":
                values[node] = self._call(node, list(args), kwargs)
        raise AssertionError("a graph ends with its output")

    def _call(self, node: Node, args: list[Any], kwargs: Any) -> Step:
        name = getattr(node.target, "overloadpacket", node.target).__name__  # type: ignore[union-attr]
        if name.endswith(("_like", "_as")) or name.startswith("new_"):
            position = int(name.endswith("_as"))
            args[position] = self._type_alone(args[position])
        step = self._add(node, name, tuple(args), kwargs)
        is_split = self._splits_attention and name == ATTENTION
        return (is_split and self._attention(step)) or step

    def _type_alone(self, step: Any) -> Any:
        """A constant in place of an operand whose values the op does not read."""
        if type(step) is not Step or (shape := self._shape_of(step)) is None:
            return step
        return self._add(step.node, "weight", value=torch.zeros((), dtype=step.dtype).expand(shape))

    def _shape_of(self, step: Step) -> tuple[int, ...] | None:
        known = (x for x in tensor_types(step.node) if x.symbols <= self._sizes.keys())
        return next((each.shape_at(self._sizes) for each in known), None)

    def _attention(self, whole: Step) -> Step | None:
        """The op written out, so that it lines up with a model that writes it out."""
        given = whole.arguments
        queries, keys = self._shape_of(given["query"]), self._shape_of(given["key"])
        if given["dropout_p"] or given.get("enable_gqa") or queries is None or keys is None:
            return None

        def call(op: Any, *args: Any) -> Step:
            step = self._add(whole.node, op.overloadpacket.__name__, args, op=op)
            step.whole = whole
            return step

        scores = call(aten.matmul.default, given["query"], call(aten.mT.default, given["key"]))
        scale = queries[-1] ** -0.5 if given["scale"] is None else given["scale"]
        scores, mask = call(aten.mul.Tensor, scores, scale), given["attn_mask"]
        if given["is_causal"]:
            past = torch.ones(queries[-2], keys[-2], dtype=torch.bool).tril()
            mask = self._add(whole.node, "weight", value=past)
        if mask is not None and (given["is_causal"] or mask.dtype == torch.bool):
            scores = call(aten.where.ScalarOther, mask, scores, -math.inf)
        elif mask is not None:
            scores = call(aten.add.Tensor, scores, mask)
        weights = call(aten._safe_softmax.default, scores, -1)
        weights.name = "softmax"
        return call(aten.matmul.default, weights, given["value"])

    def _control_flow(self, test: Any, first: Graph, second: Any, operands: Sequence[Any]) -> Any:
        if not isinstance(test, Graph):
            return self._inline(first if self._holds(test) else second, *operands)
        carried = second
        while self._holds(self._inline(test, *carried, *operands)):
            carried = self._inline(first, *carried, *operands)
        return carried

    def _holds(self, condition: Any) -> bool:
        if isinstance(condition, list | tuple):
            (condition,) = condition
        if type(condition) is not Step:
            return bool(condition)
        holds = bool(self._conditions[condition])
        if condition.is_live:
            self.decisions.append((condition, holds))
        return holds
