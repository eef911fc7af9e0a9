"""Finds the Python function that does what an op with a schema does."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from poros_py.frontends.torchscript import containers, numbers, scalars
from poros_py.frontends.torchscript.torch_private import Schema
from poros_py.frontends.torchscript.values import (
    Number,
    Pile,
    ScriptList,
    dtype_of,
    from_python,
    leaves_of,
    tensor_of,
    to_python,
)
from poros_py.graph.torch_private import is_kernel

aten = torch.ops.aten
Operator = Callable[..., Any]

DTYPES = (
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128, torch.bool),
    *(torch.qint8, torch.quint8, torch.qint32, torch.bfloat16),
)
"""In the order of the integers by which TorchScript knows them."""


def _item(value: Any) -> Any:
    if isinstance(value, Number) and value.pinned is None and not isinstance(value.value, list):
        return value.value
    value = to_python(value)
    return value.item() if isinstance(value, torch.Tensor) else value


def _new_tensor(data: Any, dtype: int | None, device: Any, requires_grad: bool = False) -> Any:
    wanted = None if dtype is None else DTYPES[dtype]
    if isinstance(data, torch.Tensor):
        return data.to(device=device, dtype=wanted)
    if isinstance(data, ScriptList) and isinstance(data.items, Pile):
        data = data.items.data
    natural = next(leaves_of(data), 0.0)
    natural = natural.dtype if isinstance(natural, torch.Tensor) else dtype_of(natural)
    wanted = wanted or (torch.get_default_dtype() if natural.is_floating_point else natural)
    if isinstance(data, torch.Tensor):
        return data.to(device=device, dtype=wanted, copy=True)
    return tensor_of(to_python(data), wanted, device)


def _all_close(a: torch.Tensor, b: torch.Tensor, *tolerances: Any) -> Any:
    return torch.isclose(a, b, *tolerances).all().item()


def _equal(a: torch.Tensor, b: torch.Tensor) -> Any:
    return bool(scalars.equal(a.shape, b.shape)) and (a == b).all().item()


def _convolve_padded(x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> Any:
    return getattr(aten, f"conv{weight.dim() - 2}d").padding(x, weight, *rest)


def _format(template: str, *values: Any) -> str:
    first, *pieces = template.split("{}")
    return first + "".join(f"{_shown(v)}{piece}" for v, piece in zip(values, pieces, strict=False))


def _shown(value: Any) -> str:
    return "a tensor" if isinstance(value, torch.Tensor) else str(value)


def _identical(a: Any, b: Any) -> bool:
    return a is b


# These see lists and numbers as the interpreter holds them.
_DIRECT: dict[str, Operator] = {
    **dict.fromkeys(("aten::item", "aten::ScalarImplicit"), _item),
    **dict.fromkeys(("aten::Int.Tensor", "aten::IntImplicit"), lambda x: scalars.to_int(_item(x))),
    **dict.fromkeys(
        ("aten::Float.Tensor", "aten::FloatImplicit"), lambda x: scalars.to_float(_item(x))
    ),
    **dict.fromkeys(("aten::Bool.Tensor", "aten::is_nonzero"), lambda x: scalars.to_bool(_item(x))),
    **dict.fromkeys(("aten::tensor", "aten::as_tensor"), _new_tensor),
    "aten::set_grad_enabled": lambda enabled: None,
    **dict.fromkeys(
        (
            *("prim::unchecked_unwrap_optional", "aten::_unwrap_optional"),
            *("aten::wait", "aten::requires_grad_", "prim::data"),
        ),
        lambda value, *_: value,
    ),
    "prim::NumToTensor": lambda value: Number(value, dtype_of(value)),
    "aten::__is__": _identical,
    "aten::__isnot__": lambda a, b: not _identical(a, b),
    "aten::_shape_as_tensor": lambda x: Number(list(to_python(x).shape), torch.int64),
    "aten::unbind.int": lambda x, dim: containers.unbind(to_python(x), dim),
    "prim::TupleIndex": lambda items, index: items[index],
    "prim::EnumName": lambda member: member.name,
    "prim::EnumValue": lambda member: member.value,
    "aten::eq.enum": _identical,
    "aten::ne.enum": lambda a, b: not _identical(a, b),
}

# ATen's or TorchScript's own versions of these fail on symbolic sizes, or fix them.
_PYTHON: dict[str, Operator] = {
    **dict.fromkeys(
        ("aten::size", "aten::sym_size", "prim::shape"),
        lambda x, dim=None: x.shape if dim is None else x.shape[dim],
    ),
    **{
        f"aten::{name}": getattr(torch.Tensor, name)
        for name in ("dim", "numel", "is_floating_point", "is_complex", "element_size")
    },
    **{
        f"prim::{name}": functools.partial(lambda name, x: getattr(x, name), name)
        for name in ("device", "is_cuda", "is_cpu", "is_nested", "is_sparse", "is_quantized")
    },
    "aten::stride": lambda x, dim=None: list(x.stride()) if dim is None else x.stride(dim),
    "aten::len.Tensor": lambda x: x.shape[0],
    "prim::dtype": lambda x: DTYPES.index(x.dtype),
    "prim::requires_grad": lambda x: False,
    "aten::is_grad_enabled": lambda: False,
    "aten::equal": _equal,
    "aten::allclose": _all_close,
    "aten::_convolution": lambda *arguments: aten.convolution.default(*arguments[:9]),
    "aten::_convolution_mode": _convolve_padded,
    "aten::__interpolate": functional.interpolate,
    "aten::split.sizes": aten.split_with_sizes.default,
    "aten::einsum.sublist": torch.einsum,
    "aten::percentFormat": lambda template, *values: _format(re.sub("%.", "{}", template), *values),
    "aten::format": _format,
    "aten::str": _shown,
}


def operator_for(schema: Schema) -> Operator:
    name = schema.name.partition("::")[2]
    for key in (f"{schema.name}.{schema.overload_name}", schema.name):
        if key in _DIRECT:
            return _DIRECT[key]
        if key in _PYTHON:
            return _on_python_values(_PYTHON[key])
    kinds = [argument.type.kind() for argument in schema.arguments]
    op = _overload(schema)
    if not is_kernel(op):
        if kinds[:1] == ["ListType"] and name in containers.LIST_OPS:
            return containers.LIST_OPS[name]
        if kinds[:1] == ["DictType"] and name in containers.DICT_OPS:
            return containers.DICT_OPS[name]
        if (name, kinds) == ("mul", ["IntType", "ListType"]):
            return lambda times, items: containers.LIST_OPS["mul"](items, times)
        if (name, kinds) == ("dict", []):
            return dict
        if (name, kinds) == ("split", ["TensorType", "ListType", "IntType"]):
            return _on_python_values(aten.split_with_sizes.default)
        if "Tensor" not in str(schema).partition("(")[2]:
            gives_float = [str(result.type) for result in schema.returns] == ["float"]
            return _on_python_values(lambda *xs: scalars.compute(name, op, list(xs), gives_float))
    return _TensorOp(name, schema, op)


def _overload(schema: Schema) -> Any:
    namespace, _, name = schema.name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    return getattr(packet, schema.overload_name or "default", None)


def _on_python_values(function: Operator) -> Operator:
    return lambda *arguments: from_python(function(*map(to_python, arguments)))


class _TensorOp:
    def __init__(self, name: str, schema: Schema, op: Any) -> None:
        self._name = name
        self._op = op
        self._parameters = [(p.name, p.kwarg_only, p.alias_info) for p in schema.arguments]
        self._mutates = schema.is_mutable
        self._foldable = is_kernel(op) and torch.Tag.nondeterministic_seeded not in op.tags

    def __call__(self, *arguments: Any) -> Any:
        first = arguments[0] if arguments else None
        if isinstance(first, ScriptList) and isinstance(first.items, Pile) and len(arguments) == 2:
            if self._name == "stack":
                return containers.stack(first.items, arguments[1])
            if self._name in ("cat", "concat", "concatenate"):
                return containers.cat(first.items, arguments[1])
        if isinstance(first, Number) and self._foldable:
            folded = self._fold(arguments)
            if folded is not None:
                return folded
        return from_python(self._call(*arguments))

    def _fold(self, arguments: tuple[Any, ...]) -> Number | None:
        if any(isinstance(argument, torch.Tensor | ScriptList) for argument in arguments):
            return None
        number = arguments[0]
        folded = numbers.fold(self._name.removesuffix("_"), self._call, arguments)
        if folded is None or not self._mutates:
            return folded
        if not self._name.endswith("_"):
            return None
        number.value, number.rounded = folded.value, folded.rounded
        return number  # type: ignore[no-any-return]

    def _call(self, *arguments: Any) -> Any:
        args, kwargs = [], {}
        for (name, by_name, alias), value in zip(self._parameters, arguments, strict=True):
            if isinstance(value, Number):
                if alias is not None:
                    value = value.tensor(pin=alias.is_write)
                else:
                    value = numbers.as_operand(self._name, value, arguments[0])
            if by_name:
                kwargs[name] = to_python(value)
            else:
                args.append(to_python(value))
        return self._op(*args, **kwargs)
