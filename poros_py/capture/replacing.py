"""Puts other functions in the place of PyTorch's own while a model is traced."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from poros_py.capture.reachable import Reachable
from poros_py.graph.switches import Setting, Switch, attribute
from poros_py.graph.torch_private import is_recording


def replacing(owner: Any, name: str, replacement: Callable[..., Any]) -> Setting:
    """A setting under which traces call `replacement`, with the original function first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        if is_recording():
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    return attribute(owner, name, either)


class Replacements:
    """Settings from `replacing`, which also reach a model that has imported a function by name."""

    def __init__(self, *settings: Setting) -> None:
        self._settings, self._switch = settings, Switch(*settings)

    @contextlib.contextmanager
    def held(self, reachable: Reachable) -> Iterator[None]:
        """The variables that hold the functions themselves are left for the caller to restore."""
        for setting in self._settings:
            if id(original := setting.value.__wrapped__) in reachable.objects:
                for variable in reachable.holders_of_methods(original):
                    variable.set(setting.value)
        with self._switch.held():
            yield
