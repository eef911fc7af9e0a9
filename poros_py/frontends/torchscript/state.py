"""The attributes and constants that a program reads, and the state that it keeps between calls."""

import collections
import enum
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from poros_py.errors import PorosError
from poros_py.frontends.stand_ins import SYMBOLIC, depends_on_data, same
from poros_py.frontends.torchscript.program import Program
from poros_py.frontends.torchscript.torch_private import is_native_module, is_written_in_cpp
from poros_py.frontends.torchscript.values import (
    Instance,
    Refusal,
    ScriptList,
    as_tensor,
    from_python,
    to_python,
)
from poros_py.graph.torch_private import pytree, storage_id, write_count

_MISSING = object()


@dataclass(frozen=True)
class _Held:
    buffer: str


class Attribute(NamedTuple):
    """An attribute of the module or object at this position, and the line that assigns it."""

    owner: int
    name: str
    location: str


_Attribute = tuple[Instance, str]


class State(torch.nn.Module):
    """Holds each tensor as a buffer on the model's own memory, for export to lift."""

    def __init__(self, program: Program, module: Any) -> None:
        super().__init__()
        self._names = program.body.attributes()
        self._seen: dict[int, tuple[Any, Any]] = {}
        self._owners: list[tuple[Any, Instance]] = []
        self._assigned = {
            step.attribute: step.location
            for step in program.body.walk()
            if step.kind == "prim::SetAttr"
        }
        self._kept = _read_before_set(program)
        self._copies: list[tuple[Any, str, Any, Any]] = []
        """Attributes with script objects, which Python sees as copies: owner, name, copy, held."""
        self._holders: collections.Counter[int] = collections.Counter()
        """How many attributes and elements are on each storage."""
        roots = {slot: self._hold(value, "constant") for slot, value in program.constants.items()}
        if module is not None:
            roots[program.body.inputs[0]] = self._hold(module, "")
        self._roots = roots
        self.changed: dict[Attribute, Any] = {}
        """What calls have assigned that no buffer holds. Capture carries it as it does Python's."""
        self._first_aliases = self._part_aliases()

    def _part_aliases(self) -> list[list[_Attribute]]:
        """Gives a buffer of its own to an assigned attribute that starts out as another one too."""
        groups = self._aliases(lambda held, name: getattr(self, held.attributes[name].buffer))
        for number, (held, name) in enumerate(self._tensor_attributes()):
            shared = held.attributes[name]
            tensor = getattr(self, shared.buffer)
            if self._is_stored(name, shared) and self._holders[storage_id(tensor)] > 1:
                held.attributes[name] = _Held(f"{shared.buffer}_{number}")
                self.register_buffer(held.attributes[name].buffer, tensor.clone())
        return groups

    def _tensor_attributes(self) -> list[_Attribute]:
        return [
            (held, name)
            for _, held in self._owners
            for name, attribute in held.attributes.items()
            if isinstance(attribute, _Held) and name in self._kept
        ]

    def _aliases(self, value_of: Callable[[Instance, str], Any]) -> list[list[_Attribute]]:
        """Each group of attributes that share memory, if one of them is assigned."""
        groups = collections.defaultdict(list)
        for held, name in self._tensor_attributes() if self._assigned else ():
            if isinstance(value := value_of(held, name), torch.Tensor):
                groups[storage_id(value)].append((held, name))
        shared = (group for group in groups.values() if len(group) > 1)
        return [group for group in shared if any(name in self._assigned for _, name in group)]

    def _hold(self, value: Any, path: str) -> Any:
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            self._holders[storage_id(value)] += 1
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        held: Any
        if isinstance(value, torch.Tensor):
            held = _Held(re.sub(r"\W", "_", f"{path}_{len(self._seen)}"))
            self.register_buffer(held.buffer, value.detach())
        elif isinstance(value, list | tuple):
            items = [self._hold(item, path) for item in value]
            return ScriptList(items) if isinstance(value, list) else tuple(items)
        elif isinstance(value, dict):
            return {key: self._hold(item, path) for key, item in value.items()}
        elif is_native_module(value) or _is_script_object(value):
            held = Instance()
            self._owners.append((value, held))
            for name in sorted(self._names):
                if (attribute := _attribute(value, name)) is not _MISSING:
                    inner = self._hold(attribute, f"{path}_{name}".lstrip("_"))
                    held.attributes[name] = inner
                    if isinstance(value, torch.ScriptObject) and any(
                        self._assigned.keys() & each.attributes
                        for each, _ in _copied_objects(inner, attribute)
                    ):
                        self._copies.append((value, name, attribute, inner))
        else:
            return value
        self._seen[id(value)] = (value, held)
        return held

    @contextmanager
    def for_one_call(self) -> Iterator[dict[int, Any]]:
        """Gives the slots' values. What the call assigns to them is stored when it ends."""
        instances: dict[int, Instance] = {}
        slots = {slot: self._fresh(held, instances) for slot, held in self._roots.items()}

        for key, value in self.changed.items():
            instances[id(self._owners[key.owner][1])].attributes[key.name] = from_python(value)

        def value_of(held: Instance, name: str) -> Any:
            return instances[id(held)].attributes[name]

        before = {
            (id(held), name): value_of(held, name) for held, name in self._tensor_attributes()
        }
        before = {key: value for key, value in before.items() if isinstance(value, torch.Tensor)}
        counts = {key: write_count(tensor) for key, tensor in before.items()}
        yield slots
        written = {key for key, tensor in before.items() if write_count(tensor) != counts[key]}
        for group in (*self._first_aliases, *self._aliases(value_of)):
            if any((id(held), name) in written for held, name in group):
                names = [name for _, name in group]
                where = next(self._assigned[name] for name in names if name in self._assigned)
                raise PorosError(
                    f"the attributes {' and '.join(names)} share memory between calls, and the "
                    f"model writes to one in place; give each a clone, at {where} or in __init__"
                )
        for owner, (_, held) in enumerate(self._owners):
            for name in sorted(self._kept & held.attributes.keys()):
                key = Attribute(owner, name, self._assigned.get(name, ""))
                self._store(key, held.attributes[name], instances[id(held)].attributes[name])

    def _fresh(self, held: Any, instances: dict[int, Instance]) -> Any:
        if isinstance(held, _Held):
            return getattr(self, held.buffer)
        if isinstance(held, ScriptList):
            return ScriptList([self._fresh(item, instances) for item in held.elements()])
        if isinstance(held, tuple):
            return tuple(self._fresh(item, instances) for item in held)
        if isinstance(held, dict):
            return {key: self._fresh(item, instances) for key, item in held.items()}
        if isinstance(held, Instance):
            if id(held) not in instances:
                instance = instances[id(held)] = Instance()
                for name, attribute in held.attributes.items():
                    value = self._fresh(attribute, instances)
                    # The old value must outlive the store into its buffer.
                    instance.attributes[name] = (
                        value.clone() if self._is_stored(name, attribute) else value
                    )
            return instances[id(held)]
        return held

    def _is_stored(self, name: str, held: Any) -> bool:
        return isinstance(held, _Held) and name in self._assigned and name in self._kept

    def _store(self, key: Attribute, held: Any, value: Any) -> None:
        name = key.name
        if key in self.changed:
            pass
        elif self._is_stored(name, held):
            buffer, value = getattr(self, held.buffer), as_tensor(value)
            if _same_type(buffer, value):
                buffer.copy_(value)
                return
        elif self._is_unchanged(held, value):
            return
        with suppress(Refusal):
            if name in self._assigned and _is_plain(plain := to_python(value)):
                self.changed[key] = plain
                return
        where = f" at {self._assigned[name]}" if name in self._assigned else ""
        raise PorosError(
            f"the model changes its attribute {name}{where}, and a later call would see that; "
            "keep such state in a tensor of fixed shape and dtype"
        )

    def _is_unchanged(self, held: Any, value: Any) -> bool:
        if isinstance(held, _Held):
            return value is getattr(self, held.buffer)
        if isinstance(held, ScriptList):
            fixed = isinstance(value, ScriptList) and isinstance(value.items, list)
            return fixed and self._is_unchanged(tuple(held.elements()), tuple(value.items))
        if isinstance(held, dict):
            return self._is_unchanged(tuple(held.items()), tuple(value.items()))
        if isinstance(held, tuple):
            fits = isinstance(value, tuple) and len(held) == len(value)
            return fits and all(map(self._is_unchanged, held, value))
        return isinstance(held, Instance) or same(held, value)

    @contextmanager
    def mirrored(self) -> Iterator[None]:
        """Runs the model itself on the buffers' state, and then puts its attributes back."""
        attributes = [
            (owner, name, _attribute(owner, name))
            for owner, held in self._owners
            for name in held.attributes
            if name in self._assigned
        ]
        buffers = [
            (owner, held, name, getattr(self, attribute.buffer))
            for owner, held in self._owners
            for name, attribute in held.attributes.items()
            if self._is_stored(name, attribute)
        ]
        copies = [(owner, name, copy) for owner, name, copy, _ in self._copies]
        changed = [(self._owners[k.owner][0], k.name, value) for k, value in self.changed.items()]
        _assign([*((owner, name, buffer.clone()) for owner, _, name, buffer in buffers), *copies])
        _assign(pytree.tree_map_only(torch.Tensor, torch.clone, changed))
        try:
            yield
        finally:
            latest = {
                id(instance): copy
                for owner, name, _, held in self._copies
                for instance, copy in _copied_objects(held, owner.getattr(name))
            }
            for position, (owner, held) in enumerate(self._owners):
                for name in self._kept & self._assigned.keys() & held.attributes.keys():
                    key, new = (
                        Attribute(position, name, self._assigned[name]),
                        _attribute(latest.get(id(held), owner), name),
                    )
                    if _is_plain(new):
                        self._store(key, held.attributes[name], from_python(new))
            _assign([*attributes, *copies])


