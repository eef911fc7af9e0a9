"""The steps of a trace, and running them in float64 or in their own dtypes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from poros_py.graph.metadata import names_of
from poros_py.graph.torch_private import OpOverload, schema_of
from poros_py.graph.types import is_random, tensor_types

# fmt: off
VIEWS = frozenset({
    "alias", "channel_shuffle", "clone", "contiguous", "detach", "flatten", "flip",
    "lift_fresh_copy", "moveaxis", "movedim", "mT", "numpy_T", "permute", "pixel_shuffle",
    "pixel_unshuffle", "ravel", "reshape", "reshape_as", "roll", "rot90", "squeeze", "swapaxes",
    "swapdims", "t", "transpose", "unflatten", "unsqueeze",
})
"""Ops that give each element of their operand once, in some order."""
# fmt: on
CASTS = frozenset({"to", "_to_copy", "type_as", "convert_element_type"})


@dataclass(eq=False, repr=False)
class Step:
    """One run of a node. A node in a loop has a step for each turn."""

    index: int
    node: Node
    name: str
    """The op without its namespace and overload; or "input", "weight" or "output"."""
    op: Any = None
    """The node's target, unless the step is a part of a fused op."""
    args: Any = ()
    kwargs: Any = field(default_factory=dict)
    value: Any = None
    """That of an input or a weight."""
    operands: list["Step"] = field(default_factory=list)
    users: list["Step"] = field(default_factory=list)
    is_live: bool = False
    """Whether it depends on the values of the model's inputs."""
    whole: "Step | None" = None
    """The fused op that it is a part of."""

    @cached_property
    def dtype(self) -> torch.dtype | None:
        if self.name == "weight":
            return getattr(self.value, "dtype", None)
        if self.name == "output":
            return self.operands[0].dtype if self.operands else None
        return next((each.dtype for each in tensor_types(self.node)), None)

    @cached_property
    def is_view(self) -> bool:
        return self.name in VIEWS or (self.name in CASTS and self.dtype == self.operands[0].dtype)

    @cached_property
    def base(self) -> "Step":
        """The step that computed the elements which this one holds."""
        return self.operands[0].base if self.is_view else self

    @property
    def maker(self) -> "Step":
        """The op behind a view, or behind one of several results."""
        base = self.base
        return base.operands[0] if base.name == "getitem" else base

    @cached_property
    def live_operands(self) -> list["Step"]:
        return [each for each in self.operands if each.is_live]

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The op's arguments by the names in its schema, defaults included."""
        if not isinstance(self.op, OpOverload) or not self.operands:
            return dict(zip(("self", "index"), self.args, strict=False))
        return {
            each.name: self.args[position]
            if position < len(self.args)
            else self.kwargs.get(each.name, each.default_value)
            for position, each in enumerate(schema_of(self.op).arguments)
        }

    @cached_property
    def defaults(self) -> dict[str, Any]:
        if not isinstance(self.op, OpOverload):
            return {}
        arguments = schema_of(self.op).arguments
        return {each.name: each.default_value for each in arguments if each.has_default_value()}

    @cached_property
    def weight_names(self) -> list[str]:
        """The weights that a constant is computed from."""
        if self.name == "weight":
            return names_of(self.node)[:1]
        constants = (each for each in self.operands if not each.is_live)
        return list(dict.fromkeys(name for each in constants for name in each.weight_names))

    def views(self) -> Iterator["Step"]:
        """The step, and each view of it."""
        yield self
        for user in self.users:
            if user.is_view and user.operands[0] is self:
                yield from user.views()

    def view_chain(self) -> list["Step"]:
        """The views that lead from the base to this step."""
        return [*self.operands[0].view_chain(), self] if self.is_view else []

    def call(self, value_of: Callable[["Step"], Any], is_wide: bool) -> Any:
        """Runs the op. `is_wide` has it compute in float64, where it can."""

        def resolve(argument: Any) -> Any:
            return value_of(argument) if type(argument) is Step else argument

        args, kwargs = map_aggregate((self.args, self.kwargs), resolve)
        if self.name == "output":
            return args[0]
        if not is_wide:
            return self._call(args, kwargs)
        if self.name not in ("view", "rms_norm") or self.arguments.get("eps") is not None:
            try:
                result = self._call(*map_aggregate((args, kwargs), widened))
            except (RuntimeError, TypeError):  # The op has no kernel for float64.
                pass
            else:
                is_rounded = self.name in CASTS and self.dtype in (torch.float16, torch.bfloat16)
                return map_aggregate(result.to(self.dtype) if is_rounded else result, widened)
        elif self.name == "rms_norm" and self.dtype is not None:
            # Its default epsilon follows the dtype.
            x, shape, weight = map(widened, (*args, kwargs.get("weight"))[:3])
            return torch.rms_norm(x, shape, weight, torch.finfo(self.dtype).eps)
        result = self.call(lambda each: narrowed(value_of(each), each.dtype), False)
        return map_aggregate(result, widened)

    def _call(self, args: Any, kwargs: Any) -> Any:
        if not is_random(self.node):
            return self.op(*args, **kwargs)
        with torch.random.fork_rng(()):
            torch.default_generator.manual_seed(0)
            return self.op(*args, **kwargs)


def widened(value: Any) -> Any:
    dtype = value.dtype if isinstance(value, torch.Tensor) else value
    if not isinstance(dtype, torch.dtype) or not (dtype.is_floating_point or dtype.is_complex):
        return value
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return value.to(wide) if isinstance(value, torch.Tensor) else wide


def narrowed(value: Any, dtype: torch.dtype | None) -> Any:
    return value.to(dtype) if isinstance(value, torch.Tensor) and dtype is not None else value


class Run:
    """The values of a trace's steps, computed when they are asked for.

    The value of a step that fails is None. Constants are computed in their own dtypes, since a
    table of indices may depend on how float32 rounds.
    """

    def __init__(self, is_wide: bool = True) -> None:
        self.is_wide = is_wide
        self.values: dict[Step, Any] = {}
        self.edges: dict[tuple[Step, Step], Any] = {}
        """What one user gets in place of one of its operands."""
        self.failures: dict[Step, Exception] = {}
        self.calls = 0

    def __getitem__(self, wanted: Step) -> Any:
        pending = [wanted]
        while pending:
            step = pending[-1]
            if step in self.values:
                pending.pop()
            elif missing := [each for each in step.operands if each not in self.values]:
                pending += missing
            else:
                self.values[step] = self.compute(step, {})
        return self.values[wanted]

    def operand(self, user: Step, operand: Step) -> Any:
        return self.edges[user, operand] if (user, operand) in self.edges else self[operand]

    def compute(self, step: Step, replaced: dict[Step, Any]) -> Any:
        """The step's value, with other values for some of its operands. Nothing is kept."""
        if step.name in ("input", "weight"):
            return widened(step.value) if self.is_wide and step.is_live else step.value
        given = {x: replaced[x] if x in replaced else self.operand(step, x) for x in step.operands}
        if any(value is None for value in given.values()):
            return None
        self.calls += 1
        try:
            return step.call(given.__getitem__, self.is_wide and step.is_live)
        except Exception as error:  # A custom op may raise anything for a value it did not expect.
            self.failures[step] = error
            return None


def ancestors(roots: Iterable[Step], behind: Callable[[Step], Iterable[Step]]) -> list[Step]:
    """The roots and all that `behind` leads to, in the order in which they run."""
    seen = set(pending := list(roots))
    while pending:
        fresh = [each for each in behind(pending.pop()) if each not in seen]
        seen.update(fresh)
        pending += fresh
    return sorted(seen, key=lambda step: step.index)
