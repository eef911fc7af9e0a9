"""`checks=True`: the checks that PyTorch's kernels make on values, added to a captured graph.

They are part of the graph, so a saved file keeps them. They are read before any state or input is
written.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from poros_py.capture.value_checker import Checker
from poros_py.graph.check_op import HIGH, VALUE
from poros_py.graph.evaluation import CONTROL_FLOW
from poros_py.graph.metadata import block_of
from poros_py.graph.symbols import Dim, Ranges
from poros_py.graph.torch_private import OpOverload, schema_of
from poros_py.graph.types import MASK_DTYPES, TensorType, named_arguments, tensor_types, type_of
from poros_py.graph.variant import Variant

aten = torch.ops.aten

Arguments = dict[str, Any]
Rule = Callable[[Checker, Arguments], None]
"""Checks an op's arguments, given by name, and replaces those that get a harmless stand-in."""

_TO_NUMBER = (aten.item.default, aten._local_scalar_dense.default)
_RULES: dict[str, Rule] = {}


def add_value_checks(variants: Iterable[Variant]) -> None:
    """Changes each variant's graph in place."""
    for variant in variants:
        _add_to(variant.graph, variant.ranges)


def _add_to(graph: Graph, ranges: Ranges) -> None:
    checker = Checker(graph)
    for node in list(graph.nodes):
        if (block := block_of(node)) and all(user.target in CONTROL_FLOW for user in node.users):
            _add_to(block, ranges)
        elif node.op == "output" or node.target in (*CONTROL_FLOW, aten.copy_.default):
            checker.flush(before=node)
        elif isinstance(node.target, OpOverload) and _can_be_checked(node, ranges):
            checker.node, arguments = node, named_arguments(node)
            _RULES[schema_of(node.target).name](checker, arguments)
            node.args = tuple(arguments.values())[: len(node.args)]
            node.kwargs = {name: arguments[name] for name in node.kwargs}


def _can_be_checked(node: Node, ranges: Ranges) -> bool:
    """An op on sizes that depend on values runs in PyTorch, which makes its own checks."""
    assert isinstance(node.target, OpOverload)
    if schema_of(node.target).name not in _RULES or 0 in tensor_types(node)[0].shape:
        return False
    operands = (each for operand in node.all_input_nodes for each in tensor_types(operand))
    return all(each.symbols <= ranges.keys() for each in operands)


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update({f"aten::{name}": rule for name in names.split()})
        return rule

    return register


def _shape(x: Node) -> tuple[Dim, ...]:
    return tuple(type_of(x).shape)


def _size(x: Node, dim: int) -> Dim:
    return (_shape(x) or (1,))[dim]


def _is_tensor(x: Any) -> bool:
    """Whether the argument is a tensor with something in it."""
    return isinstance(x, Node) and bool(tensor_types(x)) and 0 not in _shape(x)


def _index(checker: Checker, index: Any, size: Dim, from_end: bool = False, **more: Any) -> Any:
    if not _is_tensor(index):
        return index
    return checker.within(index, -size if from_end else 0, size - 1, **more)


@_rule("gather index_select index_add index_copy index_reduce scatter scatter_add scatter_reduce")
def _along_an_axis(checker: Checker, given: Arguments) -> None:
    given["index"] = _index(checker, given["index"], _size(given["self"], given["dim"]))


@_rule("select")
def _select(checker: Checker, given: Arguments) -> None:
    """Checks an index that is a 0-d tensor.

    `x[i]` with a 0-d tensor is a view taken on the host, so its check is read first.
    """
    index = given["index"]
    if isinstance(index, Node) and index.target in _TO_NUMBER:
        _index(checker, index.args[0], _size(given["self"], given["dim"]), True)
        checker.flush(before=checker.node)


@_rule("index_fill")
def _index_fill(checker: Checker, given: Arguments) -> None:
    given["index"] = _index(checker, given["index"], _size(given["self"], given["dim"]), True)


@_rule("take put")
def _flat(checker: Checker, given: Arguments) -> None:
    given["index"] = _index(checker, given["index"], math.prod(_shape(given["self"])), True)


@_rule("take_along_dim")
def _take_along_dim(checker: Checker, given: Arguments) -> None:
    if given["dim"] is None:  # Along an axis, PyTorch wraps every index.
        given["indices"] = _index(checker, given["indices"], math.prod(_shape(given["self"])))


@_rule("embedding")
def _embedding(checker: Checker, given: Arguments) -> None:
    given["indices"] = _index(checker, given["indices"], _size(given["weight"], 0))


@_rule("embedding_renorm")
def _embedding_renorm(checker: Checker, given: Arguments) -> None:
    given["indices"] = _index(checker, given["indices"], _size(given["self"], 0), True)


@_rule("embedding_bag _embedding_bag _embedding_bag_forward_only")
def _embedding_bag(checker: Checker, given: Arguments) -> None:
    _embedding(checker, given)
    offsets, bags = given["offsets"], _size(given["offsets"], 0)
    first = checker.part(offsets, 0, 1)
    checker.require(checker.total(first), 0, 0, f"the first offset is {VALUE}, not 0")
    given["offsets"] = checker.within(offsets, 0, _size(given["indices"], 0), "offset")
    padded = checker.call(
        aten.cat.default, TensorType(type_of(first).dtype, (bags + 1,)), [first, offsets]
    )
    falls = checker.compare(aten.lt.Tensor, offsets, checker.part(padded, 0, bags))
    checker.require(checker.total(falls), 0, 0, "an offset is below the one before it")


