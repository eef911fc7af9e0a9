"""Inspections as tables for a terminal."""

import io
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from poros_py.inspection.divergence.records import VALUE_HEADERS, Values, without_folders
from poros_py.inspection.records import LEVELS, OUTPUT_HEADERS, Comparison, Lowering, Op

T = TypeVar("T")

CONTEXT = 2
"""How many rows that are alike are kept at each end of a long run of them."""

MAX_DIVERGENCES = 10
MAX_SPELLINGS = 12
"""Past this many, the rows that differ in spelling alone are cut short too."""

_MARKS = {"spelling": "=", "differs": "~", "only in A": "-", "only in B": "+"}
_STYLES = {"spelling": "dim", "differs": "yellow", "only in A": "red", "only in B": "green"}


def as_text(renderable: RenderableType) -> str:
    text = io.StringIO()
    Console(file=text, width=160, force_jupyter=False, color_system=None).print(renderable)
    return text.getvalue().rstrip()


def of_one(lowering: Lowering) -> Iterator[RenderableType]:
    yield _heading(lowering)
    yield Text(lowering.setting())
    source, aten, layers = (lowering.levels[level] for level in LEVELS)
    aten_of, layers_of = _children(aten), _children(layers)
    table = _table(*LEVELS.values())
    for position, op in enumerate(source):
        if op.place == "boundary":
            continue
        first = _cell(op, located=True, remarked=not aten_of[position])
        for child in aten_of[position]:
            made = [_cell(layers[i]) for i in layers_of[child] if layers[i].place == "engine"]
            table.add_row(first, _cell(aten[child]), Text("\n").join(made))
            first = Text()
        if first:
            table.add_row(first)
        table.add_section()
    yield table


def of_two(comparison: Comparison) -> Iterator[RenderableType]:
    yield from of_values(comparison.values)
    yield from of_levels(comparison)
    yield from of_results(comparison)


def of_divergences(values: Values) -> Iterator[RenderableType]:
    headed = list(values.headed())
    for heading, divergence in headed[:MAX_DIVERGENCES]:
        yield Text(heading, "bold red")
        grid = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 1))
        for label, lines in divergence.entries():
            grid.add_row(Text(f"  {label}:"), Text("\n".join(lines)))
        yield grid
    if len(headed) > MAX_DIVERGENCES:
        yield Text(f"The page and the JSON have {len(headed) - MAX_DIVERGENCES} more.")
    if not headed:
        yield Text(values.all_clear, "bold green")
    yield from map(Text, values.notes)


def of_values(values: Values) -> Iterator[RenderableType]:
    yield from of_divergences(values)
    if not values.rows:
        return
    yield Text(f"\nValues: {values.tally()}", "bold")
    table = Table(
        Column(width=1), *(Column(x, overflow="fold") for x in VALUE_HEADERS), box=box.SQUARE
    )
    worst = sorted(values.rows, key=lambda row: -(row.error or 0))[: 5 * bool(values.precision)]
    for row in _cut(values.rows, lambda row: row.status != "differs" and row not in worst):
        if isinstance(row, int):
            table.add_row("", f"... {row} more that agree", style="dim")
        else:
            cells = map(Text, (row.a, row.b, row.location, *row.errors()))
            table.add_row(_MARKS.get(row.status), *cells, style=_STYLES.get(row.status))
    yield table


def of_levels(comparison: Comparison) -> Iterator[RenderableType]:
    yield _heading(comparison.a, "\nA: ")
    yield _heading(comparison.b, "B: ")
    yield Text(comparison.a.setting())
    for level, title in LEVELS.items():
        yield Text(f"\n{title}: {comparison.tally(level)}", "bold")
        yield _side_by_side(comparison, level)


def of_results(comparison: Comparison) -> Iterator[RenderableType]:
    outputs = Table(*(Column(header, overflow="fold") for header in OUTPUT_HEADERS), box=box.SQUARE)
    for index, output in enumerate(comparison.outputs):
        outputs.add_row(*map(Text, (str(index), *output.cells())))
    precision = comparison.values.precision
    whose = f"the model and its {precision} graph" if precision else "the source models"
    yield Text(f"\nResults of {whose}", "bold")
    yield outputs
    yield Text(comparison.verdict, "bold red" if comparison.divergences else "bold green")


def _side_by_side(comparison: Comparison, level: str) -> Table:
    table = _table("A", "B")
    table.columns.insert(0, Column(width=1))
    dull = ["same"]
    if sum(row.mark == "spelling" for row in comparison.rows[level]) > MAX_SPELLINGS:
        dull.append("spelling")
    for each in _cut(comparison.pairs(level), lambda each: each[0].mark in dull):
        if isinstance(each, int):
            table.add_row("", f"... {each} more alike", "...", style="dim")
            continue
        row, *ops = each
        # Of two ops that pair up, only what tells them apart is shown.
        alike = bool(ops[0] and ops[1] and ops[0].name == ops[1].name)
        alike &= bool(row.differing) or not row.in_value
        alike |= level == "source" and not row.in_value
        cells = (_cell(op, row.differing, alike, level == "source") if op else Text() for op in ops)
        table.add_row(_MARKS.get(row.mark), *cells, style=_STYLES.get(row.mark))
    return table


def _cut(rows: Iterable[T], is_dull: Callable[[T], bool]) -> Iterator[T | int]:
    """The rows, with the middle of each long run of dull ones replaced by its length."""
    for are_dull, grouped in itertools.groupby(rows, is_dull):
        run = list(grouped)
        if are_dull and len(run) > 3 * CONTEXT:
            yield from run[:CONTEXT]
            yield len(run) - 2 * CONTEXT
            yield from run[-CONTEXT:]
        else:
            yield from run


def _heading(lowering: Lowering, label: str = "") -> Text:
    lines = "".join(f"\n  {line}" for line in lowering.summary())
    return Text.assemble((f"{label}{lowering.model} ({lowering.framework})", "bold"), lines)


def _table(*headers: str) -> Table:
    columns = (Column(header, overflow="fold", ratio=1) for header in headers)
    return Table(*columns, box=box.SQUARE, expand=True)


def _children(ops: Sequence[Op]) -> dict[int | None, list[int]]:
    children = defaultdict(list)
    for position, op in enumerate(ops):
        children[op.parent].append(position)
    return children


def _cell(
    op: Op,
    differing: tuple[str, ...] = (),
    only_those: bool = False,
    located: bool = False,
    remarked: bool = True,
) -> Text:
    cell = Text.assemble((op.name, "bold"), f" {op.result}")
    for name, value in op.shown(differing):
        if name in differing or not only_those:
            cell.append(f"\n  {name}={value}", "bold" if name in differing else "dim")
    if located and op.location:
        cell.append(f"\n  {without_folders(op.location)}", "dim")
    if remarked and op.remark:
        cell.append(f"\n  {op.remark}", "magenta" if op.place == "pytorch" else "dim")
    return cell
