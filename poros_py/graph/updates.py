"""What a call assigns in the objects, lists and dicts that it is given, as part of its result."""

import collections
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from poros_py.errors import PorosError
from poros_py.graph.objects import (
    Opener,
    Path,
    closed,
    has_objects,
    is_mutable,
    is_object,
    part_at,
    parts_of,
    set_attributes,
)
from poros_py.graph.torch_private import pytree

_ARGUMENTS = "arguments"


@dataclass(frozen=True)
class Outcome:
    """A result that holds objects, or that comes with updates. Saved files hold this name."""

    result: Any
    updates: list[Any]
    """The new contents of each argument, or part of one, that changed."""
    paths: tuple[Path, ...]
    """Where each of them goes."""

    def applied(self, arguments: Mapping[str, Any]) -> Any:
        """Updates the caller's arguments, and gives the result with real objects in it."""
        outside = {_ARGUMENTS: arguments}
        made = closed({"result": self.result, "updates": self.updates}, outside)
        targets = [part_at(outside, path) for path in self.paths]
        if not all(map(is_object, targets)):
            _refuse_shared(targets, self.paths, arguments)
        for target, contents in zip(targets, made["updates"], strict=True):
            _assign(target, contents)
        return made["result"]


pytree.register_pytree_node(
    Outcome,
    lambda node: ([node.result, node.updates], node.paths),
    lambda parts, paths: Outcome(*parts, paths),  # type: ignore[call-arg]
    flatten_with_keys_fn=lambda node: (
        [(pytree.GetAttrKey(name), getattr(node, name)) for name in ("result", "updates")],
        node.paths,
    ),
)


class Arguments:
    """The arguments of a traced call by name, and what they held before it."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._before = [(*each, _contents(each[1])) for each in _mutables(arguments)]

    def outcome(self, result: Any) -> Any:
        """The result as a pytree: itself, unless it needs to be an `Outcome`."""
        changed = [each for each in self._before if _differ(each[2], _contents(each[1]))]
        plain = Opener().open(result)
        if not (
            has_objects(pytree.tree_structure(plain))
            or any(is_object(value) for _, value, _ in self._before)
            or any(_gains_a_tensor(value, before) for _, value, before in changed)
        ):
            return result
        opener = Opener({id(value): path for path, value, _ in self._before})
        result = opener.open(result, ("result",))
        updates = [
            opener.open(_update_for(value), ("updates", position), is_inside=True)
            for position, (_, value, _) in enumerate(changed)
        ]
        return Outcome(result, updates, tuple(path for path, _, _ in changed))


def _mutables(arguments: Mapping[str, Any]) -> Iterator[tuple[Path, Any]]:
    """Each object, list and dict in the arguments, with its path. An object comes once."""
    seen: dict[int, Any] = {}
    pending: list[tuple[Path, Any]] = [((_ARGUMENTS, k), v) for k, v in arguments.items()][::-1]
    while pending:
        path, value = pending.pop()
        if id(value) not in seen and (parts := parts_of(value)) is not None:
            if is_object(value):
                seen[id(value)] = value
            if is_mutable(value):
                yield path, value
            pending += [((*path, key), part) for key, part in reversed(parts.items())]


def _is_own_pytree(value: Any) -> bool:
    """Whether it is of a registered class, which hands out parts that it need not hold."""
    return not is_object(value) and not isinstance(value, list | dict | collections.deque)


def _contents(value: Any) -> dict[Any, Any]:
    if _is_own_pytree(value):
        return dict(enumerate(pytree.tree_leaves(value)))
    return parts_of(value) or {}


def _differ(before: dict[Any, Any], after: dict[Any, Any]) -> bool:
    return list(before) != list(after) or any(map(operator.is_not, before.values(), after.values()))


def _gains_a_tensor(value: Any, before: dict[Any, Any]) -> bool:
    known = set(map(id, pytree.tree_leaves(before)))
    leaves = pytree.tree_leaves(_contents(value))
    return any(isinstance(leaf, torch.Tensor) and id(leaf) not in known for leaf in leaves)


def _update_for(value: Any) -> Any:
    if _is_own_pytree(value):
        return pytree.tree_map(lambda leaf: leaf, value)
    if isinstance(value, list | collections.deque):
        return list(value)
    return dict(value) if isinstance(value, dict) else parts_of(value)


def _assign(target: Any, contents: Any) -> None:
    if is_object(target):
        set_attributes(target, contents)
    elif _is_own_pytree(target):
        vars(target).update(vars(contents))
    elif isinstance(target, dict):
        target.clear()
        for key, item in contents.items():
            target[key] = item
    else:
        target.clear()
        target.extend(contents)


def _refuse_shared(targets: list[Any], paths: tuple[Path, ...], arguments: Any) -> None:
    counts = collections.Counter(id(value) for _, value in _mutables(arguments))
    for target, path in zip(targets, paths, strict=True):
        if counts[id(target)] > 1:
            raise PorosError(
                f"the model assigns to a {type(target).__name__} in input {path[1]} that the "
                "inputs hold twice; it was compiled for separate ones, so pass a copy"
            )
