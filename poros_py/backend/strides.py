"""Gives results the strides that Dynamo saw, since the code after a graph break relies on them."""

from collections.abc import Sequence
from typing import Any

import torch

from poros_py.graph.symbols import evaluate


class Strides:
    """The strides of a graph's results.

    `inputs` and `results` are the example values of a Dynamo graph.
    """

    def __init__(self, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        self._strides = [
            list(map(_expression, x.stride())) if isinstance(x, torch.Tensor) else None
            for x in results
        ]
        # Dynamo passes each size or stride that varies as an argument of its own.
        self._positions = {
            x.node.expr: position
            for position, x in enumerate(inputs)
            if isinstance(x, torch.SymInt) and x.node.expr.is_Symbol
        }
        for index, strides in enumerate(self._strides):
            symbols = {s for each in strides or () for s in getattr(each, "free_symbols", ())}
            if not symbols <= self._positions.keys():
                self._strides[index] = None  # It depends on values, so PyTorch has made it.

    def apply(self, results: Sequence[Any], args: Sequence[Any]) -> tuple[Any, ...]:
        sizes = {symbol: args[position] for symbol, position in self._positions.items()}
        return tuple(
            x if strides is None else _with_strides(x, tuple(_value(s, sizes) for s in strides))
            for x, strides in zip(results, self._strides, strict=True)
        )


def _expression(stride: int | torch.SymInt) -> Any:
    return stride.node.expr if isinstance(stride, torch.SymInt) else stride


def _value(stride: Any, sizes: Any) -> int:
    return stride if isinstance(stride, int) else int(evaluate(stride, sizes))


def _with_strides(x: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    if x.stride() == strides:
        return x
    if all(size < 2 or a == b for size, a, b in zip(x.shape, x.stride(), strides, strict=True)):
        return x.as_strided(x.shape, strides).detach()
    result = x.new_empty_strided(x.shape, strides)
    once = tuple(slice(None if stride else 1) for stride in strides)  # An expanded axis.
    result[once] = x[once]
    return result
