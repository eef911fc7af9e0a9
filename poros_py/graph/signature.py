"""How a call's arguments map to the graph's flat inputs, and its flat outputs to the result."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import sympy
import torch

from poros_py.errors import PorosError, first_line
from poros_py.graph.inputs import Input
from poros_py.graph.objects import closed, has_objects, opened
from poros_py.graph.pytrees import key_orders, outline_of, reordered
from poros_py.graph.symbols import Dim, Range, size_symbol
from poros_py.graph.torch_private import pytree
from poros_py.graph.types import TensorType, dtype_name
from poros_py.graph.updates import Outcome

CONSTANT_TYPES = (bool, int, float, str, type(None), torch.dtype, torch.device)


@dataclass(frozen=True)
class Slot:
    """The place of a value that differs from call to call, among constant leaves."""

    name: str


@dataclass(frozen=True)
class Layout:
    """A pytree of tuples, lists and dicts whose leaves are slots and constants."""

    tree: Any
    leaves: tuple[Any, ...]

    def fill(self, values: Iterable[Any]) -> Any:
        remaining = iter(values)
        leaves = [next(remaining) if type(leaf) is Slot else leaf for leaf in self.leaves]
        return leaves[0] if self.tree.is_leaf() else self.tree.unflatten(leaves)


class Signature:
    """The arguments that a model was compiled for.

    An int that varies is a size: its flat input is an empty tensor with that many rows.
    """

    def __init__(
        self,
        parameters: Sequence[str],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self.positional = len(args)
        """How many arguments the model is given by position when it is traced."""
        unnamed = [f"input{position}" for position in range(len(parameters), len(args))]
        self.parameters = [*parameters, *unnamed]
        if len(set(self.parameters)) < len(self.parameters):
            self.parameters = _made_distinct(self.parameters)
        self.is_ordered = False
        """Whether the model depends on the order of a dict's keys, or of its `**kwargs`."""
        self.inputs: dict[str, TensorType] = {}
        self.ranges: dict[sympy.Symbol, Range] = {}
        self.numbers: dict[str, int] = {}
        """The inputs that are ints, each with the value that a size of 0 stands for."""
        self.defaults = {k: v for k, v in (defaults or {}).items() if type(v) in CONSTANT_TYPES}
        """What the model takes for an argument that is left out."""
        named = opened(self.named(args, kwargs))
        self.layouts = {name: self._describe(name, value) for name, value in named.items()}

    @functools.cached_property
    def has_objects(self) -> bool:
        return any(has_objects(each.tree) for each in self.layouts.values())

    @functools.cached_property
    def _plain_count(self) -> int | None:
        """How many arguments there are, if they are the first parameters and each is a tensor."""
        is_plain = not self.numbers and all(
            x.tree.is_leaf() and type(x.leaves[0]) is Slot for x in self.layouts.values()
        )
        count = len(self.layouts)
        return count if is_plain and list(self.layouts) == self.parameters[:count] else None

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of a call, by their names."""
        named = dict(zip(self.parameters, args, strict=False))
        if repeated := named.keys() & kwargs.keys():
            raise PorosError(f"{', '.join(repeated)} is given by position and by name; drop one")
        return {**named, **kwargs}

    def _describe(self, argument: str, value: Any) -> Layout:
        paths, tree = pytree.tree_flatten_with_path(value)
        leaves = []
        for path, leaf in paths:
            if (name := argument + pytree.keystr(path)) in self.inputs:
                name = _made_distinct([*self.inputs, name])[-1]
            if isinstance(leaf, torch.Tensor):
                if leaf.layout != torch.strided or leaf.is_nested:
                    raise PorosError(f"input {name} is sparse or nested; give a dense tensor")
                self.inputs[name] = TensorType(leaf.dtype, tuple(leaf.shape))
            elif isinstance(leaf, Input) and leaf.values is not None:
                least = self.numbers[name] = min(leaf.values.min, 0)
                limits = Range(*(value - least for value in leaf.values))
                label = leaf.names.get(0, f"{name} + {-least}" if least else name)
                self.inputs[name] = TensorType(torch.bool, (self._dim(label, limits), 0))
            elif isinstance(leaf, Input):
                shape = tuple(
                    self._dim(leaf.names.get(axis, f"{name}, {axis}"), Range(*limits))
                    for axis, limits in enumerate(zip(leaf.min, leaf.opt, leaf.max, strict=True))
                )
                self.inputs[name] = TensorType(leaf.dtype, shape)
            elif not isinstance(leaf, CONSTANT_TYPES):
                raise PorosError(
                    f"input {name} is a {type(leaf).__name__}; give a torch.Tensor, a poros.Input, "
                    "a number, a string or None, or lists, tuples, dicts and objects of those"
                )
            leaves.append(leaf if isinstance(leaf, CONSTANT_TYPES) else Slot(name))
        return Layout(tree, tuple(leaves))

    def _dim(self, label: str, limits: Range) -> Dim:
        if limits.min == limits.max:
            return limits.min
        symbol = size_symbol(label, may_be_zero=limits.min == 0)
        symbol = next((each for each in self.ranges if each.name == symbol.name), symbol)
        if self.ranges.setdefault(symbol, limits) != limits:
            raise PorosError(
                f"the axes named {label!r} have different ranges, "
                f"{tuple(self.ranges[symbol])} and {tuple(limits)}; give them the same"
            )
        return symbol

    @property
    def most_keys(self) -> int:
        """The most keys of any dict among the arguments, or of those that `**kwargs` may take."""
        return max(map(len, self._key_orders.values()))

    @functools.cached_property
    def _key_orders(self) -> dict[str, list[Any]]:
        blanks = itertools.repeat(None)
        return self._orders_in({name: each.fill(blanks) for name, each in self.layouts.items()})

    def _orders_in(self, named: Mapping[str, Any]) -> dict[str, list[Any]]:
        declared = {*self.parameters, *self.defaults}
        orders = {"the keyword arguments": [name for name in named if name not in declared]}
        for name, value in named.items():
            orders.update((f"the keys of input {name}{path}", x) for path, x in key_orders(value))
        return orders

    def arguments(
        self, tensors: Sequence[Any], reorder: Callable[[list[Any]], list[Any]] | None = None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call of the source model that these flat inputs stand for.

        `reorder` puts the keys of each dict, and the keyword arguments, in another order.
        """
        remaining = iter(self.with_numbers(tensors))
        named = {name: layout.fill(remaining) for name, layout in self.layouts.items()}
        positional = list(named)[: self.positional]
        if reorder is not None:
            declared = {k: v for k, v in named.items() if k in self.parameters}
            others = {k: v for k, v in named.items() if k not in declared}
            declared, others = reordered((declared, others), reorder)
            named = declared | others
        named = closed(named) if self.has_objects else named
        return tuple(map(named.pop, positional)), named

    def with_numbers(self, tensors: Sequence[Any]) -> list[Any]:
        """The flat inputs, with each int in place of the tensor that stands for it."""
        return [
            each.shape[0] + self.numbers[name]
            if name in self.numbers and isinstance(each, torch.Tensor)
            else each
            for name, each in zip(self.inputs, tensors, strict=False)
        ]

    def returned(self, result: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """What a call returns for an executable's result, whose updates go to the arguments."""
        return result.applied(self.named(args, kwargs)) if type(result) is Outcome else result

    def _with_defaults(self, named: dict[str, Any]) -> dict[str, Any]:
        """The arguments that were compiled, where a default is the same as leaving one out."""
        left_out = {k: v for k, v in self.defaults.items() if k in self.layouts and k not in named}
        return left_out | {
            name: value
            for name, value in named.items()
            if name in self.layouts or not _is_same(value, self.defaults.get(name, ...))
        }

    def _as_size(self, name: str, number: Any) -> Any:
        if isinstance(number, Input):
            return number
        if not isinstance(number, Integral) or isinstance(number, bool):
            raise PorosError(f"input {name} is a {type(number).__name__}; pass an int")
        least, dim = self.numbers[name], self.inputs[name].shape[0]
        low, _, high = (dim, dim, dim) if isinstance(dim, int) else self.ranges[dim]
        if not low <= (size := int(number) - least) <= high:
            raise PorosError(
                f"input {name} is {number} but was compiled for the range {low + least} to "
                f"{high + least}; compile with a poros.Input whose range covers it"
            )
        return torch.empty((size, 0), dtype=torch.bool, device="cpu")

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """What stands in the tensors' places in a call, once the rest is seen to be as compiled."""
        if len(args) == self._plain_count and not kwargs:
            return list(args)
        given = named = self.named(args, kwargs)
        if named.keys() != self.layouts.keys():
            named = self._with_defaults(named)
        if named.keys() != self.layouts.keys() or len(args) > len(self.parameters):
            raise PorosError(
                f"the model was compiled for {len(self.layouts)} inputs "
                f"({', '.join(self.layouts)}) but got {len(args) + len(kwargs)} "
                f"({', '.join(given)}); pass the same ones, or compile again"
            )
        values = opened({name: named[name] for name in self.layouts}) if self.has_objects else named
        tensors = []
        for name, layout in self.layouts.items():
            leaves = _leaves(name, layout, values[name])
            for position, (expected, leaf) in enumerate(zip(layout.leaves, leaves, strict=True)):
                if type(expected) is Slot:
                    is_number = expected.name in self.numbers
                    tensors.append(self._as_size(expected.name, leaf) if is_number else leaf)
                elif not _is_same(leaf, expected):
                    raise _changed(name, layout, position, leaf)
        for what, keys in self._orders_in(named).items() if self.is_ordered else ():
            if keys != self._key_orders.get(what, keys):
                raise PorosError(
                    f"{what} are in the order {keys}, but the model depends on their order and was "
                    f"compiled for {self._key_orders[what]}; pass them so, or compile again"
                )
        return tensors

    def sizes(self, tensors: Sequence[Any]) -> dict[sympy.Symbol, int]:
        """The value of each symbol, once the tensors are seen to fit their types."""
        sizes: dict[sympy.Symbol, int] = {}
        for (name, expected), tensor in zip(self.inputs.items(), tensors, strict=True):
            _check_kind(name, expected, tensor)
            for axis, (dim, size) in enumerate(zip(expected.shape, tensor.shape, strict=True)):
                low, _, high = (dim, dim, dim) if isinstance(dim, int) else self.ranges[dim]
                if not low <= size <= high:
                    allowed = low if low == high else f"the range {low} to {high}"
                    raise PorosError(
                        f"input {name} has size {size} on axis {axis} but was compiled for "
                        f"{allowed}; compile with a poros.Input whose range covers it"
                    )
                if not isinstance(dim, int) and sizes.setdefault(dim, size) != size:
                    raise PorosError(
                        f"input {name} has size {size} on axis {axis} but {dim} is {sizes[dim]} "
                        "elsewhere; axes that share a name must be equal"
                    )
        return sizes


def _is_same(value: Any, constant: Any) -> bool:
    return value is constant or (type(value) is type(constant) and repr(value) == repr(constant))


def _changed(name: str, layout: Layout, position: int, leaf: Any) -> PorosError:
    paths = pytree.tree_leaves_with_path(layout.tree.unflatten(layout.leaves))
    path, expected = paths[position]
    shown = "a tensor" if isinstance(leaf, torch.Tensor) else repr(leaf)
    fix = "or pass a value that varies as a tensor"
    if type(expected) is type(leaf) is int:
        fix = "with poros.Input(min=..., max=...) for an int that varies"
    return PorosError(
        f"input {name}{pytree.keystr(path)} was compiled in as {expected!r} but is now {shown}; "
        f"compile again, {fix}"
    )


def _made_distinct(names: Sequence[str]) -> list[str]:
    """The names, with a suffix on each that repeats an earlier one."""
    distinct: dict[str, None] = {}
    for name in names:
        while name in distinct:
            name += "_"
        distinct[name] = None
    return list(distinct)


def _leaves(name: str, layout: Layout, value: Any) -> Sequence[Any]:
    if layout.tree.is_leaf():
        return (value,)
    try:
        return list(layout.tree.flatten_up_to(value))
    except ValueError as error:
        leaves, tree = pytree.tree_flatten(value)
        if outline_of(tree) == outline_of(layout.tree):
            return leaves  # A loaded model has stand-ins for classes that were not yet imported.
        raise PorosError(
            f"input {name} is not nested as it was when compiled ({first_line(error)}); "
            "pass the same structure"
        ) from None


def _check_kind(name: str, expected: TensorType, tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise PorosError(f"input {name} is a {type(tensor).__name__}; pass a torch.Tensor")
    if tensor.dtype != expected.dtype:
        raise PorosError(
            f"input {name} has dtype {dtype_name(tensor.dtype)} but was compiled for "
            f"{dtype_name(expected.dtype)}; convert it with .to({expected.dtype})"
        )
    if tensor.ndim != len(expected.shape):
        raise PorosError(
            f"input {name} has rank {tensor.ndim}, shape {tuple(tensor.shape)}, but was compiled "
            f"for rank {len(expected.shape)}; pass {expected}"
        )
