"""Inspections as tables for a terminal."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from poros_py.inspection.records import LEVELS, OUTPUT_HEADERS, Comparison, Lowering, Op

CONTEXT = 2
"""How many rows that are alike are kept at each end of a long run of them."""

_MARKS = {"differs": "~", "only in A": "-", "only in B": "+"}
_STYLES = {"differs": "yellow", "only in A": "red", "only in B": "green"}
_FOLDERS = re.compile(r"^[^:]*/(?=[^/:]+:\d)")


def short_location(op: Op) -> str:
    return _FOLDERS.sub("", op.location)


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
    yield _heading(comparison.a, "A: ")
    yield _heading(comparison.b, "B: ")
    yield Text(comparison.a.setting())
    for level, title in LEVELS.items():
        yield Text(f"\n{title}: {comparison.tally(level)}", "bold")
        yield _side_by_side(comparison, level)
    outputs = Table(*(Column(header, overflow="fold") for header in OUTPUT_HEADERS), box=box.SQUARE)
    for index, output in enumerate(comparison.outputs):
        outputs.add_row(*map(Text, (str(index), *output.cells())))
    yield Text("\nResults of the source models", "bold")
    yield outputs
    yield Text(comparison.verdict, "bold green" if comparison.matches else "bold red")


def _side_by_side(comparison: Comparison, level: str) -> Table:
    table = _table("A", "B")
    table.columns.insert(0, Column(width=1))
    for is_same, grouped in itertools.groupby(
        comparison.pairs(level), lambda each: each[0].is_alike
    ):
        run = list(grouped)
        skipped = range(CONTEXT, len(run) - CONTEXT) if is_same and len(run) > 3 * CONTEXT else ()
        for index, (row, *ops) in enumerate(run):
            if index not in skipped:
                # Of two ops that pair up, only what tells them apart is shown.
                alike = ops[0] and ops[1] and ops[0].name == ops[1].name
                cells = (
                    _cell(op, row.differing, bool(alike), level == "source") if op else Text()
                    for op in ops
                )
                table.add_row(_MARKS.get(row.status), *cells, style=_STYLES.get(row.status))
            elif index == CONTEXT:
                table.add_row("", f"... {len(skipped)} more alike", "...", style="dim")
    return table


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
        cell.append(f"\n  {short_location(op)}", "dim")
    if remarked and op.remark:
        cell.append(f"\n  {op.remark}", "magenta" if op.place == "pytorch" else "dim")
    return cell
