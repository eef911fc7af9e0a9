"""One call of one op."""

from dataclasses import dataclass
from typing import Any

import torch

from poros_py import Input
from poros_py.testing import ir_for

aten = torch.ops.aten


def tensor(*shape: int) -> Input:
    return Input(min=shape, max=shape)


@dataclass(frozen=True)
class Case:
    name: str
    op: Any
    arguments: tuple[Any, ...]
    max_error: float = 2e-6
    """The largest difference allowed, as a share of the largest magnitude."""

    @property
    def ir(self) -> str:
        return ir_for(self.op, *self.arguments)

    @property
    def inputs(self) -> tuple[Any, ...]:
        """Seeded normal values for a fixed shape, and the range itself for one that varies."""
        generator = torch.Generator().manual_seed(0)
        return tuple(
            torch.randn(each.max, generator=generator) if each.min == each.max else each
            for each in self.arguments
            if isinstance(each, Input)
        )
