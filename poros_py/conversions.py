"""What the converters did in a compilation, as plain data for the report."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Conversion:
    """One op of an engine, and what made it."""

    op: str
    converter: str
    """Its qualified name."""
    defined_at: str
    """Its file and line."""
    layers: int
    source: str
    """The model's line."""
    stands_for: str = ""
    """The model's op, if this one comes from a decomposition or a rewrite of that."""
    decomposition: str = ""
    """The name of that decomposition or rewrite, then those of any within it."""


@dataclass(frozen=True)
class Refusal:
    """An op that a user's converter did not convert. A decomposition or PyTorch took it instead."""

    op: str
    converter: str
    defined_at: str
    reason: str
    source: str
    crashed: bool
    """Whether the converter has a bug: it raised, or returned what the op does not."""

    def __str__(self) -> str:
        verb = "crashed on" if self.crashed else "did not convert"
        return (
            f"{self.converter} ({self.defined_at}) {verb} {self.op} at {self.source}: {self.reason}"
        )
