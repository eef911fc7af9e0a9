import dataclasses
import itertools
from html.parser import HTMLParser

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import poros_py as poros
from poros_py.inspection.layout import BOX_WIDTH, lay_out, ranks_of

MARKUP = '</title></svg><u>&amp; "it\'s" [/bold]'
KINDS = ("fine", "fault")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]


@pytest.fixture(scope="module")
def diff():
    return poros.diff(lambda x: x.sin() + x, lambda x: x.sin().abs() + x * 2, (torch.ones(3),))


@pytest.fixture(params=["inspect", "diff"])
def pick(request):
    return lambda diff: diff if request.param == "diff" else diff.b


def with_markup(lowering):
    texts = dict.fromkeys(("name", "result", "location", "note"), MARKUP)
    levels = {
        level: [
            dataclasses.replace(op, place="pytorch", parameters={MARKUP: MARKUP}, **texts)
            for op in ops
        ]
        for level, ops in lowering.levels.items()
    }
    texts = dict.fromkeys(("model", "framework", "inputs", "agreement"), MARKUP)
    return dataclasses.replace(lowering, levels=levels, **texts)


def test_every_text_of_a_model_stays_text(diff, pick):
    output = dataclasses.replace(diff.outputs[0], a=MARKUP, b=MARKUP, difference=MARKUP)
    marked = dataclasses.replace(
        diff, a=with_markup(diff.a), b=with_markup(diff.b), outputs=[output]
    )
    html = pick(marked).to_html()
    assert "<u>" not in html and '"it\'s"' not in html
    assert MARKUP in Page(html).text and MARKUP in Page(html).values("title")
    assert MARKUP in str(pick(marked))


def test_every_text_of_a_divergence_stays_text(diff):
    found, row = diff.first_divergence, diff.values.rows[0]
    site = type(found.a)(MARKUP, MARKUP, MARKUP, MARKUP, {MARKUP: MARKUP})
    values = dataclasses.replace(
        diff.values,
        rows=[dataclasses.replace(row, a=MARKUP, b=MARKUP, location=MARKUP, error=None)],
        divergences=[type(found)(site, site, MARKUP, MARKUP, None, MARKUP)],
        notes=[MARKUP],
    )
    marked = dataclasses.replace(diff, values=values)
    assert "<u>" not in marked.to_html() and Page(marked.to_html()).text.count(MARKUP) == 20
    assert f"Cause: {MARKUP}" in str(marked)


def test_the_plot_has_a_point_for_each_value_and_larger_errors_higher(diff):
    points = [attributes for tag, attributes in Page(diff.to_html()).tags if tag == "circle"]
    points.sort(key=lambda point: float(point["cx"]))
    for point, row in zip(points, diff.values.rows, strict=True):
        assert (point["class"] == "fault") == (row.status == "differs")
    heights = {kind: [-float(x["cy"]) for x in points if x["class"] == kind] for kind in KINDS}
    assert min(heights["fault"]) > max(heights["fine"])


def test_escape_codes_in_a_name_do_not_reach_the_terminal():
    def model(x):
        return x.sin()

    model.__name__ = "red\x1b[31m"
    assert str(poros.inspect(model, (torch.ones(1),))).startswith("red [31m")


def test_a_page_needs_nothing_outside_itself(diff, pick):
    html = pick(diff).to_html()
    page = Page(html)
    assert not {tag for tag, _ in page.tags} & {"script", "link", "img", "iframe"}
    assert not page.values("src") and "url(" not in html and "@import" not in html
    ids = page.values("id")
    assert len(set(ids)) == len(ids)
    assert set(page.values("href")) <= {f"#{id}" for id in ids}


def test_every_op_of_both_models_is_drawn(diff):
    boxes = [tag for tag, _ in Page(diff.to_html()).tags if tag == "rect"]
    assert len(boxes) == sum(len(ops) for side in (diff.a, diff.b) for ops in side.levels.values())


@given(st.lists(st.lists(st.integers(0, 30), max_size=3), max_size=25))
def test_boxes_never_overlap_and_every_edge_runs_down_past_them(picks):
    operands = [sorted({each % n for each in taken}) if n else [] for n, taken in enumerate(picks)]
    layout = lay_out(operands, ranks_of(operands))
    for (x, rank), (other, other_rank) in itertools.combinations(layout.boxes, 2):
        assert rank != other_rank or abs(x - other) >= BOX_WIDTH
    lanes = {end: start for start, end, at_box in layout.edges if not at_box}
    for x, rank in lanes:
        assert all(abs(x - box) > BOX_WIDTH / 2 for box, at in layout.boxes if at == rank)

    def origin(point):
        return origin(lanes[point]) if point in lanes else point

    drawn = {(origin(start), end) for start, end, at_box in layout.edges if at_box}
    boxes = layout.boxes
    assert drawn == {(boxes[each], boxes[n]) for n, taken in enumerate(operands) for each in taken}
