"""The calls that a module was seen to get, sorted into kinds that can each be compiled."""

import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from poros_py.graph.objects import closed, opened
from poros_py.graph.signature import CONSTANT_TYPES
from poros_py.graph.torch_private import pytree
from poros_py.optimizing.torch_private import is_transformed

Axis = tuple[int, int | None]
"""A leaf's position and one of its axes; or None, for the value of an int."""
Autocast = tuple[tuple[str, torch.dtype], ...]


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def copied(self, copy: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.clone) -> "Call":
        """The same call with new objects and tensors. A tensor that is passed twice still is."""
        leaves, tree = pytree.tree_flatten(opened(tuple(self)))
        made = {id(x): copy(x) for x in leaves if isinstance(x, torch.Tensor)}
        return Call(*closed(tree.unflatten([made.get(id(x), x) for x in leaves])))


def autocast_now() -> Autocast:
    kinds = (each for each in ("cpu", "cuda") if torch.is_autocast_enabled(each))
    return tuple([(each, torch.get_autocast_dtype(each)) for each in kinds])


def why_not_plain(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """What a call has besides dense values, which an engine would drop."""
    if is_transformed():
        return "it is called under torch.func or forward-mode differentiation"
    for value in (*args, *kwargs.values()):
        for x in value if isinstance(value, list | tuple) else (value,):
            if isinstance(x, torch.Tensor) and not isinstance(x, nn.Parameter):
                if x.is_nested or x.layout != torch.strided:
                    return "an input is sparse or nested"
                if type(x) is not torch.Tensor:
                    return f"an input is a {type(x).__name__}, whose ops may differ from a Tensor's"
    return None


class Flat:
    """A call as leaves. Calls with the same `key` differ only in sizes and in ints."""

    def __init__(self, call: Call) -> None:
        self.leaves, self.tree = pytree.tree_flatten(opened(tuple(call)))
        self.autocast = autocast_now()
        self.key = (str(self.tree), tuple(map(_kind_of, self.leaves)), self.autocast)

    @property
    def sizes(self) -> dict[Axis, int]:
        sizes: dict[Axis, int] = {}
        for position, leaf in enumerate(self.leaves):
            if isinstance(leaf, torch.Tensor) and not leaf.is_nested:
                sizes.update(((position, axis), size) for axis, size in enumerate(leaf.shape))
            elif type(leaf) is int:
                sizes[position, None] = leaf
        return sizes

    @property
    def has_values(self) -> bool:
        return all(x.numel() for x in self.leaves if isinstance(x, torch.Tensor))

    def call(self, leaves: Sequence[Any] | None = None) -> Call:
        """The call again, with new objects, and with these leaves if they are given."""
        return Call(*closed(self.tree.unflatten(self.leaves if leaves is None else leaves)))

    def argument_names(self, module: nn.Module) -> list[str]:
        """For each leaf, the argument that it is, or is in."""
        args, kwargs = self.tree.unflatten(self.leaves)
        names = itertools.chain(parameter_names(module), itertools.repeat(""))
        named = [*zip(names, args, strict=False), *kwargs.items()]
        return [name for name, value in named for _ in pytree.tree_leaves(value)]


def parameter_names(module: nn.Module) -> list[str]:
    try:
        return list(inspect.signature(module.forward).parameters)
    except (AttributeError, TypeError, ValueError):
        return []


def _kind_of(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, leaf.ndim, leaf.device
    return repr(leaf) if isinstance(leaf, CONSTANT_TYPES) and type(leaf) is not int else type(leaf)


class Kind:
    """The calls of one module that differ only in sizes and in ints, and a copy of one of them."""

    def __init__(self, module: nn.Module, call: Call, is_step: bool) -> None:
        self.example = Flat(call.copied())
        self._modes = [(each, each.training) for each in module.modules()]
        """A `predict` or a `generate` may call `eval()`, which is undone after the run."""
        self.is_step = is_step
        """Whether each adds one token to a key-value cache."""
        self.longest_cache = 0
        self.seen: Counter[tuple[int, ...]] = Counter()
        """How many calls had each set of sizes, which are in the order of `Flat.sizes`."""

    @contextmanager
    def as_in_the_run(self) -> Iterator[None]:
        """A scope with no gradients, and with the calls' autocast and training modes."""
        autocast = dict.fromkeys(dict(autocast_now())) | dict(self.example.autocast)
        with torch.no_grad(), ExitStack() as stack:
            for device, dtype in autocast.items():
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            for module, mode in self._modes:
                if module.training != mode:
                    stack.callback(setattr, module, "training", module.training)
                    module.training = mode
            yield

    def add(self, flat: Flat) -> None:
        self.seen[tuple(flat.sizes.values())] += 1
        if flat.has_values and not self.example.has_values:
            self.example = Flat(flat.call().copied())

    @property
    def series(self) -> dict[Axis, tuple[int, ...]]:
        """The sizes of each axis, call by call, with the commonest call first."""
        rows = [sizes for sizes, _ in self.seen.most_common()]
        return dict(zip(self.example.sizes, zip(*rows, strict=True), strict=True))
