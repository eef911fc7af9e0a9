"""How nested values map to the flat ones that cross into and out of a recorded block.

A cell is a list, dict, object or tensor that exists outside the block, which may change it.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from poros_py.frontends.stand_ins import Irreconcilable, depends_on_data, require_same_kind
from poros_py.frontends.torchscript.aliases import Aliases
from poros_py.frontends.torchscript.values import (
    SCALARS,
    UNSET,
    Instance,
    Pile,
    ScriptList,
    as_tensor,
    dtype_of,
    uneven_axis,
)


@dataclass(frozen=True)
class Leaf:
    example: Any = field(compare=False)


@dataclass(frozen=True)
class Fixed:
    """A value that no tensor holds: None, a string, a device, or a variable that is not set."""

    value: Any


@dataclass(frozen=True)
class Cell:
    index: int
    target: Any = field(compare=False)


@dataclass(frozen=True)
class Group:
    kind: type
    keys: tuple[Any, ...]
    parts: tuple["Layout", ...]
    shared: bool = False


@dataclass(frozen=True)
class Piled:
    axis: int | None
    dtype: torch.dtype
    of_scalars: bool
    shape: tuple[Any, ...] = field(compare=False)
    device: torch.device | None = field(compare=False)
    shared: bool = False


Layout = Leaf | Fixed | Cell | Group | Piled
_UNSET = Fixed(UNSET)


def parts_of(container: Any) -> dict[Any, Any]:
    if isinstance(container, Instance):
        return container.attributes
    if isinstance(container, ScriptList):
        return {} if isinstance(container.items, Pile) else dict(enumerate(container.items))
    return container if isinstance(container, dict) else dict(enumerate(container))


def describe(value: Any, cells: Sequence[Any], seen: set[int] | None = None) -> Layout:
    seen = set() if seen is None else seen
    value = as_tensor(value)
    for index, cell in enumerate(cells):
        if cell is value:
            return Cell(index, cell)
    if isinstance(value, (torch.Tensor, *SCALARS)):
        return Leaf(value)
    if not isinstance(value, tuple | dict | ScriptList | Instance):
        return Fixed(value)
    if not isinstance(value, tuple) and id(value) in seen:
        raise Irreconcilable("a list, dict or object made in the block leaves it under two names")
    seen.add(id(value))
    shared = isinstance(value, ScriptList) and value.shared
    if isinstance(value, ScriptList) and isinstance(pile := value.items, Pile):
        shape = tuple(pile.data.shape[1:] if pile.axis is None else pile.data.shape)
        return Piled(pile.axis, pile.data.dtype, pile.of_scalars, shape, pile.data.device, shared)
    parts = parts_of(value)
    layouts = tuple(describe(part, cells, seen) for part in parts.values())
    return Group(type(value), tuple(parts), layouts, shared)


def join(a: Layout, b: Layout, cells: Sequence[Any]) -> Layout:
    """A layout that holds the values of both."""
    if a == b or _UNSET in (a, b):
        return b if a == _UNSET else a
    if isinstance(a, Cell) or isinstance(b, Cell):
        joined = join(_opened(a, cells), _opened(b, cells), cells)
        if isinstance(joined, Group | Piled):
            return dataclasses.replace(joined, shared=True)
        return joined
    if isinstance(a, Group) and isinstance(b, Group) and (a.kind, a.keys) == (b.kind, b.keys):
        parts = tuple(join(m, n, cells) for m, n in zip(a.parts, b.parts, strict=True))
        return Group(a.kind, a.keys, parts, a.shared or b.shared)
    lists = [each for each in (a, b) if isinstance(each, Piled | Group) and _name(each) == "a list"]
    if len(lists) == 2:
        return _pile_for(lists)
    raise Irreconcilable(f"a variable is {_name(a)} on one path and {_name(b)} on another")


def flatten(layout: Layout, value: Any, aliases: Aliases) -> Iterator[Any]:
    """A value's leaves in this layout. What is not set gives `None`s."""
    if isinstance(layout, Leaf):
        yield None if value is UNSET else as_tensor(value)
    elif isinstance(layout, Group | Piled):
        if layout.shared and value is not UNSET:
            value.shared = True
        if isinstance(layout, Group):
            parts = {} if value is UNSET else parts_of(value)
            for key, part in zip(layout.keys, layout.parts, strict=True):
                yield from flatten(part, parts.get(key, UNSET), aliases)
        else:
            pile = _as_pile(layout, [] if value is UNSET else value.items)
            aliases.link((pile.data, *pile.copied))
            yield from (pile.data,) if layout.axis is None else (pile.data, pile.count, pile.widest)


