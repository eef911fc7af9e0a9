"""A TorchScript graph as the interpreter runs it: steps that read and write numbered slots."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

IF = "prim::If"
LOOP = "prim::Loop"


@dataclass(frozen=True)
class Step:
    kind: str
    location: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    run: Callable[..., Sequence[Any]] = lambda *values: values
    """Gives one value for each output. Branches and loops have blocks instead."""
    blocks: tuple["Block", ...] = ()
    writes: tuple[int, ...] = ()
    """The positions of the inputs that the step changes."""
    attribute: str | None = None
    """The one that the step gets or sets."""
    breaks: bool = False
    """Whether a loop may stop before its count is reached."""


@dataclass(frozen=True)
class Block:
    inputs: tuple[int, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    def walk(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for block in step.blocks:
                yield from block.walk()

    def free_slots(self) -> set[int]:
        """What the block uses of the code around it."""
        used, made = set(self.outputs), set(self.inputs)
        for step in self.steps:
            used.update(step.inputs, *(block.free_slots() for block in step.blocks))
            made.update(step.outputs)
        return used - made

    def attributes(self) -> frozenset[str]:
        return frozenset(step.attribute for step in self.walk() if step.attribute)


@dataclass(frozen=True)
class Program:
    body: Block
    constants: dict[int, Any] = field(default_factory=dict)
    """By slot, those that hold tensors or objects: the module has to own them."""
