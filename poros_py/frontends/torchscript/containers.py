"""TorchScript's ops on lists and dicts."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from poros_py.frontends.stand_ins import Size, depends_on_data, kind_of
from poros_py.frontends.torchscript import scalars
from poros_py.frontends.torchscript.values import (
    SCALARS,
    Pile,
    Refusal,
    ScriptList,
    as_tensor,
    dtype_of,
    tensor_of,
    to_python,
    uneven_axis,
)


def length(items: ScriptList) -> Size:
    return items.items.length() if isinstance(items.items, Pile) else len(items.items)


def unbind(tensor: torch.Tensor, dim: int) -> ScriptList:
    if isinstance(tensor.shape[dim], torch.SymInt):
        return ScriptList(Pile(tensor.movedim(dim, 0)))
    return ScriptList(list(tensor.unbind(dim)))


def stack(pile: Pile, dim: int) -> torch.Tensor:
    return pile.stacked().data.movedim(0, dim).clone(memory_format=torch.contiguous_format)


def cat(pile: Pile, dim: int) -> torch.Tensor:
    rank = pile.data.dim() - (pile.axis is None)
    return pile.concatenated(range(rank)[dim]).data.clone(memory_format=torch.contiguous_format)


def _get(items: ScriptList, index: Size) -> Any:
    if isinstance(items.items, Pile):
        return items.items.element(index)
    if depends_on_data(index):
        return _piled(items.items).element(index)
    return items.items[index]


def _piled(elements: list[Any]) -> Pile:
    """A list of fixed length, in the form that an index which varies can read."""
    elements = [as_tensor(element) for element in elements]
    if elements and all(isinstance(element, SCALARS) for element in elements):
        numbers = [tensor_of(element, dtype_of(elements[0])) for element in elements]
        return Pile(torch.stack(numbers), of_scalars=True)
    if (
        not all(isinstance(element, torch.Tensor) for element in elements)
        or len({kind_of(element) for element in elements}) != 1
        or uneven_axis([element.shape for element in elements]) is not None
    ):
        raise Refusal("an index that varies needs a list of numbers, or of tensors of one type")
    return Pile(torch.stack(elements))


def _append(items: ScriptList, element: Any) -> ScriptList:
    if isinstance(items.items, Pile):
        items.items = items.items.appended(element)
    else:
        items.items.append(element)
    return items


def _extend(items: ScriptList, more: ScriptList) -> ScriptList:
    if isinstance(more.items, Pile) and items.items == []:
        items.items = more.items
        return items
    for element in list(more.elements()):
        _append(items, element)
    return items


def _copy(items: ScriptList) -> ScriptList:
    return ScriptList(items.items if isinstance(items.items, Pile) else list(items.items))


def _slice(items: ScriptList, start: Any, stop: Any, step: Any) -> ScriptList:
    pile = items.items
    if isinstance(pile, Pile) and pile.axis is None:
        if step > 0:
            data = torch.ops.aten.slice.Tensor(pile.data, 0, start, stop, step)
            return ScriptList(Pile(data, pile.of_scalars))
        if (start, stop, step) == (None, None, -1):
            return ScriptList(Pile(pile.data.flip(0), pile.of_scalars, copied=(pile.data,)))
    return ScriptList(items.elements()[start:stop:step])


def _reverse(items: ScriptList) -> None:
    items.items = _slice(items, None, None, -1).items


def _set(items: ScriptList, index: Size, element: Any) -> ScriptList:
    items.elements()[index] = element
    return items


def _repeat(items: ScriptList, times: Size) -> ScriptList:
    return ScriptList(items.elements() * int(times))


def _repeat_in_place(items: ScriptList, times: Size) -> ScriptList:
    items.items = _repeat(items, times).items
    return items


def _matches(items: ScriptList, wanted: Any) -> list[Any]:
    return [scalars.equal(element, to_python(wanted)) for element in to_python(items)]


def _index(items: ScriptList, wanted: Any) -> int:
    return [bool(match) for match in _matches(items, wanted)].index(True)


def _remove(items: ScriptList, wanted: Any) -> None:
    del items.elements()[_index(items, wanted)]


def _by_key(method: Callable[..., Any]) -> Callable[..., Any]:
    def run(mapping: dict[Any, Any], key: Any, *rest: Any) -> Any:
        return method(mapping, as_key(key), *rest)

    return run


def as_key(key: Any) -> Any:
    return int(key) if isinstance(key, torch.SymInt) else key


LIST_OPS: dict[str, Callable[..., Any]] = {
    "len": length,
    "__getitem__": _get,
    "select": _get,
    "_set_item": _set,
    "append": _append,
    "extend": _extend,
    "add_": _extend,
    "add": lambda items, more: _extend(_copy(items), more),
    "mul": _repeat,
    "mul_": _repeat_in_place,
    "list": _copy,
    "copy": _copy,
    "slice": _slice,
    "reverse": _reverse,
    "insert": lambda items, index, element: items.elements().insert(index, element),
    "pop": lambda items, index: items.elements().pop(index),
    "Delete": lambda items, index: operator.delitem(items.elements(), index),
    "remove": _remove,
    "clear": lambda items: setattr(items, "items", []),
    "sort": lambda items, reverse: items.elements().sort(reverse=reverse),
    "sorted": lambda items: ScriptList(sorted(items.elements())),
    "index": _index,
    "count": lambda items, wanted: sum(map(scalars.to_int, _matches(items, wanted))),
    "__contains__": lambda items, wanted: scalars.any_of(_matches(items, wanted)),
    "eq": lambda a, b: scalars.equal(to_python(a), to_python(b)),
    "ne": lambda a, b: torch.sym_not(scalars.equal(to_python(a), to_python(b))),
    "dict": lambda pairs: {as_key(key): value for key, value in pairs.elements()},
}

DICT_OPS: dict[str, Callable[..., Any]] = {
    "len": len,
    "__getitem__": _by_key(operator.getitem),
    "__contains__": _by_key(operator.contains),
    "_set_item": _by_key(operator.setitem),
    "Delete": _by_key(operator.delitem),
    **{name: _by_key(getattr(dict, name)) for name in ("get", "pop", "setdefault")},
    **{name: getattr(dict, name) for name in ("clear", "copy", "popitem", "update")},
    "dict": dict,
    "keys": lambda mapping: ScriptList(list(mapping)),
    "values": lambda mapping: ScriptList(list(mapping.values())),
    "items": lambda mapping: ScriptList(list(mapping.items())),
}