def _copied_objects(held: Any, value: Any) -> Iterator[tuple[Instance, Any]]:
    """Each object of a script class within the value, with what holds it."""
    pairs: Iterable[tuple[Any, Any]] = ()
    if (
        isinstance(held, Instance)
        and value is not None
        and not isinstance(value, torch.ScriptObject)
    ):
        yield held, value
        pairs = ((inner, _attribute(value, name)) for name, inner in held.attributes.items())
    elif isinstance(held, ScriptList | tuple):
        pairs = zip(held.elements() if isinstance(held, ScriptList) else held, value, strict=False)
    elif isinstance(held, dict):
        pairs = ((inner, value[key]) for key, inner in held.items())
    for pair in pairs:
        yield from _copied_objects(*pair)


def _read_before_set(program: Program) -> set[str]:
    """The attributes whose value from the call before may be read."""
    read: set[str] = set()
    overwritten: set[tuple[int, str | None]] = set()
    for outermost in program.body.steps:
        for step in (outermost, *(step for block in outermost.blocks for step in block.walk())):
            if step.attribute is None or (step.inputs[0], step.attribute) in overwritten:
                continue
            if step.kind == "prim::GetAttr":
                read.add(step.attribute)
            elif step is outermost:
                overwritten.add((step.inputs[0], step.attribute))
    return read


def _is_plain(value: Any) -> bool:
    """Whether it is made of tensors and of constants, which may follow from the inputs' sizes."""
    kinds = (torch.Tensor, bool, int, float, str, type(None), *SYMBOLIC)
    return all(isinstance(x, kinds) and not depends_on_data(x) for x in pytree.tree_leaves(value))


def _same_type(buffer: torch.Tensor, value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and (value.dtype, value.dim()) == (buffer.dtype, buffer.dim())
        and all(map(same, value.shape, buffer.shape))
    )


def _is_script_object(value: Any) -> bool:
    """An object of a class written in TorchScript. One written in C++ stays as it is."""
    if isinstance(value, torch.ScriptObject):
        return not is_written_in_cpp(value)
    return hasattr(value, "__dict__") and not isinstance(value, enum.Enum) and not callable(value)


def _attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, torch.ScriptObject):
        return owner.getattr(name) if owner.hasattr(name) else _MISSING  # type: ignore[attr-defined]
    return vars(owner).get(name, _MISSING)


def _assign(attributes: Iterable[tuple[Any, str, Any]]) -> None:
    for owner, name, value in attributes:
        if isinstance(owner, torch.ScriptObject):
            owner.setattr(name, value)
        else:
            vars(owner)[name] = value
