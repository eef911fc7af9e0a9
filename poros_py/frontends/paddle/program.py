"""A Paddle program, as plain data."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from poros_py.frontends.source import DeclaredInput

OMITTED = 0
"""The id of an optional operand that is left out."""


@dataclass(frozen=True)
class Op:
    name: str
    """In full, such as `pd_op.conv2d` or `builtin.combine`."""
    operands: tuple[int, ...]
    results: tuple[int, ...]
    """Where an op works in place, its result has the id of the operand that it overwrites."""
    attributes: dict[str, Any]
    blocks: tuple["Block", ...]
    layer: str
    position: int

    @cached_property
    def reads(self) -> tuple[int, ...]:
        return (*self.operands, *self.captures)

    @cached_property
    def captures(self) -> tuple[int, ...]:
        """The outer values that the op's blocks use."""
        return tuple(sorted({value for block in self.blocks for value in block.captures}))

    @cached_property
    def overwrites(self) -> tuple[int, ...]:
        """The outer values that the op's blocks change in place."""
        written = {
            value
            for block in self.blocks
            for op in block.ops
            for value in (*op.results, *op.overwrites)
        }
        return tuple(value for value in self.captures if value in written)


@dataclass(frozen=True)
class Block:
    arguments: tuple[int, ...]
    ops: tuple[Op, ...]
    results: tuple[int, ...]

    @cached_property
    def captures(self) -> frozenset[int]:
        """The values that the block uses and does not make."""
        local, outer = {OMITTED, *self.arguments}, set()
        for op in self.ops:
            outer |= set(op.reads) - local
            local.update(op.results)
        return frozenset(outer | (set(self.results) - local))

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Program:
    file: str
    """What to call the program in an error."""
    inputs: tuple[DeclaredInput, ...]
    parameters: dict[int, Parameter]
    body: Block
    """Its arguments are the inputs, and its results the outputs."""
    unused: tuple[str, ...] = ()
    """Names that are no `parameters`, and that the weights file may hold all the same."""

    @cached_property
    def read(self) -> frozenset[int]:
        """The values that any op reads or any block gives."""
        found = set(self.body.results)
        passed_on: list[tuple[int, int]] = []
        for op in self.body.walk():
            found.update(op.operands[:1] if op.name == "pd_op.assign_out_" else op.operands)
            for block in op.blocks:
                # A legacy loop sets a variable in place. It is needed only if its result is.
                own = zip(block.arguments, block.results[1:], op.results, strict=False)
                same = {argument: result for argument, given, result in own if argument == given}
                found.update(
                    value for value in block.results if block.results.count(value) > (value in same)
                )
                passed_on += same.items()
        for argument, result in passed_on:
            if result in found:
                found.add(argument)
        return frozenset(found)

    @cached_property
    def always_read(self) -> frozenset[int]:
        """The outputs, and the values that a plain op of their own block reads."""
        blocks = [self.body, *(block for op in self.body.walk() for block in op.blocks)]
        found = set(self.body.results)
        for block in blocks:
            own = {value for op in block.ops for value in op.results}
            found.update(*(own.intersection(op.operands) for op in block.ops if not op.blocks))
        return frozenset(found)
