"""uint8, int8 and int16 as int32, wrapped after each op that can leave their range."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from poros_py.graph.torch_private import OpOverload, pytree
from poros_py.graph.types import named_arguments, tensor_types
from poros_py.lowering.decomposing import Definition
from poros_py.lowering.dtypes.edges import stored_as
from poros_py.lowering.dtypes.ops import CASTS, DATA, MOVES, WRITES, call_with, name_of

DTYPES = (torch.uint8, torch.int8, torch.int16)

# fmt: off
_IN_RANGE = MOVES | {
    "all", "amax", "amin", "aminmax", "any", "argmax", "argmin", "argsort", "count_nonzero",
    "cummax", "cummin", "kthvalue", "max", "median", "min", "sort", "topk", "clamp", "clamp_max",
    "clamp_min", "clip", "maximum", "minimum", "relu", "bitwise_and", "bitwise_or", "bitwise_xor",
    "__and__", "__or__", "__xor__", "bitwise_right_shift", "__rshift__", "remainder", "fmod",
}
"""Given operands in a dtype's range, their results are in it."""
_MODULAR = WRITES | {
    "arange", "bmm", "cumprod", "cumsum", "dot", "matmul", "mean", "mm", "mv",
    "new_ones", "ones", "ones_like", "prod", "scatter", "sum",
}
"""Wrapping their result once is the same as wrapping at each step."""
_UNTAGGED_POINTWISE = frozenset({
    "__and__", "__lshift__", "__or__", "__rshift__", "__xor__", "floor_divide", "rsub",
})
# fmt: on
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
_MASKS = ("condition", "mask")


def emulation_of(node: Node) -> Definition | None:
    name, results = name_of(node.target), tuple(each.dtype for each in tensor_types(node))
    if name in CASTS:
        return _cast_to(results[0]) if results[0] in DTYPES else None
    if not name or (name == "scatter" and "reduce" in named_arguments(node)):
        return None
    if name in _IN_RANGE or name in _MODULAR or _is_pointwise(node.target):
        return _in_int32(node.target, results)
    return None


def wrapped(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The int32 values that a cast of `x` to the dtype gives."""
    limits = torch.iinfo(dtype)
    if x.dtype == torch.bool or x.dtype == dtype:
        return x.int()
    # PyTorch takes a float to uint8 through int64, so a negative one wraps.
    whole: Tensor = (x.long() if x.is_floating_point() and dtype == torch.uint8 else x).int()
    span = 1 << limits.bits
    turns: Tensor = (whole - limits.min if limits.min else whole) // span
    return whole - turns * span


def _is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags or name_of(op) in _UNTAGGED_POINTWISE


@functools.cache
def _cast_to(dtype: torch.dtype) -> Definition:
    def cast_in_int32(x: Tensor, *_: Any, **__: Any) -> Any:
        return stored_as(wrapped(x, dtype), dtype)

    return cast_in_int32


@functools.cache
def _in_int32(op: OpOverload, results: tuple[torch.dtype, ...]) -> Definition:
    name, is_pointwise = name_of(op), _is_pointwise(op)

    def in_int32(*args: Any, **kwargs: Any) -> Any:
        common = torch.result_type(*args[:2]) if name in _COMPARISONS else results[0]

        def widened(argument: str, value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return torch.int32 if value in DTYPES else value
            if argument in _MASKS:
                return value.bool()
            if (
                is_pointwise
                and common in DTYPES
                and (argument != "exponent" or torch.is_tensor(value))
            ):
                return _operand(value, common)
            if argument in DATA or name not in MOVES | WRITES:
                return pytree.tree_map_only(Tensor, _widened, value)
            return value

        found, tree = pytree.tree_flatten(call_with(op, args, kwargs, widened))
        narrowed = [
            stored_as(x.int() if name in _IN_RANGE else wrapped(x, dtype), dtype)
            if dtype in DTYPES
            else x
            for x, dtype in zip(found, results, strict=True)
        ]
        return pytree.tree_unflatten(narrowed, tree)

    return in_int32


def _widened(x: Tensor) -> Tensor:
    return x.int() if x.dtype in DTYPES else x


def _operand(value: Any, dtype: torch.dtype) -> Any:
    """An operand of a pointwise op, which PyTorch first casts to the dtype that it computes in."""
    if isinstance(value, Tensor):
        return wrapped(value, dtype)
    if isinstance(value, int | torch.SymInt) and not isinstance(value, bool):
        limits = torch.iinfo(dtype)
        return (value - limits.min) % 2**limits.bits + limits.min
    return value
