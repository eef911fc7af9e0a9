"""One call of an op, as data that can be varied, run in PyTorch and compiled."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from poros_py.errors import PorosError
from poros_py.graph.torch_private import OpOverload, pytree, schema_of

_AXES = ("dim", "dims", "axis", "axes", "dimension", "source", "destination")


@dataclass(frozen=True)
class Call:
    op: OpOverload
    arguments: dict[str, Any]
    """By the schema's names. Those left at their defaults may be missing."""
    constants: frozenset[str] = frozenset()
    """The arguments whose tensors are weights. The other tensors are the model's inputs."""

    @staticmethod
    def of(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Call":
        schema = schema_of(op)
        positional = [each.name for each in schema.arguments if not each.kwarg_only]
        arguments = {**dict(zip(positional, args, strict=False)), **kwargs}
        needed = {each.name for each in schema.arguments if not each.has_default_value()}
        known = {each.name for each in schema.arguments}
        if len(arguments) < len(args) + len(kwargs) or not needed <= arguments.keys() <= known:
            raise PorosError(f"the example's arguments do not fit {schema}")
        return Call(op, arguments)

    def value(self, name: str) -> Any:
        default = next(x.default_value for x in schema_of(self.op).arguments if x.name == name)
        return self.arguments.get(name, default)

    def split(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and the keyword arguments."""
        schema = schema_of(self.op).arguments
        names = [each.name for each in schema if not each.kwarg_only]
        count = max((i + 1 for i, name in enumerate(names) if name in self.arguments), default=0)
        named = {name: value for name, value in self.arguments.items() if name not in names}
        return tuple(map(self.value, names[:count])), named

    def tensors(self, names: Any = None) -> list[torch.Tensor]:
        """The tensors of these arguments, or of all."""
        chosen = [value for name, value in self.arguments.items() if names is None or name in names]
        return [leaf for leaf in pytree.tree_leaves(chosen) if isinstance(leaf, torch.Tensor)]

    @property
    def inputs(self) -> list[torch.Tensor]:
        return self.tensors(self.arguments.keys() - self.constants)

    def changed(self, values: Mapping[str, Any]) -> "Call":
        return dataclasses.replace(self, arguments={**self.arguments, **values})

    def mapped(self, function: Callable[[torch.Tensor], Any], names: Any = None) -> "Call":
        """The call with the function applied to each tensor of these arguments, or of all."""
        chosen = {k: v for k, v in self.arguments.items() if names is None or k in names}
        return self.changed(pytree.tree_map_only(torch.Tensor, function, chosen))

    def with_inputs(self, inputs: Sequence[torch.Tensor]) -> "Call":
        remaining = iter(inputs)
        return self.mapped(lambda _: next(remaining), self.arguments.keys() - self.constants)

    def __call__(self) -> Any:
        args, kwargs = self.split()
        return self.op(*args, **kwargs)

    def result(self) -> Any:
        """PyTorch's own result, or None if it refuses the arguments."""
        try:
            with torch.no_grad():
                return self.mapped(torch.clone)()
        except Exception:  # A custom op may raise anything.
            return None

    def is_telling(self) -> bool:
        """Whether PyTorch runs it, with no empty tensor: an engine could not hold one."""
        result = self.result()
        leaves = [*self.tensors(), *pytree.tree_leaves(result)[:1]]
        return result is not None and all(x.numel() for x in leaves if isinstance(x, torch.Tensor))

    def __str__(self) -> str:
        def shown(name: str) -> str:
            kind = "constant " if name in self.constants and self.tensors([name]) else ""
            value = pytree.tree_map_only(torch.Tensor, _Type, self.arguments[name])
            return f"{name}={kind}{value!r}"

        return ", ".join(map(shown, self.arguments))


class _Type:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._text = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

    def __repr__(self) -> str:
        return self._text


def digest(tensors: Sequence[torch.Tensor]) -> int:
    """A hash of the tensors' values."""
    flat = (x.cpu().flatten().clone(memory_format=torch.contiguous_format) for x in tensors)
    return hash(tuple(x.view(torch.uint8).numpy().tobytes() for x in flat))


def is_axis(argument: Any) -> bool:
    """Whether an argument of a schema names one axis or several."""
    last_word = argument.name.rstrip("0123456789_").rpartition("_")[2]
    return last_word in _AXES and "int" in str(argument.type)
