"""The nodes whose meaning lies in their attributes, their types or their number of values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from poros_py.errors import PorosError
from poros_py.frontends.stand_ins import Size, depends_on_data
from poros_py.frontends.torchscript.containers import as_key
from poros_py.frontends.torchscript.values import (
    UNSET,
    Instance,
    Number,
    Pile,
    Refusal,
    ScriptList,
    to_python,
)

Run = Callable[..., Sequence[Any]]


class Raised(PorosError):
    """The model's own `raise` or failed `assert`."""


def _raise(message: str, kind: str | None = None) -> Sequence[Any]:
    raise Raised(f"{(kind or 'Exception').rpartition('.')[2]}: {message}".splitlines()[0])


def _set_attribute(name: str) -> Run:
    def run(instance: Instance, value: Any) -> Sequence[Any]:
        instance.attributes[name] = value
        return ()

    return run


def _unpack_list(count: int) -> Run:
    def run(items: ScriptList) -> Sequence[Any]:
        if len(elements := items.elements()) != count:
            raise ValueError(f"expected {count} elements in a list but found {len(elements)}")
        return elements

    return run


def _to_list(tensor: Any, *_: Any) -> Any:
    tensor = to_python(tensor)
    if tensor.dim() == 0:
        return tensor.item()
    if tensor.dim() == 1 and not isinstance(tensor.shape[0], int):
        return ScriptList(Pile(tensor.clone(), of_scalars=True))
    if depends_on_data(tensor.shape[0]):
        raise Refusal("nested lists whose length depends on data cannot be represented")
    return ScriptList([_to_list(tensor[index]) for index in range(tensor.shape[0])])


def _is_instance(value: Any, script_type: Any) -> bool:
    kind, inner = script_type.kind(), script_type.containedTypes()
    if kind in ("OptionalType", "UnionType"):
        optional = kind == "OptionalType" and value is None
        return optional or any(_is_instance(value, each) for each in inner)
    if isinstance(value, ScriptList):
        first = [value.items.element(0)] if isinstance(value.items, Pile) else value.items[:1]
        return kind == "AnyListType" or (
            kind == "ListType" and all(_is_instance(item, inner[0]) for item in first)
        )
    if isinstance(value, dict):
        pairs = (all(map(_is_instance, pair, inner)) for pair in value.items())
        return kind == "DictType" and all(pairs)
    if isinstance(value, tuple):
        fits = kind == "TupleType" and len(value) == len(inner)
        return kind == "AnyTupleType" or (fits and all(map(_is_instance, value, inner)))
    if isinstance(value, Instance) and kind in ("ClassType", "InterfaceType"):
        raise Refusal("the class of an object cannot be tested")
    if isinstance(value, bool | torch.SymBool):
        return bool(kind == "BoolType")
    python_types: dict[str, Any] = {
        "TensorType": torch.Tensor | Number,
        "IntType": Size,
        "FloatType": float | torch.SymFloat,
        "StringType": str,
        "NoneType": type(None),
        "DeviceObjType": torch.device,
        "AnyType": object,
    }
    return isinstance(value, python_types.get(kind, ()))


def _enter(node: torch.Node) -> Run:
    if not str(node.inputsAt(0).type()).endswith(("grad_mode.no_grad", "record_function")):
        raise Refusal("of all context managers, only torch.no_grad can be compiled; take it out")
    return lambda manager: (None,)


PRIMITIVES: dict[str, Callable[[Any], Run]] = {
    "prim::ListConstruct": lambda _: lambda *items: (ScriptList(list(items)),),
    "prim::TupleConstruct": lambda _: lambda *items: (items,),
    "prim::DictConstruct": lambda _: (
        lambda *items: (dict(zip(map(as_key, items[::2]), items[1::2], strict=True)),)
    ),
    "prim::ListUnpack": lambda node: _unpack_list(node.outputsSize()),
    "prim::TupleUnpack": lambda _: lambda items: items,
    "prim::TupleSlice": lambda node: _tuple_slice(node.i("beg"), node.i("end")),
    "prim::ConstantChunk": lambda node: _chunk(node.i("chunks"), node.i("dim")),
    "prim::Uninitialized": lambda _: lambda: (UNSET,),
    "prim::CreateObject": lambda _: lambda: (Instance(),),
    "prim::GetAttr": lambda node: _get_attribute(node.s("name")),
    "prim::SetAttr": lambda node: _set_attribute(node.s("name")),
    "prim::RaiseException": lambda _: _raise,
    "prim::unchecked_cast": lambda _: lambda value: (value,),
    "prim::isinstance": lambda node: _type_test(node.tys("types")),
    "prim::tolist": lambda _: lambda *values: (_to_list(*values),),
    "prim::Enter": _enter,
    "prim::Exit": lambda _: lambda manager: (None,),
    "prim::Print": lambda _: lambda *values: (),
    "aten::warn": lambda _: lambda *values: (),
}


def _tuple_slice(start: int, stop: int) -> Run:
    return lambda items: (items[start:stop],)


def _chunk(chunks: int, dim: int) -> Run:
    return lambda tensor: torch.chunk(to_python(tensor), chunks, dim)


def _get_attribute(name: str) -> Run:
    return lambda instance: (instance.attributes[name],)


def _type_test(types: list[Any]) -> Run:
    return lambda value: (any(_is_instance(value, each) for each in types),)
