"""What rewrites share: looking at nodes, and putting PyTorch calls in the place of one."""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from poros_py.graph.metadata import Place, place_of
from poros_py.graph.symbols import Dim, bounds, corner, evaluate
from poros_py.graph.types import HALF_DTYPES, constant_of, named_arguments, type_of
from poros_py.lowering.legalizer import Legalizer
from poros_py.network.registry import is_built_in

aten = torch.ops.aten
_RENAMINGS = (aten.alias.default, aten.clone.default, aten.contiguous.default, aten.detach.default)
_CONVOLUTIONS = (
    aten.conv2d.default,
    aten.conv3d.default,
    aten.convolution.default,
    aten._convolution.default,
)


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
    """A batched convolution with constant weights and one group, less its dilation."""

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


def convolution_of(
    node: Any, ranks: Container[int] = (2,), may_dilate: bool = False
) -> Convolution | None:
    if not is_ours(node, *_CONVOLUTIONS):
        return None
    given = named_arguments(node)
    rank = len(shape_of(given["weight"])) - 2
    if rank not in ranks or len(shape_of(node)) != rank + 2 or not has_constant_weights(node):
        return None
    if given["groups"] != 1 or given.get("transposed"):
        return None
    if not may_dilate and max(per_axis(node, "dilation")) > 1:
        return None
    moves = (per_axis(node, "stride"), per_axis(node, "padding"))
    return Convolution(given["input"], given["weight"], given["bias"], *moves)


def per_axis(convolution: Node, name: str) -> tuple[int, ...]:
    """Its stride, padding or dilation, with a value for each spatial axis."""
    value = named_arguments(convolution)[name]
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    return values * (len(shape_of(convolution)) - 2) if len(values) == 1 else values


def convolve(x: Tensor, *args: Any) -> Tensor:
    """`conv2d` or `conv3d`, by the rank."""
    return (F.conv2d if x.ndim == 4 else F.conv3d)(x, *args)


def float32_sum(shares: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    total = shares[0].float() if bias is None else shares[0].float() + bias.float()
    for share in shares[1:]:
        total = share.float() + total
    return total
