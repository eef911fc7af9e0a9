"""What the comparison of two models' values finds, as plain data."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

_FOLDERS = re.compile(r"^[^:]*/(?=[^/:]+:\d)")


def without_folders(location: str) -> str:
    return _FOLDERS.sub("", location)


@dataclass(frozen=True)
class Site:
    """An op of one model."""

    op: str
    """As the model's framework names it."""
    aten: str
    location: str
    """The source line or Paddle layer."""
    layer: str = ""
    """The module's path, or the nearest weight, which tells repeated blocks apart."""
    attributes: dict[str, str] = field(default_factory=dict)

    def lines(self) -> list[str]:
        listed = ", ".join(f"{name}={value}" for name, value in self.attributes.items())
        call = f"{self.op}({listed})" if listed else self.op
        where = [self.layer, self.location and f"at {self.location}"]
        lines = [call if self.aten in ("", self.op) else f"{call}, as {self.aten}"]
        return [*lines, ", ".join(filter(None, where))] if any(where) else lines


@dataclass(frozen=True, repr=False)
class Divergence:
    """A place where two models compute different values from the same input."""

    a: Site
    b: Site
    cause: str
    size: str
    """How far apart the values are, in words."""
    error: float | None
    """The relative L2 error; None where shapes, NaNs or infinities differ."""
    hint: str = ""

    def entries(self) -> list[tuple[str, list[str]]]:
        entries = [("A", self.a.lines()), ("B", self.b.lines()), ("Error", [self.size])]
        return [*entries, ("Cause", [self.cause]), *[("Hint", [self.hint])] * bool(self.hint)]

    def __repr__(self) -> str:
        return "\n".join(
            f"{'' if number else label + ':':7}{line}"
            for label, lines in self.entries()
            for number, line in enumerate(lines)
        )


@dataclass(frozen=True)
class ValueRow:
    """The ops that lead from earlier paired values to one more, on each side."""

    a: str
    b: str
    location: str
    """B's."""
    status: Literal["same", "spelling", "differs"]
    error: float | None
    """From the same input. None where shapes, NaNs or infinities differ."""
    accumulated: float | None
    """With each model left to itself."""

    def errors(self) -> list[str]:
        return ["no measure" if e is None else f"{e:.1e}" for e in (self.error, self.accumulated)]


VALUE_HEADERS = ("A", "B", "Where in B", "Own error", "Accumulated")


@dataclass(frozen=True)
class Values:
    """Two models compared op by op."""

    rows: list[ValueRow]
    divergences: list[Divergence]
    """In the order in which B runs."""
    tolerance: float
    """The error from the same input that rounding always accounts for."""
    notes: list[str] = field(default_factory=list)
    precision: str | None = None
    """That of B, where it is A in another precision."""

    def tally(self) -> str:
        counts = [sum(row.status == each for row in self.rows) for each in ("differs", "spelling")]
        text = f"{len(self.rows)} paired, {counts[0]} of them differing in value"
        return f"{text} and {counts[1]} in spelling alone" if counts[1] else text

    @property
    def all_clear(self) -> str:
        if self.precision:
            return f"No divergence: no op loses more accuracy than {self.precision} allows."
        return "No divergence: every paired value agrees." if self.rows else "No divergence."

    def headed(self) -> Iterator[tuple[str, Divergence]]:
        """Each divergence with a heading. One mistake in a repeated block is given once."""
        groups: dict[tuple[str, ...], list[Divergence]] = {}
        for each in self.divergences:
            groups.setdefault((each.a.op, each.b.op, each.b.location, each.cause), []).append(each)
        for number, (first, *others) in enumerate(groups.values(), 1):
            heading = "First divergence" if number == 1 else f"Divergence {number}"
            yield f"{heading} (and {len(others)} more like it)" if others else heading, first
