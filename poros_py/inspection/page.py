"""Inspections as one HTML page that needs no script and no network."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib.resources import files

from poros_py.inspection.divergence.records import VALUE_HEADERS, Values, without_folders
from poros_py.inspection.drawing import draw
from poros_py.inspection.layout import ranks_of
from poros_py.inspection.plot import plot
from poros_py.inspection.records import LEVELS, OUTPUT_HEADERS, Comparison, Lowering, Op

_TABS = {"values": "Values", **LEVELS}
_CLASSES = {
    "spelling": "spelling",
    "differs": "differs",
    "only in A": "only-a",
    "only in B": "only-b",
}
_PLACES = {"engine": "in an engine", "pytorch": "in PyTorch", "folded": "folded or dropped"}
_FILTER = '<label class="filter"><input type="checkbox" id="filter"> List only the faults</label>'
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def of_one(lowering: Lowering) -> str:
    panes = {}
    above: Sequence[Op] = ()
    for level, ops in lowering.levels.items():
        ids = [f"{level}-{position}" for position in range(len(ops))]
        picture = draw(ops, ranks_of([op.operands for op in ops]), ids, [""] * len(ops))
        rows = (
            f'<tr id="{id}"><td>{_cell(op)}</td><td>{_origin(op, above)}</td></tr>'
            for id, op in zip(ids, ops, strict=True)
        )
        count = str(sum(op.place != "boundary" for op in ops))
        panes[level], above = (count, _pane([picture], ("Op", "From"), rows)), ops
    header = f'<div class="cards">{_card(lowering)}</div><p>{escape(lowering.setting())}</p>'
    return _page(lowering.model, header, _legend(_PLACES), panes)


def of_two(comparison: Comparison, has_levels: bool = True) -> str:
    outputs = (
        f'<tr class="{"differs" if output.difference else ""}">'
        + "".join(f"<td>{escape(cell)}</td>" for cell in (str(index), *output.cells()))
        + "</tr>"
        for index, output in enumerate(comparison.outputs)
    )
    results = (
        f'<div class="card results"><h2 class="{"bad" if comparison.divergences else "good"}">'
        f"{comparison.verdict}</h2>{_table(OUTPUT_HEADERS, outputs)}</div>"
    )
    panes = {"values": (comparison.values.tally(), _values(comparison.values))}
    if not has_levels:
        return _page("poros diff", f'<div class="cards">{results}</div>', _FILTER, panes)
    a, b = comparison.a, comparison.b
    cards = f'<div class="cards">{_card(a, "A: ")}{_card(b, "B: ")}{results}</div>'
    statuses = {kind: status for status, kind in _CLASSES.items()}
    controls = _FILTER + _legend(
        statuses | {"pytorch": _PLACES["pytorch"], "folded": _PLACES["folded"]}
    )
    panes |= {level: (comparison.tally(level), _two_panes(comparison, level)) for level in LEVELS}
    header = f"{cards}<p>{escape(a.setting())}</p>"
    return _page(f"{a.model} against {b.model}", header, controls, panes)


def _values(values: Values) -> str:
    """The divergences, then the plot of the error, then the rows that it links to."""
    found = "".join(
        f'<section class="card"><h2 class="bad">{heading}</h2><dl>'
        + "".join(
            f"<dt>{label}</dt><dd>{'<br>'.join(map(escape, lines))}</dd>"
            for label, lines in divergence.entries()
        )
        + "</dl></section>"
        for heading, divergence in values.headed()
    )
    found = found or f'<h2 class="good">{escape(values.all_clear)}</h2>'
    notes = "".join(f"<p>{escape(note)}</p>" for note in values.notes)
    if not values.rows:
        return f'<div class="list">{found}{notes}</div>'
    keys = (
        '<figcaption>Relative error: <span class="own">of each op, from the same input</span>'
        '<span class="accumulated">accumulated</span>'
        '<span class="limit">what rounding accounts for</span></figcaption>'
    )
    rows = (
        f'<tr id="values-{number}" class="{row.status}">'
        + "".join(f"<td>{escape(x)}</td>" for x in (row.a, row.b, row.location, *row.errors()))
        + "</tr>"
        for number, row in enumerate(values.rows)
    )
    return (
        f'<div class="list"><figure>{keys}{plot(values)}</figure>{found}{notes}'
        f"{_table(VALUE_HEADERS, rows)}</div>"
    )


def _two_panes(comparison: Comparison, level: str) -> str:
    rows = comparison.rows[level]
    sides = [  # Each side's ops, and the row of each.
        (comparison.a.levels[level], [n for n, row in enumerate(rows) if row.a is not None]),
        (comparison.b.levels[level], [n for n, row in enumerate(rows) if row.b is not None]),
    ]
    # Ranking the rows, and not each model's ops, draws two ops that pair up at the same height.
    operands: list[set[int]] = [set() for _ in rows]
    for ops, row_of in sides:
        for op, row in zip(ops, row_of, strict=True):
            operands[row].update(row_of[each] for each in op.operands)
    ranks = ranks_of(operands)
    pictures = [
        f"<h3>{label}</h3>"
        + draw(
            ops,
            [ranks[row] for row in row_of],
            [f"{level}-{row}" for row in row_of],
            [_CLASSES.get(rows[row].mark, "same") for row in row_of],
        )
        for label, (ops, row_of) in zip("AB", sides, strict=True)
    ]
    lines = (
        f'<tr id="{level}-{number}" class="{_CLASSES.get(row.mark, "same")}">'
        + "".join(f"<td>{_cell(op, row.differing) + _origin(op) if op else ''}</td>" for op in ops)
        + "</tr>"
        for number, (row, *ops) in enumerate(comparison.pairs(level))
    )
    return _pane(pictures, ("A", "B"), lines)


def _page(title: str, header: str, controls: str, panes: Mapping[str, tuple[str, str]]) -> str:
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    tabs = "".join(
        f'<label class="tab"><input type="radio" name="level" id="show-{level}"'
        f"{' checked' * (level == next(iter(panes)))}>{_TABS[level]} <small>{note}</small></label>"
        for level, (note, _) in panes.items()
    )
    sections = "".join(f'<main id="{level}">{pane}</main>' for level, (_, pane) in panes.items())
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{style}</style></head>\n"
        f"<body><header>{header}</header><nav>{tabs}{controls}</nav>{sections}</body></html>\n"
    )


def _card(lowering: Lowering, label: str = "") -> str:
    lines = "".join(f"<p>{escape(line)}</p>" for line in lowering.summary())
    name = f"{label}{escape(lowering.model)} <small>{escape(lowering.framework)}</small>"
    return f'<div class="card"><h2>{name}</h2>{lines}</div>'


def _legend(meanings: Mapping[str, str]) -> str:
    keys = "".join(f'<span class="{kind}">{meaning}</span>' for kind, meaning in meanings.items())
    return f'<div class="legend">{keys}</div>'


def _pane(pictures: Iterable[str], headers: Sequence[str], rows: Iterable[str]) -> str:
    figures = "".join(f"<figure>{picture}</figure>" for picture in pictures)
    return f'<div class="graphs">{figures}</div><div class="list">{_table(headers, rows)}</div>'


def _table(headers: Sequence[str], rows: Iterable[str]) -> str:
    head = "".join(f"<th>{header}</th>" for header in headers)
    body = "\n".join(rows)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def _cell(op: Op, differing: tuple[str, ...] = ()) -> str:
    parameters = " ".join(
        f"<{tag}>{escape(name)}={escape(value)}</{tag}>"
        for name, value in op.shown(differing)
        for tag in ["mark" if name in differing else "code"]
    )
    remark = f'<div class="remark {op.place}">{escape(op.remark)}</div>' if op.remark else ""
    return (
        f'<b>{escape(op.name)}</b> <span class="type">{escape(op.result)}</span>'
        f"<div>{parameters}</div>{remark}"
    )


def _origin(op: Op, above: Sequence[Op] = ()) -> str:
    parent = escape(above[op.parent].name) if above and op.parent is not None else ""
    short = escape(without_folders(op.location))
    location = f'<div class="place" title="{escape(op.location)}">{short}</div>'
    return parent + location
