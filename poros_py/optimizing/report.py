"""What `optimize` put in engines, what it left in PyTorch, and where calls have gone since."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from poros_py.report import Report, _as_text, _count, _seconds, _table


@dataclass(frozen=True)
class PartSummary:
    module: str
    """Its path, which is empty for the model itself."""
    type: str
    is_decoding_step: bool
    ranges: dict[str, tuple[int, int]]
    calls: int
    """Since `optimize` or `load` returned."""
    verified_calls: int
    max_error: float
    milliseconds: float | None
    pytorch_milliseconds: float | None
    report: Report


@dataclass(frozen=True)
class InPyTorch:
    module: str
    type: str
    reason: str


@dataclass(frozen=True)
class Miss:
    """Calls of a module that has parts, which none of them served."""

    module: str
    reason: str
    calls: int


@dataclass(frozen=True)
class OptimizeReport:
    """It prints as tables, and `to_dict()` gives it as data."""

    model: str
    parts: list[PartSummary]
    in_pytorch: list[InPyTorch]
    misses: list[Miss]
    run: str
    """How the result of the whole run compared."""
    weight_bytes: int
    """Of the copy's parameters, on their own device."""
    parked_bytes: int
    """Of those that wait on the host."""
    seconds: dict[str, float] = dataclasses.field(compare=False)

    @property
    def engine_calls(self) -> int:
        return sum(each.calls for each in self.parts)

    @property
    def pytorch_calls(self) -> int:
        return sum(each.calls for each in self.misses)

    def to_dict(self) -> dict[str, Any]:
        calls = {"engine_calls": self.engine_calls, "pytorch_calls": self.pytorch_calls}
        return dataclasses.asdict(self) | calls

    def __rich_console__(self, *_: Any) -> Iterator[RenderableType]:
        engines = [x for each in self.parts for x in each.report.engines]
        is_simulated = any(each.report.executor != "gpu" for each in self.parts)
        yield Text(
            f"{self.model}: {_count(len(self.parts), 'part')} in {_count(len(engines), 'engine')}"
            f"{', on the simulator (results are simulated)' * is_simulated}"
        )
        headers = ("Part", "Ranges", "Engines", "Precision", "Verified", "Time", "Calls")
        yield from _table(headers, list(map(_row, self.parts)))
        left = [(_named(each), each.reason) for each in self.in_pytorch]
        yield from _table(("Stays in PyTorch", "Reason"), left)
        ops = dict.fromkeys(
            (_named(each), x.op, x.reason) for each in self.parts for x in each.report.fallbacks
        )
        yield from _table(("Part", "Op in PyTorch", "Reason"), list(ops))
        misses = [(each.module or self.model, each.calls, each.reason) for each in self.misses]
        yield from _table(("Ran in PyTorch", "Calls", "Reason"), misses)
        yield Text(f"The whole run: {self.run}")
        yield Text(
            f"Weights: {sum(each.plan_bytes for each in engines) / 1e6:.1f} MB in plans, "
            f"{self.weight_bytes / 1e6:.1f} MB in PyTorch, "
            f"{self.parked_bytes / 1e6:.1f} MB more waiting on the host"
        )
        yield from _seconds(self.seconds)

    def __str__(self) -> str:
        return _as_text(self)


def _named(each: PartSummary | InPyTorch) -> str:
    return f"{each.module} ({each.type})" if each.module else each.type


def _row(part: PartSummary) -> tuple[Any, ...]:
    ranges = (f"{name} {low} to {high}" for name, (low, high) in part.ranges.items())
    is_timed = part.milliseconds is not None
    return (
        _named(part) + ", decoding step" * part.is_decoding_step,
        "\n".join(ranges) or "as seen",
        len(part.report.engines),
        part.report.precision or "as in the model",
        f"{_count(part.verified_calls, 'call')}, error {part.max_error:.1e}",
        f"{part.milliseconds:.3g} ms, from {part.pytorch_milliseconds:.3g}" if is_timed else "",
        part.calls,
    )
