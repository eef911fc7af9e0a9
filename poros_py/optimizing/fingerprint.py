"""What a module's engines were compiled from, and whether the module still is that."""

import enum
import functools
import hashlib
import re
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy
import torch
from torch import nn

from poros_py.capture.reachable import Reachable
from poros_py.graph.objects import is_object
from poros_py.graph.signature import CONSTANT_TYPES
from poros_py.graph.torch_private import MODULE_MEMBERS, RECURRENT_CACHES, method_of, native_module
from poros_py.optimizing.digests import digest
from poros_py.optimizing.probing import is_derived
from poros_py.optimizing.torch_private import hooks_of, without_overrides
from poros_py.optimizing.writes import WriteWatch

HOOK = "a hook"
_LIBRARIES = ("torch", "transformers")
"""Their own hooks are how they compute, so they are traced."""
_INCIDENTAL = frozenset(
    {
        *(vars(nn.Module()).keys() - {"training"}),
        *RECURRENT_CACHES,
        *("_commit_hash", "_name_or_path", "name_or_path", "transformers_version"),
        *("_output_capturing_hooks_installed", "poros"),
    }
)
_SET_BY_SAVING = frozenset({"architectures", "dtype"})
"""In a `transformers` configuration."""
_MAX_ITEMS = 1000


class StandIn:
    """The base of what is put in place of a module's `forward`."""

    replaced: Callable[..., Any] | None
    """The `forward` that was set on the module itself, if there was one."""


def names_read_by(module: nn.Module) -> list[str]:
    """The names and short strings in the code that the module's `forward` can get to."""
    words = (x for code in Reachable(module).code for x in (*code.co_names, *code.co_consts))
    return sorted({each for each in words if type(each) is str and each.isidentifier()})


class Contents:
    """The classes, settings, weights and hooks in a module, by their paths."""

    def __init__(self, module: nn.Module, names: Iterable[str]) -> None:
        self.leaves: dict[str, Any] = {}
        self.containers: list[Any] = []
        self.tuples: dict[str, tuple[Any, ...]] = {}
        self.scripted: list[nn.Module] = []
        """Their attributes are in no container of Python's."""
        self._names, self._root = frozenset(names), module
        self._seen: dict[int, str] = {}
        self._visit(module, "")

    def _visit(self, value: Any, path: str) -> None:
        is_nested = isinstance(value, nn.Module | dict | list | tuple) or is_object(value)
        if not is_nested:
            self.leaves[path] = value if isinstance(value, torch.Tensor) else _described(value)
            return
        if isinstance(value, tuple):
            self.tuples[path] = value
        elif self._seen.setdefault(id(value), path) != path:
            self.leaves[path] = f"the same as {self._seen[id(value)]}"
            return
        self.leaves[path] = type(value).__qualname__
        for key, part in self._parts_of(value, path).items():
            self._visit(part, f"{path}.{key}" if path else str(key))

    def _parts_of(self, value: Any, path: str) -> dict[Any, Any]:
        if isinstance(value, dict | list | tuple):
            if len(value) > _MAX_ITEMS:
                return {"length": len(value)}
            self.containers += [] if isinstance(value, tuple) else [value]
            return dict(value) if isinstance(value, dict) else dict(enumerate(value))
        own = getattr(value, "__dict__", {})
        self.containers.append(own)
        names = self._names
        if not isinstance(value, nn.Module):
            unread = _INCIDENTAL | _SET_BY_SAVING if "model_type" in dir(value) else _INCIDENTAL
            return {k: v for k, v in own.items() if k in names and k not in unread}
        bases = (each for each in type(value).__mro__ if each is not nn.Module)
        is_torchs = any(each.__module__.startswith("torch.nn") for each in bases)
        parts = {
            key: part
            for key, part in own.items()
            if (key in names or key == "training" or (is_torchs and key[0] != "_"))
            and key not in _INCIDENTAL
            and not (isinstance(part, torch.Tensor) and is_derived(value, key))
        }
        forward = own.get("forward")
        parts["forward"] = forward.replaced if isinstance(forward, StandIn) else forward
        if isinstance(value, torch.jit.ScriptModule):
            code = getattr(method_of(native_module(value), "forward"), "code", "")
            parts.update(
                forward=re.sub(r"___torch_mangle_\d+\.", "", code), training=value.training
            )
            self.scripted.append(value)
        for members in (own[name] for name in MODULE_MEMBERS):
            self.containers += [members] if isinstance(members, dict) else []
            parts.update(members.items())
        if value is not self._root:
            self.containers += hooks_of(value)
            if any(map(_is_users, (x for table in hooks_of(value) for x in table.values()))):
                self.leaves[f"{path}.forward"] = HOOK
                del parts["forward"]
        return parts

    def described(self) -> dict[str, str]:
        return {k: v if isinstance(v, str) else digest(v) for k, v in self.leaves.items()}


