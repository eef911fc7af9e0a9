"""Runs the user's code so that each run starts from the same state, and watches its calls."""

import contextlib
import functools
import inspect
import random
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import nn

from poros_py.capture.state import preserved
from poros_py.errors import PorosError
from poros_py.graph.torch_private import true_float32
from poros_py.optimizing.calls import Call, Flat, Kind, why_not_plain
from poros_py.optimizing.decoding import cached_tokens, is_step
from poros_py.optimizing.parts import Interceptor, installed
from poros_py.optimizing.results import Values, values_of
from poros_py.optimizing.writes import is_dense

MAX_KINDS = 4
"""Of one module. Each has engines, and so weights, of its own."""

Key = tuple[str, Any]
"""A module's path and a kind of call."""


@contextlib.contextmanager
def same_draws() -> Iterator[None]:
    """Leaves PyTorch's, NumPy's and Python's random numbers where they were."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    states = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])


class Runner:
    """Calls `run(model)`, and puts back what that changed in the model."""

    def __init__(
        self, model: Any, modules: Mapping[str, nn.Module], run: Callable[[Any], Any]
    ) -> None:
        self._model, self._run = model, run
        self._everything = nn.Module()
        vars(self._everything)["held"] = [model, *modules.values()]
        self._buffers = [x for each in modules.values() for x in each.buffers(recurse=False)]

    def __call__(self, interceptors: Iterable[Interceptor]) -> Values:
        written = filter(is_dense, self._buffers)
        with (
            preserved(self._everything, written),
            installed(interceptors),
            same_draws(),
            true_float32(),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
        ):
            result = self._run(self._model)
            return values_of(list(result) if inspect.isgenerator(result) else result)


class Watch:
    """The outermost calls of one run, but for those that are known to stay in PyTorch."""

    def __init__(self, modules: Mapping[str, nn.Module], passed: Container[Key | str]) -> None:
        self.kinds: dict[str, dict[Any, Kind]] = {}
        self.unreadable: dict[str, str] = {}
        """Why a module's calls were not kept."""
        self.passed, self.inside = passed, threading.local()
        self.watchers = [_Watcher(x, path, self) for path, x in modules.items() if _is_callable(x)]

    def note(self, path: str, module: nn.Module, call: Call) -> bool:
        """False if the call is to be looked into."""
        if path in self.passed:
            return False
        try:
            if reason := why_not_plain(*call):
                raise PorosError(reason)
            flat, adds_a_token = Flat(call), is_step(module, call)
            if (path, key := (flat.key, adds_a_token)) in self.passed:
                return False
            kinds = self.kinds.setdefault(path, {})
            if key not in kinds and len(kinds) >= MAX_KINDS:
                raise PorosError(
                    f"it is called in over {MAX_KINDS} ways, as with a float that varies"
                )
            kind = kinds[key] = kinds.get(key) or Kind(module, call, adds_a_token)
        except (PorosError, RecursionError) as error:
            self.unreadable[path] = str(error)
            return True
        kind.add(flat)
        if adds_a_token:
            kind.longest_cache = max(kind.longest_cache, cached_tokens(call))
        return True


def _is_callable(module: nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule) or hasattr(module, "forward")


class _Watcher(Interceptor):
    def __init__(self, module: nn.Module, path: str, watch: Watch) -> None:
        super().__init__(module)
        self._path, self._watch = path, watch

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy that the run makes of the module is not watched."""
        return functools.partial, (self.__wrapped__,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        watch = self._watch
        was_inside = getattr(watch.inside, "is_set", False)
        watch.inside.is_set = was_inside or watch.note(self._path, self.module, Call(args, kwargs))
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            watch.inside.is_set = was_inside
