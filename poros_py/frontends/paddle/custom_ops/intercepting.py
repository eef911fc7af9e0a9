"""Lets verification see, and answer, the calls of the ops that choose among boxes."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

INTERCEPTOR: ContextVar[Callable[[Callable[..., Any], tuple[Any, ...]], Any] | None] = ContextVar(
    "interceptor", default=None
)
"""Called in the op's place, with its function and its arguments."""


def intercepted(function: F) -> F:
    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        interceptor = INTERCEPTOR.get()
        return interceptor(function, arguments) if interceptor else function(*arguments)

    return cast(F, call)
