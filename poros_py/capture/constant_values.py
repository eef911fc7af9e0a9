"""Gives a trace the values of the tensors that follow from constants alone.

`torch.tensor([[h, w]])` is such a tensor, and so is an input that is declared constant. Python may
read them, loop over them and take sizes from them, as it would in a real call.
"""

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from poros_py.capture.torch_private import TorchDispatchMode, is_fake, known_item
from poros_py.capture.traceable import indexed
from poros_py.capture.watching import written_by
from poros_py.graph.importing import NUMBER_READS, SYMBOLIC_TYPES
from poros_py.graph.in_place import DETACH
from poros_py.graph.torch_private import (
    HigherOrderOperator,
    for_real,
    on_traced_node,
    pytree,
    schema_of,
    storage_id,
)

aten = torch.ops.aten

MAX_ELEMENTS = 2**20
"""A larger tensor is left to the graph to compute, which holds no copy of it then."""

_FACTORIES = frozenset(
    getattr(torch, name)
    for name in (
        *("arange", "as_tensor", "asarray", "empty", "eye", "full", "linspace", "ones"),
        *("scalar_tensor", "tensor", "zeros"),
    )
)
_READS = {
    *("item", "tolist", "equal"),
    *("__bool__", "__contains__", "__float__", "__format__", "__index__", "__int__"),
}
_REPEATS = (torch.repeat_interleave, Tensor.repeat_interleave)


def on_constant_read(call: Callable[[], None]) -> None:
    """Calls it when the running trace reads a number that `ConstantValues` would know."""
    constants: set[Node] = set()

    def note(node: Node) -> None:
        is_literal = node.target is aten.lift_fresh_copy.default
        is_op = node.op == "call_function" and _is_repeatable(node.target)
        if is_literal or (is_op and constants.issuperset(node.all_input_nodes)):
            constants.add(node)
            if node.target in NUMBER_READS:
                call()

    on_traced_node(note)


def _is_repeatable(op: Any) -> bool:
    is_built_in = getattr(op, "namespace", "aten") in ("aten", "prims")
    return is_built_in and torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ())


class _Unknown(Exception):
    """A call's result does not follow from constants."""


class _RealCall(TorchDispatchMode):
    """Stops a call on real values at an op that must not run twice, and notes a write."""

    written: frozenset[int] = frozenset()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_repeatable(func):
            raise _Unknown
        result = func(*args, **(kwargs or {}))
        if schema_of(func).is_mutable:
            self.written |= _storages((args[:1], result))
        return result


class ConstantValues(TorchFunctionMode):
    """Runs each call on constants for real too. Make it inside a trace."""

    def __init__(self) -> None:
        super().__init__()
        self._values = WeakIdKeyDictionary()
        self._overwritten: dict[int, Any] = {}
        """The storages that hold unknown values now. Each is kept, so that its id stays its own."""
        self._is_known_call = False
        on_traced_node(self._note_writes)

    def traced(self, value: Tensor) -> Tensor:
        """A tensor of the trace that is known to hold this value."""
        with for_real():
            frozen = value.clone()
        self._values[tensor := frozen.clone()] = value
        return tensor

    def value_of(self, tensor: Tensor) -> Tensor | None:
        value: Tensor | None = self._values.get(tensor)
        return None if value is None or storage_id(tensor) in self._overwritten else value

    def _note_writes(self, node: Node) -> None:
        if not self._values or self._is_known_call or node.target is DETACH:
            return
        for target in written_by(node):
            if is_fake(tensor := target.meta.get("val")):
                self._overwritten[storage_id(tensor)] = tensor

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        # The body of a loop takes the same tensors with other values.
        if torch.compiler.is_dynamo_compiling() or isinstance(func, HigherOrderOperator):
            return func(*args, **kwargs)
        with contextlib.ExitStack() as scope:
            return self._run(func, args, kwargs, scope)

    def _run(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], scope: contextlib.ExitStack
    ) -> Any:
        known: list[Tensor] = []
        unknown: list[Any] = []

        def real(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and (value := self.value_of(leaf)) is not None:
                known.append(value)
                scope.enter_context(known_item(leaf, value))
                return value
            if isinstance(leaf, (Tensor, *SYMBOLIC_TYPES)):
                unknown.append(leaf)
            return leaf

        real_args, real_kwargs = _mapped(real, (args, kwargs))
        if not known and not unknown and func in _FACTORIES:
            made = func(*args, **kwargs)
            if made.numel() <= MAX_ELEMENTS and not made.is_meta:
                with for_real():
                    self._values[made] = func(*args, **kwargs)
            return made
        if not known or "functorch" in str(getattr(func, "__module__", "")):
            return func(*args, **kwargs)
        if not unknown and func in (Tensor.numpy, Tensor.__array__):
            with for_real():
                array = func(*real_args, **real_kwargs).copy()
            array.flags.writeable = False  # The trace would not see a write to it.
            return array
        if not unknown:
            try:
                with for_real(), (watch := _RealCall()):  # type: ignore[no-untyped-call]
                    values = func(*real_args, **real_kwargs)
            except _Unknown:
                pass
            else:
                if getattr(func, "__name__", "") in _READS:
                    return values
                if _is_new(values, known) and watch.written.isdisjoint(_storages(known)):
                    return pytree.tree_map(self.traced, values)
                return self._alongside(values, lambda: self._call(func, args, kwargs))
        return self._call(func, args, kwargs)

    def _alongside(self, values: Any, call: Callable[[], Any]) -> Any:
        """Traces a view or a write, whose real twin is a view or a write of the known values."""
        self._is_known_call = True
        try:
            results = call()
        finally:
            self._is_known_call = False
        for tensor, value in zip(_tensors(results), _tensors(values), strict=False):
            self._values[tensor] = value
        return results

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Traces the call, with the size that a known mask or known counts give its result."""
        if func is Tensor.__getitem__:
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            key = tuple(map(self._real_if_mask, parts))
            if any(map(operator.is_not, key, parts)):
                return indexed(args[0], key)
        elif func in _REPEATS:
            counts: Any = args[1] if len(args) > 1 else kwargs.get("repeats")
            value = self.value_of(counts) if isinstance(counts, Tensor) else None
            if value is not None and value.numel() > 1:
                with for_real():
                    kwargs["output_size"] = int(value.sum())
        return func(*args, **kwargs)

    def _real_if_mask(self, index: Any) -> Any:
        is_mask = isinstance(index, Tensor) and index.dtype == torch.bool and index.ndim
        value = self.value_of(index) if is_mask else None
        return index if value is None else value


def _is_new(values: Any, operands: list[Tensor]) -> bool:
    """Whether the values are small tensors alone, none of them a view of an operand."""
    leaves = pytree.tree_leaves(values)
    is_small = all(type(x) is Tensor and x.numel() <= MAX_ELEMENTS for x in leaves)
    storages = _storages(leaves) if is_small else frozenset()
    return 0 < len(leaves) == len(storages) and storages.isdisjoint(_storages(operands))


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in pytree.tree_leaves(values) if isinstance(each, Tensor)]


def _storages(values: Any) -> frozenset[int]:
    return frozenset(storage_id(x) for x in _tensors(values) if x.layout == torch.strided)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies it to each leaf, those within slices too."""

    def apply(leaf: Any) -> Any:
        if isinstance(leaf, slice):
            return slice(*map(function, (leaf.start, leaf.stop, leaf.step)))
        return function(leaf)

    return pytree.tree_map(apply, value)