def _is_users(hook: Any) -> bool:
    home = getattr(hook, "__module__", None) or type(hook).__module__
    return home.partition(".")[0] not in _LIBRARIES


def _described(value: Any) -> str:
    if isinstance(value, (*CONSTANT_TYPES, enum.Enum, numpy.generic)):
        return "a device" if isinstance(value, torch.device) else repr(value)
    if isinstance(value, numpy.ndarray) and value.dtype != object:
        return f"an array {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, functools.partial):
        parts = (value.func, *value.args, *value.keywords.values())
        return ", ".join(map(_described, parts))
    if isinstance(value, set | frozenset):
        return repr(sorted(map(_described, value)))
    if isinstance(value, types.FunctionType) and value.__name__ == "<lambda>":
        code = value.__code__
        return f"a lambda of {code.co_names} and {list(map(_described, code.co_consts))}"
    return str(getattr(value, "__qualname__", type(value).__qualname__))


class _Itself:
    """Equals one object only."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return other is self.value


class _Stamp:
    """Tells in microseconds that nothing in some contents has been set or written to."""

    def __init__(self, contents: Contents) -> None:
        self._empty = [each for each in contents.containers if not each]
        self._live = [each for each in contents.containers if each]
        self._copies = list(map(self._copy, self._live))
        self.tensors = [x for x in contents.leaves.values() if isinstance(x, torch.Tensor)]
        self._writes, self._scripted = WriteWatch(self.tensors), contents.scripted
        self._modes = self._modes_now()

    @staticmethod
    def _copy(container: Any) -> Any:
        def kept(value: Any) -> Any:  # Larger tensors are the same object, or raise when compared.
            return (
                _Itself(value) if isinstance(value, torch.Tensor) and value.numel() < 2 else value
            )

        if isinstance(container, dict):
            return {key: kept(value) for key, value in container.items()}
        return list(map(kept, container))

    def _modes_now(self) -> list[bool]:
        return [each.training for each in self._scripted]

    def holds(self) -> bool:
        try:
            is_same = self._copies == self._live
        except (RuntimeError, ValueError):
            return False
        is_same = is_same and not any(self._empty) and self._modes == self._modes_now()
        return is_same and self._writes.is_quiet()


class Fingerprint:
    """`expected` describes a module, but for the `ignored` paths, where its calls cache things.

    Those that are `set_by_the_run`, as by its `eval()`, may differ between runs.
    """

    def __init__(
        self,
        names: list[str],
        ignored: list[str],
        expected: dict[str, str],
        set_by_the_run: list[str],
    ) -> None:
        self.names, self.ignored, self.expected = names, ignored, expected
        self.set_by_the_run = set_by_the_run
        self._last: tuple[_Stamp, str | None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Fingerprint, (self.names, self.ignored, self.expected, self.set_by_the_run)

    def difference(self, module: nn.Module) -> str | None:
        """The first thing in the module that is not as it was, if any."""
        last = self._last
        if last is None or not last[0].holds():
            contents = Contents(module, self.names)
            found = first_difference(contents.described(), self.expected, self.ignored)
            last = self._last = _Stamp(contents), found
        return last[1]

    def difference_between_runs(self, module: nn.Module) -> str | None:
        found = Contents(module, self.names).described()
        return first_difference(found, self.expected, [*self.ignored, *self.set_by_the_run])

    def needs_gradients(self) -> bool:
        """Whether a weight did, when `difference` was last called."""
        with without_overrides():
            return self._last is not None and any(x.requires_grad for x in self._last[0].tensors)


def first_difference(
    found: dict[str, str], expected: dict[str, str], ignored: Iterable[str] = ()
) -> str | None:
    prefixes = tuple(f"{path}." for path in ignored)
    for path in expected | found:
        now, before = found.get(path, "missing"), expected.get(path, "missing")
        if now != before and not f"{path}.".startswith(prefixes):
            if now == HOOK:
                return f"{path.removesuffix('.forward')} has a hook"
            now, before = (each.partition("] ")[0] + "]" * ("] " in each) for each in (now, before))
            change = "has other values" if now == before else f"is {now[:60]}, not {before[:60]}"
            return f"{path or 'the module'} {change}"
    return None
