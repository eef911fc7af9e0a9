"""Finds the modules that a model or a pipeline holds, and copies it."""

import contextlib
import copy
import types
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import nn

from poros_py.errors import PorosError, first_line
from poros_py.graph.objects import is_object, parts_of
from poros_py.optimizing.torch_private import hooks_of

_MAX_DEPTH = 3
"""Of the attributes, lists and dicts between a module and the pipeline or module that holds it."""
_OF_EVERY_MODULE = frozenset({*vars(nn.Module()), "forward", "poros"})


def modules_of(model: Any) -> dict[str, nn.Module]:
    """Every module by its path, parents first. One that is held twice has its first path."""
    found: dict[str, nn.Module] = {}
    seen: set[nn.Module] = set()
    hooks: set[int] = set()  # A copy shares them, so what they hold is the original's.
    roots = list(_roots(model, "", hooks))
    for at, root in roots:
        found |= (new := dict(root.named_modules(seen, at)))
        hooks.update(id(hook) for module in new.values() for hook in _hooks(module))
        held = (each for path, module in new.items() for each in _unregistered(module, path, hooks))
        roots += [(path, module) for path, module in held if _has_weights(module)]
    return found


def _hooks(module: nn.Module) -> list[Any]:
    return [hook for table in hooks_of(module) for hook in table.values()]


def _unregistered(
    module: nn.Module, path: str, skipped: Container[int]
) -> Iterator[tuple[str, nn.Module]]:
    """The modules that it holds in a plain list, a predictor or the like."""
    own = {key: value for key, value in vars(module).items() if key not in _OF_EVERY_MODULE}
    return _roots(own, path, skipped)


def _has_weights(module: nn.Module) -> bool:
    held = (each for _, each in _unregistered(module, "", ()))
    return any(list(each.parameters()) for each in (module, *held))


def _roots(
    value: Any, path: str, skipped: Container[int], depth: int = _MAX_DEPTH
) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(value, nn.Module):
        yield path, value
    elif depth:
        for key, part in (parts_of(value) or {}).items():
            if id(part) not in skipped:
                yield from _roots(part, f"{path}.{key}" if path else str(key), skipped, depth - 1)


def copy_of(model: Any) -> Any:
    """A deep copy whose parameters need no gradient. It calls the same hooks as the original."""
    kind = type(model).__name__
    can_hold = isinstance(model, nn.Module) or (is_object(model) and hasattr(model, "__dict__"))
    modules = list(modules_of(model).values()) if can_hold else []
    if not modules:
        raise PorosError(
            f"the model is a {kind}; give an nn.Module, or an object with modules as attributes "
            "(poros.compile takes functions and files)"
        )
    if hasattr(model, "poros"):
        raise PorosError(f"this {kind} has an attribute `poros` already; give the original model")
    tensors = [x for each in modules for x in (*each.parameters(False), *each.buffers(False))]
    if any(nn.parameter.is_lazy(each) or each.is_meta for each in tensors):
        raise PorosError(f"{kind} has weights with no values; load them, or call the model once")
    try:
        # Writes to inference tensors are not counted, and TorchScript would record its clones.
        with torch.inference_mode(False), torch.no_grad():
            made = copy.deepcopy(model, _shared(model, modules))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise PorosError(
            f"{kind} cannot be copied ({first_line(error)}); make copy.deepcopy work on it"
        ) from error
    for module in modules_of(made).values():
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad = False
    return made


def _shared(model: Any, modules: list[nn.Module]) -> dict[int, Any]:
    """A memo for `deepcopy`, with what it must not or cannot copy."""
    memo: dict[int, Any] = {}
    own = set(map(id, (model, *modules)))
    for module in modules:
        for hook in _hooks(module):
            if id(getattr(hook, "__self__", hook)) not in own:
                memo[id(hook)] = hook
    pending, seen = [model, *modules], {}
    while pending:
        if id(value := pending.pop()) in seen or id(value) in memo:
            continue
        seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            if not value.is_leaf:
                memo[id(value)] = value.detach().clone()
        elif isinstance(value, nn.Module):
            pending += vars(value).values()
        elif (parts := parts_of(value)) is not None:
            pending += parts.values()
        elif not _can_be_copied(value):
            memo[id(value)] = value
    return memo


def _can_be_copied(value: Any) -> bool:
    """False for a lock, an open file and the like."""
    if isinstance(value, int | float | str | type | types.FunctionType | None):
        return True
    with contextlib.suppress(Exception):
        return hasattr(value, "__deepcopy__") or bool(value.__reduce_ex__(4))
    return False
