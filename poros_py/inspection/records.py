"""What an inspection finds, as plain data."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar, cast

from poros_py.inspection.divergence.records import Divergence, Values

T = TypeVar("T")

LEVELS = {"source": "Source ops", "aten": "ATen ops", "layers": "TensorRT layers"}

Place = Literal["boundary", "engine", "pytorch", "host", "folded"]
Status = Literal["same", "follows", "differs", "only in A", "only in B"]
"""Of two ops that do the same, one "follows" if its result differs as its operands do."""


@dataclass
class Op:
    """A source op, an ATen op or a layer; or an input or output of the model."""

    name: str
    result: str
    operands: tuple[int, ...]
    """The positions, in the same level, of the ops whose results it takes."""
    place: Place
    location: str = ""
    note: str = ""
    """Why it runs in PyTorch."""
    parent: int | None = None
    """The position, in the level above, of the op that it stands for."""
    parameters: dict[str, str] = dataclasses.field(default_factory=dict)
    defaults: tuple[str, ...] = ()
    """The parameters that are at their default, and so are seldom worth showing."""

    def shown(self, also: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
        for name, value in self.parameters.items():
            if name not in self.defaults or name in also:
                yield name, value

    @property
    def remark(self) -> str:
        remarks = {"pytorch": f"in PyTorch: {self.note}", "folded": "folded or dropped"}
        return remarks.get(self.place, "")


@dataclass(frozen=True)
class Lowering:
    """One model at each of the `LEVELS`. An op comes after those whose results it takes."""

    model: str
    framework: str
    inputs: str
    precision: str
    executor: str
    engines: int
    graphs: int
    """How many graph variants the model has in its range. The one for the opt sizes is shown."""
    agreement: str
    """How the compiled model compares with its source."""
    levels: dict[str, list[Op]]

    def summary(self) -> list[str]:
        source, aten, layers = (self.levels[level] for level in LEVELS)
        counts = [
            count(sum(op.place != "boundary" for op in source), "source op"),
            count(sum(op.place != "boundary" for op in aten), "ATen op"),
            count(sum(op.place == "engine" for op in layers), "layer"),
            count(self.engines, "engine"),
            count(sum(op.place == "pytorch" for op in aten), "fallback"),
        ]
        lines = [", ".join(counts), self.agreement]
        if self.graphs > 1:
            lines.append(f"Of its {self.graphs} graphs, this is the one for the opt sizes")
        return lines

    def setting(self) -> str:
        note = "; fp32 adds layers that split each matmul in three"
        return (
            f"Inputs {self.inputs or 'none'}. "
            f"Layers are shown for {self.precision}{note if self.precision == 'tf32' else ''}."
        )

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclass(frozen=True)
class Row:
    """The positions of two ops that stand for each other, or of one that has no counterpart."""

    a: int | None
    b: int | None
    status: Status
    differing: tuple[str, ...] = ()
    """The parameters whose values differ."""
    in_value: bool = False
    """Whether a divergence is here. If not, what differs in the row is spelling alone."""

    @property
    def is_alike(self) -> bool:
        return self.status in ("same", "follows")

    @property
    def mark(self) -> str:
        """The status to show: "spelling" for a difference that changes no value."""
        if self.in_value:
            return "differs" if self.is_alike else self.status
        return "same" if self.is_alike else "spelling"


@dataclass(frozen=True)
class OutputPair:
    a: str
    b: str
    difference: str | None
    """How B's departs from A's beyond rounding, if it does."""
    max_error: float | None
    """The largest difference, as a share of A's largest magnitude."""
    relative_l2: float | None

    def cells(self) -> tuple[str, ...]:
        errors = ("" if e is None else f"{e:.1e}" for e in (self.max_error, self.relative_l2))
        return self.a, self.b, *errors, f"B {self.difference}" if self.difference else "match"


OUTPUT_HEADERS = ("Output", "A", "B", "Largest error", "Relative L2", "Verdict")


class _Deferred(Generic[T]):
    """A field that may be given as a function, which is called when the field is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: object, value: T | Callable[[], T]) -> None:
        vars(instance)[self._name] = value

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            raise AttributeError(self._name)  # So that the dataclass sees no default.
        if callable(held := vars(instance)[self._name]):
            held = vars(instance)[self._name] = held()
        return cast(T, held)


@dataclass(frozen=True)
class Comparison:
    """Two models compared. The engines behind `a`, `b` and `rows` are built when one is read."""

    a: _Deferred[Lowering] = _Deferred()
    b: _Deferred[Lowering] = _Deferred()
    rows: _Deferred[dict[str, list[Row]]] = _Deferred()
    outputs: list[OutputPair]  # type: ignore[misc]
    values: Values  # type: ignore[misc]

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}

    @property
    def divergences(self) -> list[Divergence]:
        """Every place where the two compute different values from the same input."""
        return self.values.divergences

    @property
    def first_divergence(self) -> Divergence | None:
        """Where the values first part; None if the two models agree."""
        return next(iter(self.divergences), None)

    @property
    def matches(self) -> bool:
        """Whether the two models give the same results on the same inputs."""
        return not any(output.difference for output in self.outputs)

    @property
    def verdict(self) -> str:
        if self.matches and self.divergences:
            return "The results are within tolerance on these inputs, but values inside differ."
        return f"The results {'match' if self.matches else 'differ'} on the same inputs."

    def pairs(self, level: str) -> Iterator[tuple[Row, Op | None, Op | None]]:
        ours, theirs = self.a.levels[level], self.b.levels[level]
        for row in self.rows[level]:
            a = None if row.a is None else ours[row.a]
            b = None if row.b is None else theirs[row.b]
            yield row, a, b

    def tally(self, level: str) -> str:
        rows = self.rows[level]
        in_value = sum(row.in_value for row in rows)
        spelling = sum(row.mark == "spelling" for row in rows)
        if not spelling:
            return f"{in_value} of {len(rows)} differ" if in_value else "all alike"
        what = "precision" if self.values.precision else "spelling"
        return f"{in_value or 'none'} of {len(rows)} differ in value, {spelling} in {what} alone"

    def to_dict(self) -> dict[str, Any]:
        return {**self.findings(), **dataclasses.asdict(self)}

    def findings(self) -> dict[str, Any]:
        """The part of `to_dict()` that needs no engine."""
        first = self.first_divergence
        return {
            "matches": self.matches,
            "first_divergence": first and dataclasses.asdict(first),
            "outputs": list(map(dataclasses.asdict, self.outputs)),
            "values": dataclasses.asdict(self.values),
        }


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
