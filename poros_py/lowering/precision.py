"""Changes the dtype that work is done in, by inserting casts: networks are strongly typed.

Towards half precision, matmuls and convolutions are cast down, since that is where the time goes.
Other ops follow their operands, so that what was never in half (masks, grids, positions) stays
exact, and those that are apt to overflow stay in float32. Converters of norms, softmax and
reductions accumulate in float32 whatever they are given.

A mask such as -1e4 or -1e9 is added in float32: in 11 bits it would swallow the scores.
"""

import dataclasses
import math
import operator
from collections.abc import Container
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from poros_py.graph.metadata import Place, annotate, key_of, place_of
from poros_py.graph.origin import origin_of
from poros_py.graph.symbols import Ranges
from poros_py.graph.torch_private import pytree
from poros_py.graph.types import (
    HALF_DTYPES,
    TensorType,
    add_constant,
    constant_of,
    named_arguments,
    remove_dead_nodes,
    tensor_types,
    type_of,
)
from poros_py.network.translation import why_not
from poros_py.options import Options
from poros_py.overrides import Overrides

# fmt: off
MATMULS_AND_CONVOLUTIONS = frozenset({
    "conv1d", "conv2d", "conv3d", "convolution", "_convolution", "conv_transpose1d",
    "conv_transpose2d", "conv_transpose3d", "linear", "matmul", "mm", "bmm", "addmm", "baddbmm",
    "einsum", "scaled_dot_product_attention", "lstm", "gru", "rnn_tanh", "rnn_relu",
    "_grouped_mm", "grouped_mm_fallback",
})
_WIDE = frozenset({
    "pow", "square", "exp", "exp2", "expm1", "sinh", "cosh", "tan", "reciprocal", "rsqrt", "log",
    "log2", "log10", "log1p", "sum", "nansum", "prod", "cumsum", "cumprod", "logsumexp", "var",
    "std", "var_mean", "std_mean", "norm", "linalg_vector_norm", "dot", "grid_sampler",
    "grid_sampler_2d", "grid_sampler_3d",
})
# fmt: on
HALF_PRECISIONS: dict[str | None, torch.dtype] = {"fp16": torch.float16, "bf16": torch.bfloat16}
_CASTS = frozenset({"_to_copy", "to", "convert_element_type", "type_as"})
_ADDITIONS = frozenset({"add", "sub", "rsub"})
_FILLS = frozenset({"masked_fill", "where"})
_SMALLEST_MASK = 1000
"""From here on, a sum in float16 keeps at most one binary place of the other term."""


def op_name(node: Node) -> str:
    return str(getattr(getattr(node.target, "overloadpacket", None), "__name__", ""))


def multiplies(node: Node) -> bool:
    return op_name(node) in MATMULS_AND_CONVOLUTIONS


def is_cast(node: Node) -> bool:
    return op_name(node) in _CASTS


def resolved(options: Options, overrides: Overrides) -> Options:
    """The options with the chosen precision in place of "auto", which starts from fp16."""
    if options.precision != "auto":
        return options
    return dataclasses.replace(options, precision=overrides.precision or "fp16")


def mark_arithmetic(graph: Graph, options: Options, overrides: Overrides) -> None:
    """Tells the nodes whose matmuls are not to be computed as their network's others are."""
    for node in graph.nodes:
        if place_of(node) is Place.ENGINE and node.target is not operator.getitem:
            if key_of(node) in overrides.in_float32:
                annotate(node, exact_float32=key_of(node) not in overrides.in_tf32)
            if options.accumulate_fp32 or overrides.accumulation:
                annotate(node, accumulates_fp32=True)


def apply_precision(
    graph: Graph, precision: str | None, ranges: Ranges, precise: Container[int]
) -> None:
    """Moves a graph's work to the precision.

    `precise` holds the keys of the captured nodes that are to stay in float32.
    """
    if half := HALF_PRECISIONS.get(precision):
        _Narrower(half, ranges, precise).run(graph)
    elif precision is not None:
        for dtype in HALF_DTYPES:
            _Recaster(dtype, torch.float32, ranges).run(graph)


class _Recaster:
    """Moves the work of engines from one dtype to another. All else still sees the old one."""

    def __init__(self, old: torch.dtype, new: torch.dtype, ranges: Ranges) -> None:
        self._old, self._new = old, new
        self._ranges = ranges
        self._moved: set[Node] = set()
        self._casts: dict[tuple[Node, torch.dtype], Node] = {}

    def run(self, graph: Graph) -> None:
        for node in list(graph.nodes):
            if node.target is operator.getitem:
                parent: Any = node.args[0]
                if parent in self._moved and type_of(node).dtype == self._old:
                    annotate(node, type=type_of(parent)[node.args[1]])
                    self._moved.add(node)
            elif not (place_of(node) is Place.ENGINE and self._wants(node) and self._move(node)):
                self._cast_operands(node, self._old, self._moved)
        remove_dead_nodes(graph)

    def _wants(self, node: Node) -> bool:
        operands = node.all_input_nodes
        return op_name(node) not in _CASTS and any(
            each in self._moved or type_of(each).dtype == self._old for each in operands
        )

    def _move(self, node: Node) -> bool:
        args, kwargs, type = node.args, node.kwargs, type_of(node)
        if self._old in pytree.tree_leaves((args, kwargs)):
            return False  # It names the dtype.
        behind = {each for each in node.all_input_nodes if type_of(each).dtype == self._old}
        self._cast_operands(node, self._new, behind - self._taken_as_they_are(node))
        annotate(node, type=pytree.tree_map_only(TensorType, self._retyped, type))
        if why_not(node, self._ranges):
            node.args, node.kwargs = args, kwargs
            annotate(node, type=type)
            return False
        if type_of(node) != type:
            self._moved.add(node)
        return True

    def _taken_as_they_are(self, node: Node) -> set[Node]:
        return set()

    def _retyped(self, type: TensorType) -> TensorType:
        return TensorType(self._new, type.shape) if type.dtype == self._old else type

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
                    owner = operand if dtype == self._old else user
                    annotate(
                        cast,
                        type=TensorType(dtype, type_of(operand).shape),
                        place=Place.ENGINE,
                        origin=origin_of(owner),
                        key=key_of(owner),
                    )
            self._casts[operand, dtype] = cast
        return self._casts[operand, dtype]