def rebuild(layout: Layout, leaves: Iterator[Any], cells: Sequence[Any]) -> Any:
    if isinstance(layout, Leaf):
        return UNSET if (leaf := next(leaves)) is None else leaf
    if isinstance(layout, Fixed):
        return layout.value
    if isinstance(layout, Cell):
        return cells[layout.index]
    if isinstance(layout, Piled):
        data, *sizes = [next(leaves) for _ in range(1 if layout.axis is None else 3)]
        return ScriptList(Pile(data, layout.of_scalars, layout.axis, *sizes), layout.shared)
    parts = [rebuild(part, leaves, cells) for part in layout.parts]
    if layout.kind is ScriptList:
        return ScriptList(parts, layout.shared)
    return tuple(parts) if layout.kind is tuple else layout.kind(dict(zip(layout.keys, parts)))  # noqa: B905


def _opened(layout: Layout, cells: Sequence[Any]) -> Layout:
    """A cell as a copy of its contents, for a variable that is that cell on some paths only."""
    if not isinstance(layout, Cell):
        return layout
    if not isinstance(layout.target, torch.Tensor | ScriptList):
        raise Irreconcilable("which dict, object or module a variable names depends on the path")
    return describe(layout.target, [None if cell is layout.target else cell for cell in cells])


def _name(layout: Layout) -> str:
    if isinstance(layout, Fixed):
        return repr(layout.value)
    if isinstance(layout, Leaf):
        return "a tensor" if isinstance(layout.example, torch.Tensor) else "a number"
    if isinstance(layout, Group) and layout.kind is not ScriptList:
        return f"a {layout.kind.__name__} of {list(layout.keys)}"
    return "a list"


def _pile_for(lists: list[Group | Piled]) -> Piled:
    shared = any(each.shared for each in lists)
    piles = [each for each in lists if isinstance(each, Piled)]
    parts = [part for each in lists if isinstance(each, Group) for part in each.parts]
    examples = [getattr(part, "example", getattr(part, "target", None)) for part in parts]
    for example in examples:
        if not isinstance(example, (torch.Tensor, *SCALARS)):
            raise Irreconcilable("a list of varying length holds neither tensors nor numbers")
        require_same_kind(examples[0], example)
        if isinstance(example, torch.Tensor):
            piles.append(Piled(None, example.dtype, False, tuple(example.shape), example.device))
        else:
            piles.append(Piled(None, dtype_of(example), True, (), None))
    if len({(pile.dtype, len(pile.shape)) for pile in piles}) > 1:
        raise Irreconcilable("a list of varying length holds several ranks or dtypes")
    axes = {pile.axis for pile in piles}
    axes |= {axis for pile in piles for axis, n in enumerate(pile.shape) if depends_on_data(n)}
    if axes == {None}:
        axes.add(uneven_axis([pile.shape for pile in piles]))
    if len(axes - {None}) > 1:
        raise Irreconcilable("a list of varying length holds sizes that differ on several axes")
    return dataclasses.replace(piles[0], axis=next(iter(axes - {None}), None), shared=shared)


def _as_pile(layout: Piled, items: list[Any] | Pile) -> Pile:
    if isinstance(items, Pile):
        return items if layout.axis is None else items.concatenated(layout.axis)
    shape = [0 if axis == layout.axis else size for axis, size in enumerate(layout.shape)]
    empty = torch.empty(
        shape if layout.axis is not None else [0, *shape], dtype=layout.dtype, device=layout.device
    )
    pile = Pile(empty, layout.of_scalars, layout.axis)
    for element in items:
        pile = pile.appended(element)
    return pile
