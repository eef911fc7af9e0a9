"""Holds PyTorch's process-wide settings at other values, for any number of threads at once."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


class Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    value: Any


def attribute(owner: Any, name: str, value: Any) -> Setting:
    """An attribute of the owner itself. One that it inherits or lacks is deleted afterwards."""

    def write(new: Any) -> None:
        if new is None:
            delattr(owner, name)
        else:
            setattr(owner, name, new)

    return Setting(functools.partial(vars(owner).get, name), write, value)


class Switch:
    """Settings that are held together.

    The first thread in sets the values, and the last one out puts back what was there.
    """

    def __init__(self, *settings: Setting) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._holders = 0

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._before = [setting.read() for setting in self._settings]
                for setting in self._settings:
                    setting.write(setting.value)
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    for setting, before in zip(self._settings, self._before, strict=True):
                        setting.write(before)