class _Narrower(_Recaster):
    def __init__(self, half: torch.dtype, ranges: Ranges, precise: Container[int]) -> None:
        super().__init__(torch.float32, half, ranges)
        self._precise = precise

    def run(self, graph: Graph) -> None:
        for node in list(graph.nodes):
            if op_name(node) in ("addmm", "baddbmm") and place_of(node) is Place.ENGINE:
                _split_off_addend(node)
        super().run(graph)

    def _wants(self, node: Node) -> bool:
        name = op_name(node)
        if name in _WIDE or name in _CASTS or key_of(node) in self._precise:
            return False
        operands = [each for each in node.all_input_nodes if type_of(each).dtype.is_floating_point]
        computed = [each for each in operands if constant_of(each) is None]
        dtypes = {type_of(each).dtype for each in operands if each not in self._moved}
        dtypes |= {each.dtype for each in tensor_types(node) if each.dtype.is_floating_point}
        if dtypes - {torch.float32} or _adds_integers(node):
            return False
        is_square = name == "mul" and node.args[0] is node.args[1]
        follows = bool(computed) and self._moved.issuperset(computed) and not is_square
        leads = name in MATMULS_AND_CONVOLUTIONS or (name == "embedding" and not computed)
        return (leads or follows) and self._constants_fit(node)

    def _taken_as_they_are(self, node: Node) -> set[Node]:
        """Attention's mask, which its converter takes in float32."""
        if op_name(node) != "scaled_dot_product_attention":
            return set()
        return {named_arguments(node)["attn_mask"]} - set(node.args[:3])

    def _constants_fit(self, node: Node) -> bool:
        """Whether the node's constants can be used in fp16 or bf16.

        Numbers such as a mask's -1e9, or an epsilon of 1e-12, do not survive in float16.
        """
        limits, name = torch.finfo(self._new), op_name(node)
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        # What a softmax reads directly has nothing added to it.
        is_final = name in _FILLS and all("softmax" in op_name(user) for user in node.users)
        masks = self._taken_as_they_are(node)
        for leaf in pytree.tree_leaves((node.args, node.kwargs)):
            largest, may_be_mask = 0.0, not is_final
            if isinstance(leaf, Node) and leaf not in masks:
                largest = _largest_constant(leaf)
                may_be_mask &= is_pointwise or name in _FILLS or name == "embedding"
            elif type(leaf) in (int, float) and math.isfinite(leaf):
                # Elsewhere an int is an axis or a size, and a small float is a norm's epsilon.
                is_data = is_pointwise or leaf <= -_SMALLEST_MASK
                largest = abs(leaf) if is_data or (type(leaf) is float and abs(leaf) > 1) else 0.0
            if largest > limits.max or 0 < largest < limits.smallest_normal:
                return False
            if may_be_mask and largest >= _SMALLEST_MASK:
                return False
        return True


def _largest_constant(node: Node) -> float:
    """The largest finite magnitude in a constant of floats, and 0 for any other node."""
    value = constant_of(node)
    if value is None or not value.is_floating_point() or not value.numel():
        return 0.0
    return float(value.nan_to_num(0, 0, 0).abs().max())


def _adds_integers(node: Node) -> bool:
    """Whether the node adds an integer tensor, as `(1 - mask) * -10000` may be."""
    dtypes = {type_of(each).dtype for each in node.all_input_nodes}
    return op_name(node) in _ADDITIONS and not dtypes.isdisjoint((torch.int32, torch.int64))


def _split_off_addend(node: Node) -> None:
    """Makes `baddbmm(mask, a, b)` a matmul and a sum, so that each gets its own precision."""
    addend, beta = node.all_input_nodes[0], named_arguments(node)["beta"]
    is_bias = constant_of(addend) is not None and _largest_constant(addend) < _SMALLEST_MASK
    if is_bias or beta == 0 or type_of(node).dtype != torch.float32:
        return
    with node.graph.inserting_before(node):
        product = node.graph.node_copy(node)
    product.update_kwarg("beta", 0)
    node.target = torch.ops.aten.add.Tensor
    node.args, node.kwargs = (product, addend), {"alpha": beta}
