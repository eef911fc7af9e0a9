"""Watches a trace for what export lets pass: writes to plain tensors, and caught errors."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from poros_py.capture.functional import updated_statistics
from poros_py.capture.torch_private import attribute_reader, is_untraceable
from poros_py.errors import PorosError
from poros_py.graph import origin
from poros_py.graph.torch_private import OpOverload, for_real, on_traced_node, pytree, schema_of

_NEED_VALUES = ("numpy", "__array__", "data_ptr", "tolist", "__dlpack__")


class Watcher(TorchFunctionMode):
    """Sees each PyTorch call of a trace. `stand_ins` replace real tensors, by their ids."""

    def __init__(self, stand_ins: Mapping[int, torch.Tensor], watched: Sequence[Any]) -> None:
        super().__init__()
        self._stand_ins = stand_ins
        self._watched = set(map(id, watched))
        self.used: set[int] = set()
        """The ids of the watched tensors that were used, if only for their shape."""
        self.errors: list[BaseException] = []
        """Those that were raised only because a trace has no values."""

    def substituted(self, values: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, self._substitute, values)

    def _substitute(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in self._watched:
            self.used.add(id(tensor))
        return self._stand_ins.get(id(tensor), tensor)

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self._stand_ins or self._watched:
            args, kwargs = self.substituted((args, kwargs))
        if kwargs.get("generator") is not None:
            raise PorosError(
                f"the model draws from a torch.Generator at {origin.current_location()}, whose "
                "state cannot be compiled; leave out generator=, or pass the numbers in as an input"
            )
        try:
            return func(*args, **kwargs)
        except Exception as error:
            if is_untraceable(error) or getattr(func, "__name__", "") in _NEED_VALUES:
                self.errors.append(error)
            raise

    def refuse_caught_errors(self, name: str) -> None:
        """Raises if the model went on after such an error, on a path that no real call takes."""
        errors, self.errors = self.errors, []
        for caught in (error.__traceback__ for error in errors):
            if caught and origin.is_users_file(file := caught.tb_frame.f_code.co_filename):
                line = origin.source_line(file, caught.tb_lineno)
                raise PorosError(
                    f"{name} needs a tensor's values at {line}, which a trace lacks, and catches "
                    "the error; write what depends on them with torch.where or torch.cond"
                )


class ConstantWrites:
    """Finds writes to real tensors that are no buffers, which export would drop or carry out."""

    def __init__(self) -> None:
        self.before: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """Each such tensor and its value before the first write, by its id."""

    def watch(self) -> None:
        """Starts watching the running trace."""
        on_traced_node(functools.partial(self._note, attribute_reader()))

    def _note(self, attribute: Callable[[Node], Any], node: Node) -> None:
        """Takes each node as it is created, which is before its op runs."""
        for target in bases_written_by(node):
            tensor = attribute(target) if target.op == "get_attr" else None
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and id(tensor) not in self.before:
                assert tensor is not None
                with for_real():
                    self.before[id(tensor)] = tensor, tensor.detach().clone()


def bases_written_by(node: Node) -> list[Node]:
    """The tensors that the node writes to, itself or through a view."""
    return list(map(_base_of, written_by(node)))


def written_by(node: Node) -> list[Node]:
    if not isinstance(node.target, OpOverload):
        return []
    written: list[Any] = list(updated_statistics(node))
    if (schema := schema_of(node.target)).is_mutable:
        for position, argument in enumerate(schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                written += (*node.args[position : position + 1], node.kwargs.get(argument.name))
    return [each for each in pytree.tree_leaves(written) if isinstance(each, Node)]


def _base_of(node: Node) -> Node:
    """The tensor that the node may be a view of."""
    while node.all_input_nodes and (node.target is operator.getitem or _may_be_view(node.target)):
        node = node.all_input_nodes[0]
    return node


def _may_be_view(op: Any) -> bool:
    return isinstance(op, OpOverload) and any(each.alias_info for each in schema_of(op).returns)
