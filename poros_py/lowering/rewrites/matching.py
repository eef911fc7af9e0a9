"""What rewrites share: looking at nodes, and putting PyTorch calls in the place of one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from poros_py.graph.metadata import Place, place_of
from poros_py.graph.symbols import Dim, bounds, corner, evaluate
from poros_py.graph.types import HALF_DTYPES, constant_of, named_arguments, type_of
from poros_py.lowering.legalizer import Legalizer
from poros_py.network.registry import is_built_in

aten = torch.ops.aten
_RENAMINGS = (aten.alias.default, aten.clone.default, aten.contiguous.default, aten.detach.default)


class Rewriter:
    def __init__(self, legalizer: Legalizer, exact_float32: bool) -> None:
        self.exact_float32 = exact_float32
        self._legalizer = legalizer

    def opt(self, size: Dim) -> int:
        return int(evaluate(size, corner(self._legalizer.ranges, "opt")))

    def largest(self, size: Dim) -> int:
        return bounds(size, self._legalizer.ranges)[1]

    def replace(self, node: Node, function: Callable[..., Any], *args: Any) -> bool:
        """Replaces the node with `function(*args)`, unless some of that does not convert."""
        return self._legalizer.replace([node], function, args)

    def replace_all(self, nodes: list[Node], function: Callable[..., Any], *args: Any) -> bool:
        """Replaces nodes, given in the graph's order, with the function's several results."""
        return self._legalizer.replace(nodes, function, args)


class Convolution(NamedTuple):
    """A batched 2-D convolution with constant weights, one group and no dilation."""

    x: Node
    weight: Node
    bias: Node | None
    stride: tuple[int, ...]
    padding: tuple[int, ...]

    @property
    def outputs(self) -> int:
        return int(shape_of(self.weight)[0])

    @property
    def inputs(self) -> int:
        return int(shape_of(self.weight)[1])

    @property
    def window(self) -> tuple[int, ...]:
        return shape_of(self.weight)[2:]

    @property
    def is_pointwise(self) -> bool:
        return self.window == self.stride == (1, 1) and not any(self.padding)


def is_ours(node: Any, *ops: Any) -> bool:
    """Whether a built-in converter is to convert it, and it is one of `ops` if any are given."""
    if not isinstance(node, Node) or place_of(node) is not Place.ENGINE:
        return False
    return is_built_in(node.target) and (not ops or node.target in ops)


def shape_of(node: Node) -> tuple[Any, ...]:
    return tuple(type_of(node).shape)


def is_half(node: Node) -> bool:
    return getattr(type_of(node), "dtype", None) in HALF_DTYPES


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def source_of(node: Any) -> Node:
    """Looks through ops that change nothing, such as a dropout in eval mode."""
    while is_ours(node, *_RENAMINGS):
        node = node.args[0]
    assert isinstance(node, Node)
    return node


def has_constant_weights(node: Node) -> bool:
    given = named_arguments(node)
    weights = (given["weight"], given["bias"])
    return all(each is None or constant_of(each) is not None for each in weights)


def convolution_of(node: Any) -> Convolution | None:
    if not is_ours(node, aten.conv2d.default, aten.convolution.default, aten._convolution.default):
        return None
    given = named_arguments(node)
    if len(shape_of(node)) != 4 or len(shape_of(given["weight"])) != 4:
        return None
    stride, padding, dilation = (pair(given[name]) for name in ("stride", "padding", "dilation"))
    is_plain = given["groups"] == 1 and dilation == (1, 1) and not given.get("transposed")
    if not is_plain or not has_constant_weights(node):
        return None
    return Convolution(given["input"], given["weight"], given["bias"], stride, padding)


def pair(value: Any) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    return values * 2 if len(values) == 1 else values
