"""float64 where nothing is computed in it: a cast of a narrower float, and a filled result.

A cast is undone by the cast back. A result of the model is made as its bits, in int64.
"""

import functools
import struct
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from poros_py.graph.torch_private import OpOverload
from poros_py.graph.types import named_arguments, type_of
from poros_py.lowering.decomposing import Definition
from poros_py.lowering.dtypes.edges import source_of, stored_as
from poros_py.lowering.dtypes.ops import CASTS, call_with, name_of

DTYPES = (torch.float64, torch.uint64)

_HELD_BY_FLOAT32 = (
    *(torch.float32, torch.float16, torch.bfloat16),
    *(torch.int16, torch.int8, torch.uint8, torch.bool),
)
_FILL_VALUES: dict[str, float | None] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), 0.0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1.0),
    **dict.fromkeys(("full", "full_like", "new_full")),
}
_ROUND_THEIR_SCALE = (
    "quantized_decomposed.quantize_per_tensor.",
    "quantized_decomposed.dequantize_per_tensor.",
)
_MANTISSA_BITS, _EXPONENT_BIAS, _EXPONENT_OF_INFINITY = 52, 1023, 2047


def emulation_of(node: Node) -> Definition | None:
    name, operands = name_of(node.target), node.all_input_nodes
    if name in CASTS and type_of(node).dtype == torch.float64:
        return _widening if type_of(operands[0]).dtype in _HELD_BY_FLOAT32 else None
    if name in _FILL_VALUES and type_of(node).dtype == torch.float64 and _is_result(node):
        value = named_arguments(node).get("fill_value", _FILL_VALUES[name])
        if isinstance(value, int | float):
            return _filled(node.target, struct.unpack("q", struct.pack("d", value))[0])
    if name == "hash_tensor" and type_of(operands[0]).dtype in _HELD_BY_FLOAT32[:3]:
        return _hash
    is_widened = all(source_of(x) for x in operands if type_of(x).dtype == torch.float64)
    if is_widened and str(node.target).startswith(_ROUND_THEIR_SCALE):
        return _with_float32(node.target)
    return None


def is_widened_result(node: Node) -> bool:
    """Whether the node is a cast to float64 that the graph only returns."""
    return bool(source_of(node)) and type_of(node).dtype == torch.float64 and _is_result(node)


def _is_result(node: Node) -> bool:
    """Whether the graph returns the node, and nothing else reads it."""
    return bool(node.users) and all(user.op == "output" for user in node.users)


def from_bits(x: Tensor, **_: Any) -> Tensor:
    """`x.double()`, as a view of integers that an engine can compute."""
    return _bits(x.float()).view(torch.float64)


def _bits(x: Tensor) -> Tensor:
    """The bits of a float32 as a float64."""
    mantissa, exponent = torch.frexp(x.abs().nan_to_num(1.5, 1.0))
    biased = torch.where(x.isfinite(), exponent + (_EXPONENT_BIAS - 1), _EXPONENT_OF_INFINITY)
    fraction = (mantissa * 2**24 - 2**23).long() * 2 ** (_MANTISSA_BITS - 23)
    magnitude = torch.where(x == 0, 0, biased.long() * 2**_MANTISSA_BITS + fraction)
    return torch.where(x.signbit(), magnitude + torch.iinfo(torch.int64).min, magnitude)


def _widening(x: Tensor, *_: Any, **__: Any) -> Any:
    return stored_as(x.float(), torch.float64)


@functools.cache
def _filled(op: OpOverload, bits: int) -> Definition:
    def filled_with_bits(*args: Any, **kwargs: Any) -> Tensor:
        shape = op(*args, **kwargs).shape
        return torch.full(shape, bits, dtype=torch.int64).view(torch.float64)

    return filled_with_bits


@functools.cache
def _with_float32(op: OpOverload) -> Definition:
    def narrowed(_: str, value: Any) -> Any:
        return value.float() if getattr(value, "dtype", None) == torch.float64 else value

    def with_float32(*args: Any, **kwargs: Any) -> Any:
        return call_with(op, args, kwargs, narrowed)

    return with_float32


def _hash(x: Tensor, dim: Any = (), *, keepdim: bool = False, mode: int = 0) -> Any:
    """`hash_tensor`: the exclusive or of the elements' bits as float64, from each bit's parity."""
    if mode:
        return NotImplemented
    places = torch.arange(64)
    axes = [axis % max(x.ndim, 1) for axis in dim] or list(range(x.ndim))
    bits = (_bits(x.float()).unsqueeze(-1) >> places) % 2
    parity = bits.sum(axes, keepdim) % 2 if x.ndim else bits
    return (parity << places).sum(-1).view(torch.uint64)
