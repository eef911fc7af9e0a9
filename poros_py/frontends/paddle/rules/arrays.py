"""Ops on tensor arrays."""

import torch
from torch import Tensor

from poros_py.frontends.paddle.arrays import Array, Listed
from poros_py.frontends.paddle.registry import paddle_rule
from poros_py.frontends.paddle.values import Index, Known, Value

_END = 2**31 - 1


@paddle_rule("create_array")
def create_array() -> Array:
    return Listed()


@paddle_rule("array_length")
def array_length(array: Array) -> Known:
    return Known.of([array.length], (1,), torch.int64)


@paddle_rule("array_read", "slice_array_dense")
def array_read(array: Array, index: Index, *, device: torch.device) -> Value:
    element: Value = array.read(index, device)
    return element


@paddle_rule("array_write_")
def array_write(array: Array, value: Value, index: Index, *, device: torch.device) -> Array:
    return array.written(index, value, device)


@paddle_rule("slice_array")
def slice_array(array: Array, start: Index, end: Index, *, device: torch.device) -> Array:
    return array.sliced(start, end, device)


@paddle_rule("array_pop")
def array_pop(array: Array, *, index: int, device: torch.device) -> tuple[Array, Value]:
    popped = array.read(index, device)
    if isinstance(array, Listed):
        index %= array.length
        return Listed(array.items[:index] + array.items[index + 1 :]), popped
    if index not in (0, -1):
        raise ValueError("a list that a loop has filled can be popped only at either end")
    return array.sliced(*((1, _END) if index == 0 else (0, -1)), device), popped


@paddle_rule("array_to_tensor")
def array_to_tensor(
    array: Array, *, axis: int, use_stack: bool, device: torch.device
) -> tuple[Tensor, Tensor]:
    return array.joined(axis, use_stack, device)
