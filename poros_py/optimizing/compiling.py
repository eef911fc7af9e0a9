"""Compiles one kind of call of one module, over the widest ranges that work."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from poros_py import api
from poros_py.capture.state import preserved
from poros_py.compiler import TRACING
from poros_py.errors import PorosError, first_line
from poros_py.graph.torch_private import true_float32
from poros_py.optimizing.calls import Call, Kind
from poros_py.optimizing.decoding import Decoder
from poros_py.optimizing.decoding_step import decoding_for
from poros_py.optimizing.fingerprint import HOOK, Contents, Fingerprint, names_read_by
from poros_py.optimizing.parts import Findings, Part
from poros_py.optimizing.probing import noting_assignments
from poros_py.optimizing.ranges import Given, inputs_to_try
from poros_py.optimizing.running import same_draws
from poros_py.optimizing.torch_private import hooks_of
from poros_py.optimizing.writes import is_dense

log = logging.getLogger("poros_py")


class StaysInPyTorch(Exception):
    """Its message is the reason."""


def compile_part(
    path: str, module: nn.Module, kind: Kind, ranges: Given, options: Mapping[str, Any]
) -> tuple[Part, Fingerprint]:
    names = names_read_by(module)
    between_runs = Contents(module, names)
    for hooked in (at for at, leaf in between_runs.leaves.items() if leaf is HOOK):
        raise StaysInPyTorch(f"its {hooked.removesuffix('.forward')} has a hook")
    with kind.as_in_the_run(), same_draws():
        before = Contents(module, names)
        expected = before.described()
        with preserved(module, filter(is_dense, module.buffers())):
            _refuse_side_effects(module, kind, names)
            try:
                choices = inputs_to_try(path, module, kind, ranges)
            except Exception as error:  # A class may check its fields, as `PackedSequence` does.
                reason = f"its arguments cannot be given ranges: {_reason(error)}"
                raise StaysInPyTorch(reason) from error
            cached = _caches(before, Contents(module, names))
        with _without_own_hooks(module):
            part = _first_that_compiles(module, kind, choices, ranges, options)
    return part, Fingerprint(names, cached, expected, _changes(between_runs, before))


def _caches(before: Contents, after: Contents) -> list[str]:
    """What calls at other sizes have set. A remembered shape may be back at its first value."""
    assigned = [path for path, old in before.tuples.items() if after.tuples.get(path) is not old]
    return [*assigned, *_changes(before, after)]


def _changes(before: Contents, after: Contents) -> list[str]:
    def differs(old: Any, new: Any) -> bool:
        return old != new if isinstance(old, str) and isinstance(new, str) else old is not new

    paths = before.leaves | after.leaves
    return [x for x in paths if differs(before.leaves.get(x), after.leaves.get(x))]


def _refuse_side_effects(module: nn.Module, kind: Kind, names: list[str]) -> None:
    """An engine would not do them. What only a first call sets is a cache, and may be left out."""

    def call() -> Contents:
        args, kwargs = kind.example.call().copied()
        try:
            module.forward(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise StaysInPyTorch(f"it fails outside the run: {first_line(error)}") from error
        return Contents(module, names)

    first = call()
    with TRACING, noting_assignments(module) as assigned:
        second = call()
    for name in (*assigned, *_changes(first, second)):
        raise StaysInPyTorch(f"each call sets its {name}, which other code may read")


@contextlib.contextmanager
def _without_own_hooks(module: nn.Module) -> Iterator[None]:
    """They go on running around the engines, so they must not be in them."""
    tables = [(table, dict(table)) for table in hooks_of(module)]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


def _first_that_compiles(
    module: nn.Module, kind: Kind, choices: list[Call], ranges: Given, options: Mapping[str, Any]
) -> Part:
    reason = ""
    for is_step in (True, False) if kind.is_step else (False,):
        for inputs in choices:
            decoder: Decoder | None = None
            source = module
            try:
                if is_step:
                    with true_float32(), preserved(module):
                        decoder, source, inputs = decoding_for(module, kind, inputs, ranges)
                compiled = api.compile(source, inputs.args, kwargs=inputs.kwargs, **options)
            except Exception as error:
                log.debug("%s is not compiled", type(module).__name__, exc_info=error)
                reason = _reason(error)
                if _holds_for_any_range(error) or (is_step and decoder is None):
                    break
                continue
            if compiled._captured.states:
                raise StaysInPyTorch("it keeps state, which calls in PyTorch would not share")
            if not compiled.report.engines:
                raise StaysInPyTorch("none of its ops would run in an engine")
            return Part(compiled, decoder, kind.example.autocast, Findings())
    raise StaysInPyTorch(reason)


def _reason(error: Exception) -> str:
    """The cause, without the advice that is meant for a caller of `compile`."""
    if not isinstance(error, PorosError):
        return f"{type(error).__name__}: {first_line(error)}"
    text = str(error)
    if text.startswith("some ops do not convert"):
        return " ".join(["fallback is off, and it needs:", *text.splitlines()[1:2]])
    return first_line(error).partition("; ")[0]


def _holds_for_any_range(error: BaseException | None) -> bool:
    """Whether Python reads the values of a tensor."""
    while error is not None and "DataDependent" not in type(error).__name__:
        error = error.__cause__
    return error is not None
