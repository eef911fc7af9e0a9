"""Plots the error along the model as SVG."""

import itertools
import math
from collections.abc import Callable, Iterator
from html import escape

from poros_py.inspection.divergence.records import ValueRow, Values

WIDTH, HEIGHT = 1100, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 16, 14, 34
_BAND = 18
"""The room above the scale for what has no finite error, and below it for no error at all."""
_MAX_TICKS = 8
_LOWEST = 1e-10


def plot(values: Values) -> str:
    """The plot, in which each point links to its row of the table of values."""
    errors = [e for row in values.rows for e in (row.error, row.accumulated) if e]
    errors = [max(each, _LOWEST) for each in (*errors, values.tolerance)]
    low, high = math.floor(math.log10(min(errors))) - 1, math.ceil(math.log10(max(errors)))
    floor = HEIGHT - _BOTTOM

    def x_of(position: int) -> float:
        return _LEFT + (WIDTH - _LEFT - _RIGHT) * (position + 0.5) / len(values.rows)

    def y_of(error: float | None) -> float:
        if error is None:
            return _TOP
        if error < 10**low:
            return floor
        share = (math.log10(error) - low) / (high - low)
        return floor - _BAND - share * (floor - _TOP - 2 * _BAND)

    powers = range(high, low - 1, -math.ceil((high - low + 1) / _MAX_TICKS))
    ticks = {f"1e{power}": y_of(10.0**power) for power in powers} | {"about 0": floor}
    if any(None in (row.error, row.accumulated) for row in values.rows):
        ticks["shape, NaN"] = _TOP
    parts = [
        f'<line class="grid" x1="{_LEFT}" x2="{WIDTH - _RIGHT}" y1="{y:.0f}" y2="{y:.0f}"/>'
        f'<text class="tick" x="{_LEFT - 6}" y="{y + 4:.0f}">{label}</text>'
        for label, y in ticks.items()
    ]
    limit = f"{y_of(max(values.tolerance, _LOWEST)):.0f}"
    line = " ".join(
        f"{x_of(n):.1f},{y_of(row.accumulated):.1f}" for n, row in enumerate(values.rows)
    )
    parts += [
        f'<line class="limit" x1="{_LEFT}" x2="{WIDTH - _RIGHT}" y1="{limit}" y2="{limit}"/>',
        f'<polyline points="{line}"/>',
        *_points(values.rows, x_of, y_of),
        f'<text class="axis" x="{(WIDTH + _LEFT) // 2}" y="{HEIGHT - 6}">'
        f"{len(values.rows)} paired values, from the model's input to its output</text>",
    ]
    return (
        f'<svg class="plot" viewBox="0 0 {WIDTH} {HEIGHT}" role="img" '
        f'aria-label="The relative error along the model">{"".join(parts)}</svg>'
    )


def _points(
    rows: list[ValueRow], x_of: Callable[[int], float], y_of: Callable[[float | None], float]
) -> Iterator[str]:
    """A circle for each row. Those that differ come last, and so on top."""
    for n, row in sorted(zip(itertools.count(), rows), key=lambda x: x[1].status == "differs"):
        own, accumulated = row.errors()
        tip = f"A: {row.a}\nB: {row.b}\n{row.location}\nOwn {own}, accumulated {accumulated}"
        is_fault = row.status == "differs"
        yield (
            f'<a href="#values-{n}"><circle class="{"fault" if is_fault else "fine"}" '
            f'cx="{x_of(n):.1f}" cy="{y_of(row.error):.1f}" r="{6 if is_fault else 2.5}">'
            f"<title>{escape(tip)}</title></circle></a>"
        )
