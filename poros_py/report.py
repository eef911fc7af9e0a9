"""What a compilation made, what it left to PyTorch, and how well the result agrees."""

import dataclasses
import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from poros_py.conversions import Conversion, Refusal


@dataclass(frozen=True)
class EngineSummary:
    ops: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    layers: int
    plan_bytes: int
    pinned: tuple[str, ...] = ()
    """The sizes that have optimization profiles of their own."""
    padded: str | None = None
    """The size along which a call is padded up to a pinned one."""
    warm: tuple[str, ...] = ()
    """The sizes that have specialized kernels."""


@dataclass(frozen=True)
class Fallback:
    op: str
    reason: str
    source: str

    def __str__(self) -> str:
        return f"{self.op} at {self.source}: {self.reason}"


@dataclass(frozen=True)
class Agreement:
    """How far the result lies from the source's, at one shape, in its worst output."""

    inputs: str
    max_error: float
    """The largest difference, as a share of the largest magnitude."""
    relative_l2: float


@dataclass
class Report:
    """What a compilation made. It prints as tables, and `to_dict()` gives it as data."""

    model: str
    executor: str
    precision: str | None
    """The one that was asked for, or that "auto" chose."""
    engines: list[EngineSummary] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    kept_in_float32: list[Fallback] = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)
    """What the model asks of sizes within their ranges. Each call is checked."""
    agreement: list[Agreement] = field(default_factory=list)
    rewrites: list[str] = field(default_factory=list)
    cuts: list[Fallback] = field(default_factory=list)
    """The ops that start a new engine because TensorRT's builder stalled on a larger one."""
    conversions: list[Conversion] = field(default_factory=list)
    """Each op of the engines, with the converter and any decomposition that made it."""
    refusals: list[Refusal] = field(default_factory=list)
    """The ops that a user's converter declined or crashed on."""
    seconds: dict[str, float] = field(default_factory=dict, compare=False)
    """By stage: capture, lower, build, load, tune and verify."""
    precision_reason: str = ""
    """Why "auto" chose the precision, or why verification raised ops above the given one."""
    profile_notes: list[str] = field(default_factory=list)
    """Why there is no batch ladder, or no pinned profile."""

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __rich_console__(self, *_: Any) -> Iterator[RenderableType]:
        runs = "the GPU" if self.executor == "gpu" else "the simulator (results are simulated)"
        yield Text(
            f"{self.model}: {_count(len(self.engines), 'engine')}, "
            f"{_count(len(self.fallbacks), 'fallback')}, "
            f"precision {self.precision or 'as in the model'}, on {runs}"
        )
        if self.precision_reason:
            yield Text(self.precision_reason)
        yield from _table(
            ("Engine", "Inputs", "Outputs", "Ops", "Layers", "Plan"),
            [
                (number, _few(each.inputs), _few(each.outputs), len(each.ops), each.layers, size)
                for number, each in enumerate(self.engines)
                for size in [f"{each.plan_bytes / 1e6:.2f} MB"]
            ],
        )
        yield from _table(
            ("Engine", "Pinned profiles", "Pads calls along", "Warm shapes"),
            [
                (number, "\n".join(each.pinned), each.padded or "", len(each.warm))
                for number, each in enumerate(self.engines)
                if each.pinned or each.warm
            ],
        )
        yield from map(Text, self.profile_notes)
        yield from _table(("In engines", "Times", "Layers", "Made by"), _makers(self.conversions))
        refused = dict.fromkeys((x.converter, x.op, x.crashed, x.reason) for x in self.refusals)
        yield from _table(
            ("Your converter", "Op", "Why it was not used"),
            [(name, op, f"{'crashed: ' * crashed}{why}") for name, op, crashed, why in refused],
        )
        for title, ops in (
            ("In PyTorch", self.fallbacks),
            ("In float32", self.kept_in_float32),
            ("Starts a new engine", self.cuts),
        ):
            rows = [(each.op, n, each.reason, each.source) for each, n in Counter(ops).items()]
            yield from _table((title, "Times", "Reason", "Source"), rows)
        if self.rewrites:
            yield Text(f"Rewritten for speed: {', '.join(self.rewrites)}")
        yield from _table(("Checked on each call",), [(each,) for each in self.conditions])
        yield from _table(
            ("Compared with the source at", "Largest error", "Relative L2"),
            [(a.inputs, f"{a.max_error:.1e}", f"{a.relative_l2:.1e}") for a in self.agreement],
        )
        yield from _seconds(self.seconds)

    def __str__(self) -> str:
        return _as_text(self)


def _seconds(by_stage: dict[str, float]) -> Iterator[Text]:
    if by_stage:
        stages = (f"{stage} {seconds:.1f}" for stage, seconds in by_stage.items())
        yield Text(f"Seconds: {', '.join(stages)}")


def _as_text(report: RenderableType) -> str:
    text = io.StringIO()
    Console(file=text, width=140, force_jupyter=False, color_system=None).print(report)
    return text.getvalue().rstrip()


def _makers(conversions: list[Conversion]) -> list[tuple[str, int, int, str]]:
    """A row for each op and each way in which it was made."""
    layers: dict[tuple[str, str], list[int]] = {}
    for each in conversions:
        maker = each.converter.replace("poros_py.converters.", "built-in ")
        if each.stands_for:
            maker += f", for {each.stands_for} by {each.decomposition}"
        layers.setdefault((each.op, maker), []).append(each.layers)
    return [(op, len(counts), sum(counts), maker) for (op, maker), counts in layers.items()]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _few(types: tuple[str, ...]) -> str:
    return "\n".join([*types[:4], f"and {len(types) - 4} more"] if len(types) > 5 else types)


def _table(headers: tuple[str, ...], rows: list[Any]) -> Iterator[Table]:
    if rows:
        table = Table(*(Column(header, overflow="fold") for header in headers))
        for row in rows:
            table.add_row(*(Text(str(cell)) for cell in row))  # Source lines are not markup.
        yield table
