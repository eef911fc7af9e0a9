"""GELU after a linear layer costs as much as the matmul, unless it is cheap enough to fuse."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from poros_py.graph.evaluation import run_node
from poros_py.graph.symbols import Symbolic
from poros_py.graph.torch_private import pytree
from poros_py.graph.types import constant_of, named_arguments, type_of
from poros_py.lowering.precision import op_name
from poros_py.lowering.rewrites.matching import Rewriter, is_half, is_ours, shape_of, source_of

aten = torch.ops.aten
POLYNOMIALS = {
    # A fit of atanh(erf(x / sqrt(2))) / x in powers of x * x, which leaves GELU within 4e-6.
    "none": (0.79785238, 0.0364383571, -0.000113746984, -3.2049329e-05, 1.18025572e-06),
    "tanh": (0.7978845608, 0.7978845608 * 0.044715),
}
_MAX_STEPS = 10
_STEPS = frozenset({"add", "mul", "div", "pow", "erf", "tanh"})
_SAME_FUNCTION = 1e-6


def written_out_gelu(rewriter: Rewriter, node: Node) -> bool:
    """A few steps of arithmetic on one tensor that, evaluated in float64, are a GELU."""
    if op_name(node) != "mul" or not type_of(node).dtype.is_floating_point:
        return False
    steps, x = _function_of_one_tensor(node)
    if x is None or type_of(x) != type_of(node) or {"erf", "tanh"}.isdisjoint(map(op_name, steps)):
        return False
    points = torch.cat([torch.linspace(-8, 8, 257), torch.tensor([-1e4, 1e4])]).double()
    values = {x: points}
    for step in steps:
        numbers = {each: constant_of(each) for each in step.all_input_nodes if each not in values}
        values[step] = run_node(step, {**numbers, **values}, {})
    for kind in POLYNOMIALS:
        expected = F.gelu(points, approximate=kind)
        if torch.allclose(values[node].flatten(), expected, _SAME_FUNCTION, _SAME_FUNCTION):
            return rewriter.replace(node, _gelu, x, kind)
    return False


def _function_of_one_tensor(result: Node) -> tuple[list[Node], Node | None]:
    """The steps back to where the paths through an erf or a tanh meet, and the tensor there."""
    steps: list[Node] = []
    frontier = {result}
    while len(steps) < _MAX_STEPS:
        step = max(frontier)  # Nodes compare by their place in the graph.
        arguments = pytree.tree_leaves((step.args, step.kwargs))
        if op_name(step) not in _STEPS or not is_ours(step) or Symbolic in map(type, arguments):
            break
        steps.insert(0, step)
        frontier = frontier - {step} | {x for x in step.all_input_nodes if not _is_number(x)}
        if len(frontier) <= 1:
            return steps, next(iter(frontier), None)
    return [], None


def _is_number(node: Node) -> bool:
    return (value := constant_of(node)) is not None and value.numel() == 1


def _gelu(x: Tensor, kind: str) -> Tensor:
    return F.gelu(x, approximate=kind)


def gelu_in_product(rewriter: Rewriter, node: Node) -> bool:
    """Writes GELU so that it fuses into the matmul before it.

    TensorRT fuses one tanh of a polynomial into the matmul, if that has two axes.
    """
    if node.target is not aten.gelu.default or not is_half(node):
        return False
    product = source_of(node.args[0])
    if not is_ours(product, aten.linear.default) or len(product.users) > 1:
        return False
    x, weight, bias = named_arguments(product).values()
    if len(shape_of(weight)) != 2:
        return False
    return rewriter.replace(node, _fused, x, weight, bias, named_arguments(node)["approximate"])


def _fused(x: Tensor, weight: Tensor, bias: Tensor | None, kind: str) -> Tensor:
    y = F.linear(x.reshape(-1, x.shape[-1]), weight, bias).float()
    square, (*lower, highest) = y * y, POLYNOMIALS[kind]
    polynomial = square * highest + lower.pop()
    for coefficient in reversed(lower):
        polynomial = square * polynomial + coefficient
    result = y * ((y * polynomial).tanh() * 0.5 + 0.5)
    return result.to(x.dtype).reshape(*x.shape[:-1], weight.shape[0])
