"""Python loops as Paddle saves them: tensor arrays, and variables that a loop sets first."""

from dataclasses import replace

from graphs.paddle.samples import Catalogue, dynamic_input, normal, weight
from poros_py.testing.paddle import PaddleCase, record

CASES = Catalogue("lists")
# Paddle 3.3.1 can crash on a list after a loop, in a process that has built many other programs.
_RECORDER = "graphs.paddle.lists"
ROWS = dynamic_input((2, 3, 5), 4)


def converted(function):
    """The function as `paddle.jit.save` sees it, with its control flow turned into ops."""

    def build(paddle, *inputs):
        with paddle.base.dygraph.base.to_static_mode_guard(True):
            return paddle.jit.dy2static.program_translator.convert_to_static(function)(
                paddle, *inputs
            )

    return build


def collected(paddle, x):
    w, steps = weight(paddle, 4, 4), []
    for i in range(paddle.shape(x)[0]):
        steps.append(paddle.tanh(x[i] @ w))
    stacked = paddle.stack(steps)
    across = paddle.stack(steps, 1)
    rest = paddle.stack(steps[1:])
    return {
        "stacked": stacked,
        "stacked last": across,
        "joined": paddle.concat(steps),
        "first": steps[0],
        "last": steps[-1],
        "the rest": rest,
    }


def unrolled(paddle, x):
    steps = [x[0]]
    for i in range(paddle.shape(x)[0]):
        steps.append(steps[-1] * x[i])
    steps.pop(1)
    return {"stacked": paddle.stack(steps, 1), "some": paddle.concat(steps[:2])}


def ragged(paddle, x):
    """The lengths depend on the data, and some rows give nothing at all."""
    parts, wide = [x[0]], []
    for i in range(paddle.shape(x)[0]):
        part = paddle.masked_select(x[i], x[i] > 0.3)
        wide.append(paddle.stack([part, part * 2]))
        if x[i].sum() > 0:
            parts.append(part)
    return {
        "joined": paddle.concat(parts),
        "last": parts[-1],
        "along the second axis": paddle.concat(wide, 1),
        "the rest": paddle.concat(wide[1:], 1),
    }


def rewritten(paddle, x):
    steps = []
    for i in range(paddle.shape(x)[0]):
        steps.append(x[i])
    for i in range(paddle.shape(x)[0] - 1):
        steps[i + 1] = steps[i] * 0.5 + steps[i + 1]
    last = steps.pop()
    return {"last": last, "the others": paddle.stack(steps)}


def one_image_at_a_time(paddle, x):
    """The loops of PaddleDetection's R-CNN post-processing."""
    counts = (x > 0.5).astype("int32").sum(1).astype("int32")
    found = paddle.masked_select(x, x > 0.5).reshape([-1, 1])
    parts, sizes, start = [], [], 0
    for i in range(paddle.shape(x)[0]):
        if counts[i] == 0:
            part, size = paddle.ones([1, 1]), paddle.ones([1], "int32")
        else:
            part, size = found[start : start + counts[i], :], counts[i : i + 1]
            start += counts[i]
        parts.append(part)
        sizes.append(size)
    sizes, scales = paddle.concat(sizes), []
    for i in range(paddle.shape(sizes)[0]):
        scales.append(paddle.expand(x[i : i + 1, :], [sizes[i], 4]))
    return {"rows": paddle.concat(parts) * paddle.concat(scales), "sizes": sizes}


def row_by_row(paddle, x):
    """A slice `i : i + 1` must broadcast, and take a write."""
    y = paddle.zeros_like(x)
    for i in range(paddle.shape(x)[0]):
        y[i : i + 1] = (x[i : i + 1] * x).sum(0, keepdim=True)
    return y


def first_set_in_a_loop(paddle, x):
    while x.abs().max() < 20:
        doubled = x * 2
        x = doubled + 1
    return doubled


def first_set_in_nested_loops(paddle, x):
    for i in range(paddle.shape(x)[0]):
        row = x[i]
        while row.abs().max() < 20:
            half = row
            row = row * 2
    return {"half": half, "row": row}


def decoder(paddle, x):
    """Stops on its own output, as the heads of table and attention recognisers do."""
    cell, classify = paddle.nn.GRUCell(5, 5), weight(paddle, 5, 5)
    hidden, chosen, scores = x, paddle.zeros([paddle.shape(x)[0]], "int64"), []
    for i in range(paddle.full([], 6, "int32")):
        hidden = cell(paddle.nn.functional.one_hot(chosen, 5), hidden)[0]
        scores.append(hidden @ classify)
        chosen = scores[-1].argmax(1)
        if i > 1 and (chosen == 0).all():
            break
    return paddle.nn.functional.softmax(paddle.stack(scores, 1))


def asserting(paddle, x):
    """Saving drops an assert that is in no loop or branch."""
    if x.max() < 100:
        assert x.sum() > 0
        x = x * 2
    return x


# Paddle converts a function from its source, decorators included, so these have none.
for _function, _input in {
    collected: ROWS,
    unrolled: normal(3, 4),
    ragged: ROWS,
    rewritten: ROWS,
    one_image_at_a_time: ROWS,
    row_by_row: ROWS,
    first_set_in_a_loop: ROWS,
    first_set_in_nested_loops: ROWS,
    decoder: dynamic_input((1, 2, 3), 5),
    asserting: normal(3).abs(),
}.items():
    # Paddle 3.3.1 saves a program that joins a list of unequal tensors, and cannot run it.
    _eager = _function if _function in (ragged, one_image_at_a_time) else None
    _name = f"lists-{_function.__name__}"
    CASES.append(PaddleCase(_name, converted(_function), (_input,), False, _eager, _RECORDER))
ASSERTING = CASES[-1]

if __name__ == "__main__":
    for _case in CASES:
        record(replace(_case, recorder=None))
