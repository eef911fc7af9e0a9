"""Keeps the user's model as it was, although tracing and verifying run its code."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch


@contextlib.contextmanager
def preserved(model: torch.nn.Module, written: Iterable[torch.Tensor] = ()) -> Iterator[None]:
    """Puts back every module's attributes, and the values of the `written` tensors."""
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    containers = [
        (value, copy.copy(value))
        for _, before in attributes
        for value in before.values()
        if isinstance(value, list | dict)
    ]
    values = [(tensor, tensor.detach().clone()) for tensor in written]
    try:
        yield
    finally:
        for container, contents in [*attributes, *containers]:
            if isinstance(container, list):
                container[:] = contents
            elif _differs(container, contents):
                container.clear()
                container.update(contents)
        for tensor, value in values:
            tensor.detach().copy_(value)


def _differs(now: Any, before: Any) -> bool:
    return now.keys() != before.keys() or any(now[key] is not before[key] for key in now)
