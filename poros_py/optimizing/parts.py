"""The compiled parts of a module, and the `forward` that chooses between them and PyTorch."""

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from poros_py.compiled import CompiledModel
from poros_py.errors import PorosError
from poros_py.graph.objects import opened
from poros_py.graph.torch_private import pytree
from poros_py.optimizing.calls import Autocast, autocast_now, why_not_plain
from poros_py.optimizing.decoding import Decoder
from poros_py.optimizing.fingerprint import Fingerprint, StandIn
from poros_py.optimizing.parking import bring_back
from poros_py.optimizing.torch_private import global_hooks

_MAX_REASONS = 16


@dataclass
class Findings:
    """What was measured of a part. The times are those of one call, on a GPU."""

    verified_calls: int = 0
    max_error: float = 0.0
    milliseconds: float | None = None
    pytorch_milliseconds: float | None = None


@dataclass(eq=False)
class Part:
    """Engines for one kind of call of a module."""

    compiled: CompiledModel
    decoder: Decoder | None
    autocast: Autocast
    findings: Findings
    calls: int = 0

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Raises a `PorosError`, before it changes anything, for a call that it does not serve."""
        if autocast_now() != self.autocast:
            raise PorosError("autocast is not as it was")
        if self.decoder is None:
            return self.compiled.forward(*args, **kwargs)
        return self.decoder(self.compiled.forward, args, kwargs)


class Interceptor(StandIn):
    """Takes the place of one module's `forward`, with its signature. Hooks run around it."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.replaced = module, vars(module).get("forward")
        if isinstance(module, torch.jit.ScriptModule):  # Its class does not have it.
            self.replaced = module.forward

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        if self.replaced is not None:
            return self.replaced
        original: Any = inspect.getattr_static(type(self.module), "forward")
        return original.__get__(self.module, type(self.module))  # type: ignore[no-any-return]

    @property
    def __code__(self) -> Any:
        """`torch.export` reads it."""
        return self.__wrapped__.__code__

    @functools.cached_property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "__signature__"}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def install(self) -> None:
        vars(self.module)["forward"] = self

    def remove(self) -> None:
        del vars(self.module)["forward"]
        if self.replaced is not None:
            vars(self.module)["forward"] = self.replaced


@contextlib.contextmanager
def installed(interceptors: Iterable[Interceptor]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for each in interceptors:
            each.install()
            stack.callback(each.remove)
        yield


class Router(Interceptor):
    """Sends each call to the first part that serves it, or else to the module's own `forward`."""

    def __init__(self, module: nn.Module, fingerprint: Fingerprint, parts: list[Part]) -> None:
        super().__init__(module)
        self.fingerprint, self.parts = fingerprint, parts
        self.misses: Counter[str] = Counter()
        """How many calls ran in PyTorch, for each reason."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():  # type: ignore
            return self._in_pytorch(args, kwargs)
        return self._route(args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _route(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        reasons = [obstacle] if (obstacle := self.obstacle(args, kwargs)) else []
        for part in () if obstacle else self.parts:
            try:
                result = self.serve(part, args, kwargs)
            except PorosError as error:
                if isinstance(error, IndexError):  # A bad value, found by `checks=True`.
                    raise
                reasons.append(str(error).rpartition("; ")[0] or str(error))
            else:
                part.calls += 1
                return result
        # The part that got as far as the sizes is the one that the call was nearest to.
        reason = max(reversed(reasons), key=lambda each: "range" in each or " size " in each)
        is_new = reason not in self.misses and len(self.misses) >= _MAX_REASONS
        self.misses["other reasons" if is_new else reason] += 1
        return self._in_pytorch(args, kwargs)

    def obstacle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Why no engine may run now, if there is a reason."""
        if reason := why_not_plain(args, kwargs):
            return reason
        if difference := self.fingerprint.difference(self.module):
            return f"the module has changed: {difference}"
        if global_hooks():
            return "a hook is registered for all modules"
        if torch.is_grad_enabled():
            leaves = pytree.tree_leaves(opened((args, kwargs)))
            is_needed = any(x.requires_grad for x in leaves if isinstance(x, torch.Tensor))
            if is_needed or self.fingerprint.needs_gradients():
                return "gradients are needed"
        return None

    def serve(self, part: Part, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return part(args, kwargs)

    def _in_pytorch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        bring_back(self.module.parameters())
        return self.__wrapped__(*args, **kwargs)
