"""The built-in converters by op: the registry fills the table, and `Tensor`'s methods read it."""

from collections.abc import Callable
from typing import Any

from poros_py.graph.torch_private import OpOverload

BUILT_IN: dict[OpOverload, Callable[..., Any]] = {}
