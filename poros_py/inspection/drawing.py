"""Draws one level of one model as SVG."""

from collections.abc import Sequence
from html import escape

from poros_py.inspection.layout import BOX_HEIGHT, BOX_WIDTH, GAP, RANK_HEIGHT, lay_out
from poros_py.inspection.records import Op

MAX_NAME, MAX_RESULT = 22, 26
_TOP = GAP


def draw(ops: Sequence[Op], ranks: Sequence[int], rows: Sequence[str], kinds: Sequence[str]) -> str:
    """The graph as SVG. Each box links to its id in `rows`, and has its class in `kinds`."""
    layout = lay_out([op.operands for op in ops], ranks)
    reach = [x + side * BOX_WIDTH / 2 for x, _ in layout.boxes for side in (-1, 1)]
    reach += [end[0] for _, end, _ in layout.edges]
    left, right = min(reach, default=0) - GAP, max(reach, default=0) + GAP
    width, height = round(right - left), (max(ranks, default=0) + 1) * RANK_HEIGHT + _TOP
    parts = []
    for (x, rank), (end, _), at_box in layout.edges:
        start, stop = _top(rank) + BOX_HEIGHT, _top(rank + 1)
        middle = (start + stop) // 2
        onward = "m-3-5l3 5l3-5" if at_box else f"v{BOX_HEIGHT}"
        parts.append(
            f"M{x:.0f} {start}C{x:.0f} {middle} {end:.0f} {middle - 4} {end:.0f} {stop}{onward}"
        )
    boxes = (
        _box(op, x, rank, row, kind)
        for op, (x, rank), row, kind in zip(ops, layout.boxes, rows, kinds, strict=True)
    )
    return (
        f'<svg width="{width}" height="{height}" viewBox="{left:.0f} 0 {width} {height}">'
        f'<path d="{"".join(parts)}"/>{"".join(boxes)}</svg>'
    )


def _top(rank: int) -> int:
    return _TOP + rank * RANK_HEIGHT


def _box(op: Op, x: float, rank: int, row: str, kind: str) -> str:
    lines = (f"{op.name} {op.result}", *map("=".join, op.shown()), op.location, op.remark)
    tip = escape("\n".join(filter(None, lines)))
    name = escape(_cut(op.name.removesuffix(".default"), MAX_NAME))
    result = escape(_cut(op.result.replace(", ", ","), MAX_RESULT))
    return (
        f'<a href="#{row}" class="{op.place} {kind}">'
        f'<g transform="translate({x:.0f} {_top(rank)})"><title>{tip}</title>'
        f'<rect x="{-BOX_WIDTH // 2}" width="{BOX_WIDTH}" height="{BOX_HEIGHT}" rx="6"/>'
        f'<text y="15">{name}</text><text y="29" class="type">{result}</text></g></a>'
    )


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}\N{HORIZONTAL ELLIPSIS}"
