"""Varies one example call into the cases that converters get wrong."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from poros_py.graph.inputs import Input
from poros_py.graph.torch_private import schema_of
from poros_py.graph.types import dtype_name
from poros_py.testing.calls import Call, is_axis
from poros_py.testing.opinfo.cases import cropped, shrinkable

LARGE = 300.0
"""Its square overflows float16, and its exponential overflows float32."""
SMALL = 1e-3
"""Its square is below the usual epsilons."""
_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool)


@dataclass(frozen=True)
class HardCase:
    name: str
    call: Call
    ranges: tuple[Input, ...] = ()
    """The inputs, if their shapes are dynamic."""
    is_chained: bool = False
    """Whether other ops make its operands and read its results, for TensorRT to fuse it with."""


def _dtypes(call: Call) -> Iterator[HardCase]:
    if not (tensors := call.tensors()):
        return
    own = next((x.dtype for x in tensors if x.is_floating_point()), tensors[0].dtype)
    for dtype in (each for each in _DTYPES if each != own):
        yield HardCase(dtype_name(dtype), _retyped(call, own, dtype))
    names = [name for name in call.arguments if any(x.dtype == own for x in call.tensors([name]))]
    if len(names) > 1:
        for name, dtype in ((names[0], torch.float16), (names[-1], torch.int64)):
            yield HardCase(f"{name} alone {dtype_name(dtype)}", _retyped(call, own, dtype, [name]))
    if own.is_floating_point:
        for name, largest in (("large", LARGE), ("small", SMALL)):
            scaled = call.mapped(functools.partial(_scaled, largest), _first_floats(call))
            yield HardCase(f"float16, {name} values", _retyped(scaled, own, torch.float16))


def _retyped(call: Call, old: torch.dtype, new: torch.dtype, names: Any = None) -> Call:
    def cast(x: torch.Tensor) -> torch.Tensor:
        if x.dtype != old or new.is_floating_point:
            return x.to(new) if x.dtype == old else x
        return x > 0 if new == torch.bool else (x * 4 if x.is_floating_point() else x).to(new)

    return call.mapped(cast, names)


def _first_floats(call: Call) -> list[str]:
    return _floats(call)[:1]


def _floats(call: Call) -> list[str]:
    return [n for n in call.arguments if any(map(torch.is_floating_point, call.tensors([n])))]


def _scaled(largest: float, x: torch.Tensor) -> torch.Tensor:
    return (x.double() * largest / (x.abs().max().item() or 1)).to(x.dtype)


def _dynamic_shapes(call: Call) -> Iterator[HardCase]:
    sizes = {size for x in call.inputs for size in x.shape}
    first = {size for x in call.inputs[:1] for size in x.shape[:1]}
    seen = [[tuple(x.shape) for x in call.inputs]]
    for name, varying in (("the first axis", first), ("every axis", sizes)):
        ranges = shrinkable(call.inputs, varying, lambda x: call.with_inputs(x).result())
        if (least := [each.min for each in ranges]) not in seen:
            seen.append(least)
            yield HardCase(name, call, tuple(ranges))


def _size_1(call: Call) -> Iterator[HardCase]:
    sizes = dict.fromkeys(size for x in call.tensors() for size in x.shape if size > 1)
    for size in sizes:
        crop = functools.partial(cropped, sizes={size: 1})
        yield HardCase(f"axes of size {size}", call.mapped(crop))
    yield HardCase("every axis", call.mapped(lambda x: cropped(x, dict.fromkeys(sizes, 1))))
    for name in call.arguments:  # One axis of one operand: it broadcasts, or equal sizes part.
        for axis in range(max((x.ndim for x in call.tensors([name])), default=0)):
            narrow = functools.partial(_narrowed, axis)
            yield HardCase(f"axis {axis} of {name}", call.mapped(narrow, [name]))


def _narrowed(axis: int, x: torch.Tensor) -> torch.Tensor:
    return x.narrow(axis, 0, 1) if axis < x.ndim else x


def _ranks(call: Call) -> Iterator[HardCase]:
    rank = max((x.ndim for x in call.tensors()), default=0)
    changes: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "0-d": functools.partial(_last_axes, 0),
        "1-d": functools.partial(_last_axes, 1),
        f"{max(rank - 1, 0)}-d": functools.partial(_last_axes, max(rank - 1, 0)),
        f"{rank + 1}-d": lambda x: torch.stack([x, x.flip(-1)]) if x.ndim == rank else x,
    }
    for name, change in changes.items():
        changed = call.mapped(change)
        last = {x.name: _like(x, [-1]) for x in schema_of(call.op).arguments if is_axis(x)}
        yield HardCase(name, changed if changed.result() is not None else changed.changed(last))
    for name in call.arguments:
        yield HardCase(f"{name} alone 0-d", call.mapped(changes["0-d"], [name]))


def _last_axes(count: int, x: torch.Tensor) -> torch.Tensor:
    return x[(0,) * max(x.ndim - count, 0)]


def _like(argument: Any, axes: list[int]) -> Any:
    return axes if "List" in str(argument.type) else axes[0]


def _axes(call: Call) -> Iterator[HardCase]:
    rank = next((x.ndim for x in call.tensors()), 0)
    for argument in schema_of(call.op).arguments:
        name, given = argument.name, call.value(argument.name)
        # A custom op's axis may go by any name.
        might_be = type(given) is int and -rank <= given < rank and call.op.namespace != "aten"
        if not is_axis(argument) and not might_be:
            continue
        values = [_like(argument, [axis]) for axis in range(-rank - 1, rank + 1)]
        if "List" in str(argument.type):
            listed = list(given) if isinstance(given, list | tuple) else []
            values += [[x - rank if x >= 0 else x + rank for x in listed], [-1, 0], []]
        for value in [*values, None] if "Optional" in str(argument.type) else values:
            yield HardCase(f"{name}={value}", call.changed({name: value}))


def _values(call: Call) -> Iterator[HardCase]:
    specials = {"NaN": math.nan, "infinity": math.inf, "-infinity": -math.inf, "zeros": 0.0}
    names = [name for name in _floats(call) if name not in call.constants]
    for name in names:
        where = f" in {name}" if len(names) > 1 else ""
        for label, value in specials.items():
            yield HardCase(label + where, call.mapped(functools.partial(_with, value), [name]))
    changes: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "all zero": torch.zeros_like,
        "all negative": lambda x: -x.abs(),
        "whole and half numbers": lambda x: (_scaled(3, x) * 2).round() / 2,
        "large": functools.partial(_scaled, LARGE),
        "small": functools.partial(_scaled, SMALL),
    }
    for label, change in changes.items():
        yield HardCase(label, call.mapped(change, names[:1]))


def _with(value: float, x: torch.Tensor) -> torch.Tensor:
    """The value in the first element and in one near the middle, so that most rows stay clean."""
    flat = x.flatten().clone()
    flat[[0, min(x.numel() // 2 + 1, x.numel() - 1)]] = value
    return flat.reshape(x.shape)


def _operands(call: Call) -> Iterator[HardCase]:
    names = [name for name in call.arguments if call.tensors([name])]
    for name in names:
        kind = "computed" if name in call.constants else "constant"
        flipped = dataclasses.replace(call, constants=call.constants ^ {name})
        if flipped.inputs:
            yield HardCase(f"{name} {kind}", flipped)
    yield HardCase(
        "all but one constant", dataclasses.replace(call, constants=frozenset(names[1:]))
    )
    yield HardCase("between other ops", call, is_chained=True)


def _arguments(call: Call) -> Iterator[HardCase]:
    """Other values of the options, since a converter may take one and ignore it."""
    for argument in schema_of(call.op).arguments:
        name, given, kind = argument.name, call.value(argument.name), str(argument.real_type)
        values: list[Any] = []
        if is_axis(argument) or name in ("pin_memory", "train", "training", "dropout_p"):
            continue
        if isinstance(given, bool):
            values = [not given]
        elif isinstance(given, int | float) and ("float" in kind or "number" in kind):
            values = [given + 0.75, -given, 0 * given]
        elif isinstance(given, int) and "int" in kind:
            values = [given + 1]
        elif given is None and ("float" in kind or "number" in kind):
            values = [0.75]
        if argument.has_default_value():
            values.append(argument.default_value)
        for value in [*values, None] if "Optional" in kind else values:
            yield HardCase(f"{name}={value!r}", call.changed({name: value}))


GROUPS: dict[str, Callable[[Call], Iterator[HardCase]]] = {
    "dtypes": _dtypes,
    "dynamic shapes": _dynamic_shapes,
    "size 1": _size_1,
    "ranks": _ranks,
    "axes": _axes,
    "values": _values,
    "operands": _operands,
    "arguments": _arguments,
}