@_rule("index _unsafe_index")
def _advanced_indexing(checker: Checker, given: Arguments) -> None:
    indices, axis = [], 0
    for index in given["indices"]:
        if _is_mask(index):
            indices.append(index)
            axis += len(_shape(index))
        else:
            indices.append(_index(checker, index, _size(given["self"], axis), True))
            axis += 1
    given["indices"] = indices


@_rule("index_put _unsafe_index_put _index_put_impl")
def _index_put(checker: Checker, given: Arguments) -> None:
    _advanced_indexing(checker, given)
    (axis, mask), *others = ((n, x) for n, x in enumerate(given["indices"]) if x is not None)
    if others or not _is_mask(mask):
        return  # A mask beside another index runs in PyTorch, unless it is a constant.
    from_end = len(_shape(given["self"])) - len(_shape(mask)) + 1 - axis
    count = ((1,) * from_end + _shape(given["values"]))[-from_end]
    if count != 1:
        # A count that varies may be 1 in a call, and one value is broadcast to any number.
        low = count * sympy.Min(count - 1, 1)
        high = sympy.Max(count, count * (2 - count) * math.prod(_shape(mask)))
        picked = checker.total(checker.cast(mask, torch.bool))
        checker.require(picked, low, high, f"the mask picks {VALUE} places for {HIGH} values")


def _is_mask(index: Node | None) -> bool:
    return index is not None and type_of(index).dtype in MASK_DTYPES


@_rule("masked_scatter")
def _masked_scatter(checker: Checker, given: Arguments) -> None:
    picked = checker.total(checker.expand(given["mask"], _shape(checker.node)))
    fault = f"the mask picks {VALUE} places, and there are only {HIGH} values"
    checker.require(picked, 0, math.prod(_shape(given["source"])), fault)


@_rule("max_unpool2d max_unpool3d")
def _max_unpool(checker: Checker, given: Arguments) -> None:
    area = math.prod(_shape(checker.node)[-len(given["output_size"]) :])
    given["indices"] = _index(checker, given["indices"], area)


@_rule("searchsorted")
def _searchsorted(checker: Checker, given: Arguments) -> None:
    given["sorter"] = _index(checker, given["sorter"], _size(given["sorted_sequence"], -1))


@_rule("one_hot")
def _one_hot(checker: Checker, given: Arguments) -> None:
    if given["num_classes"] != -1 and not isinstance(given["num_classes"], Node):
        given["self"] = _index(checker, given["self"], _size(checker.node, -1), noun="class")


@_rule("cross_entropy_loss nll_loss nll_loss_nd nll_loss2d nll_loss_forward nll_loss2d_forward")
@_rule("multi_margin_loss")
def _class_targets(checker: Checker, given: Arguments) -> None:
    if not type_of(given["target"]).dtype.is_floating_point:
        classes = _size(given["self"], int(len(_shape(given["self"])) > 1))
        ignored = given.get("ignore_index")
        given["target"] = _index(checker, given["target"], classes, noun="class", ignored=ignored)


@_rule("multilabel_margin_loss multilabel_margin_loss_forward")
def _lists_of_classes(checker: Checker, given: Arguments) -> None:
    classes = _size(given["self"], -1)
    given["target"] = _index(checker, given["target"], classes, noun="class", ignored=-1)


@_rule("binary_cross_entropy")
def _probabilities(checker: Checker, given: Arguments) -> None:
    for name, noun in (("self", "input"), ("target", "target")):
        if _is_tensor(x := given[name]):
            is_bad = checker.compare(aten.ne.Tensor, x, checker.like(aten.clamp.default, x, 0, 1))
            fault = f"the {noun} is not between 0 and 1 in {VALUE} of its elements"
            given[name] = checker.forbid(x, is_bad, 0, fault)


@_rule("div divide floor_divide fmod remainder")
def _integer_division(checker: Checker, given: Arguments) -> None:
    dtype = type_of(checker.node).dtype
    if _is_tensor(given["other"]) and not (dtype.is_floating_point or dtype.is_complex):
        divisor = checker.cast(given["other"], dtype)
        is_zero = checker.compare(aten.eq.Scalar, divisor, 0)
        given["other"] = checker.forbid(divisor, is_zero, 1, "an integer is divided by zero")


@_rule("repeat_interleave")
def _repeat_interleave(checker: Checker, given: Arguments) -> None:
    repeats = given["repeats"]
    if not _is_tensor(repeats) or isinstance(given["output_size"], Node | None):
        return  # Without a fixed output size it runs in PyTorch.
    is_negative = checker.compare(aten.lt.Scalar, repeats, 0)
    given["repeats"] = checker.forbid(repeats, is_negative, 0, "a count of repeats is negative")
    dim = given.get("dim")
    if "self" in given:
        x = given["self"]
        repeats = checker.expand(repeats, (math.prod(_shape(x)) if dim is None else _size(x, dim),))
    size, fault = _size(checker.node, dim or 0), f"the repeats add up to {VALUE}, not {HIGH}"
    checker.require(checker.total(repeats), size, size, fault)
