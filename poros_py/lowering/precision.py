"""Moves float32 work to float16 or bfloat16 by inserting casts. Networks are strongly typed.

Products, where the time goes, are cast down. Other ops follow their operands, so that what was
never in half (masks, grids, positions) stays exact; those that are apt to overflow are cast up.
Converters of norms, softmax and reductions accumulate in float32 whatever they are given.
"""

import math
import operator
from collections.abc import Container
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from poros_py.graph.origin import origin_of
from poros_py.graph.placement import Place, place_of
from poros_py.graph.symbols import Ranges
from poros_py.graph.torch_private import pytree
from poros_py.graph.types import TensorType, add_constant, constant_of, tensor_types, type_of
from poros_py.network.translation import why_not

PRODUCTS = frozenset(
    [
        "conv1d",
        "conv2d",
        "conv3d",
        "convolution",
        "_convolution",
        "conv_transpose1d",
        "conv_transpose2d",
        "conv_transpose3d",
        "linear",
        "matmul",
        "mm",
        "bmm",
        "addmm",
        "baddbmm",
        "einsum",
        "scaled_dot_product_attention",
        "lstm",
        "gru",
        "rnn_tanh",
        "rnn_relu",
    ]
)
_WIDE = frozenset(
    [
        "pow",
        "square",
        "exp",
        "exp2",
        "expm1",
        "sinh",
        "cosh",
        "tan",
        "reciprocal",
        "rsqrt",
        "log",
        "log2",
        "log10",
        "log1p",
        "sum",
        "nansum",
        "prod",
        "cumsum",
        "cumprod",
        "logsumexp",
        "var",
        "std",
        "var_mean",
        "std_mean",
        "linalg_vector_norm",
        "dot",
        "grid_sampler",
        "grid_sampler_2d",
        "grid_sampler_3d",
        "_to_copy",
        "to",
        "convert_element_type",
        "type_as",
    ]
)


def op_name(node: Node) -> str:
    return str(getattr(getattr(node.target, "overloadpacket", None), "__name__", ""))


class Narrower:
    """`precise` holds the keys of the captured nodes that are to stay in float32."""

    def __init__(self, dtype: torch.dtype, ranges: Ranges, precise: Container[int]) -> None:
        self._dtype = dtype
        self._ranges = ranges
        self._precise = precise
        self._narrowed: set[Node] = set()
        self._casts: dict[tuple[Node, torch.dtype], Node] = {}

    def run(self, graph: Graph) -> None:
        for node in list(graph.nodes):
            if node.target is operator.getitem:
                parent: Any = node.args[0]
                if parent in self._narrowed and type_of(node).dtype == torch.float32:
                    node.meta["type"] = type_of(parent)[node.args[1]]
                    self._narrowed.add(node)
            elif not (self._wants_half(node) and self._narrow(node)):
                self._cast_operands(node, torch.float32, self._narrowed)

    def _wants_half(self, node: Node) -> bool:
        if place_of(node) is not Place.ENGINE or node.meta["key"] in self._precise:
            return False
        operands = [each for each in node.all_input_nodes if type_of(each).dtype.is_floating_point]
        computed = [each for each in operands if constant_of(each) is None]
        dtypes = {type_of(each).dtype for each in operands if each not in self._narrowed}
        dtypes |= {each.dtype for each in tensor_types(node) if each.dtype.is_floating_point}
        name = op_name(node)
        if dtypes - {torch.float32} or name in _WIDE or not self._constants_fit(node):
            return False
        if name in PRODUCTS or (name == "embedding" and not computed):
            return True
        is_square = name == "mul" and node.args[0] is node.args[1]
        return bool(computed) and not is_square and self._narrowed.issuperset(computed)

    def _constants_fit(self, node: Node) -> bool:
        """Numbers such as a mask's -1e9, or an epsilon of 1e-12, do not survive in float16."""
        limits = torch.finfo(self._dtype)
        for leaf in pytree.tree_leaves((node.args, node.kwargs)):
            value = constant_of(leaf) if isinstance(leaf, Node) else None
            if value is not None and value.is_floating_point() and value.numel():
                largest = max(abs(float(end)) for end in torch.aminmax(value))
                if not math.isfinite(largest):
                    largest = float(value.nan_to_num(0, 0, 0).abs().max())
            elif type(leaf) in (int, float) and torch.Tag.pointwise in node.target.tags:  # type: ignore[union-attr]
                largest = abs(leaf) if math.isfinite(leaf) else 0
            else:
                largest = abs(leaf) if type(leaf) is float and 1 < abs(leaf) < math.inf else 0
            if largest > limits.max or 0 < largest < limits.smallest_normal:
                return False
        return True

    def _narrow(self, node: Node) -> bool:
        before = (node.args, node.kwargs, type_of(node))
        wide = [each for each in node.all_input_nodes if type_of(each).dtype == torch.float32]
        self._cast_operands(node, self._dtype, wide)
        node.meta["type"] = pytree.tree_map_only(TensorType, self._in_half, type_of(node))
        if torch.float32 in pytree.tree_leaves((node.args, node.kwargs)) or why_not(
            node, self._ranges
        ):
            node.args, node.kwargs, node.meta["type"] = before
            return False
        if type_of(node) != before[2]:
            self._narrowed.add(node)
        return True

    def _in_half(self, type: TensorType) -> TensorType:
        return TensorType(self._dtype, type.shape) if type.dtype == torch.float32 else type

    def _cast_operands(self, node: Node, dtype: torch.dtype, chosen: Container[Node]) -> None:
        if any(operand in chosen for operand in node.all_input_nodes):
            node.args, node.kwargs = map_arg(
                (node.args, node.kwargs),
                lambda operand: self._cast(operand, dtype, node) if operand in chosen else operand,
            )

    def _cast(self, operand: Node, dtype: torch.dtype, user: Node) -> Node:
        if (operand, dtype) not in self._casts:
            graph = operand.graph
            with graph.inserting_before(user):
                if (value := constant_of(operand)) is not None:
                    cast = add_constant(graph, value.to(dtype), operand.name)
                else:
                    cast = graph.call_function(
                        torch.ops.aten._to_copy.default, (operand,), {"dtype": dtype}
                    )
                    owner = operand if dtype == torch.float32 else user
                    cast.meta.update(
                        type=TensorType(dtype, type_of(operand).shape),
                        place=Place.ENGINE,
                        origin=origin_of(owner),
                        key=owner.meta["key"],
                    )
            self._casts[operand, dtype] = cast
        return self._casts[operand, dtype]
