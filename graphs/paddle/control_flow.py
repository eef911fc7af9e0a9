"""Cases for `if` and `while`."""

import torch

from graphs.paddle.samples import Catalogue, dynamic_input, normal, weight

CASES = Catalogue("flow")
ROWS = dynamic_input((1, 2, 5), 4)


@CASES.case(ROWS)
def branches(paddle, x):
    """Each call takes both sides: one condition is the other's negation."""
    cond, w = paddle.static.nn.cond, weight(paddle, 4, 4)
    rows = paddle.shape(x)[0]

    def choose(condition):
        def nested():
            return cond(x.max() > 1, lambda: paddle.exp(x), lambda: x - 1)

        return cond(condition, lambda: paddle.tanh(x @ w).reshape([rows, 4]), nested)

    return {"positive": choose(x.sum() > 0), "negative": choose(x.sum() <= 0)}


@CASES.case(ROWS)
def branch_on_a_size(paddle, x):
    return paddle.static.nn.cond(paddle.shape(x)[0] > 2, lambda: x * 2, lambda: paddle.cos(x))


@CASES.case(ROWS)
def known_control_flow(paddle, x):
    """Constants decide these, so no control flow is left in the graph."""
    nn, w = paddle.static.nn, weight(paddle, 4, 4)
    start = [paddle.full([], 0, "int64"), x]
    count, y = nn.while_loop(lambda i, _: i < 3, lambda i, y: [i + 1, paddle.tanh(y @ w)], start)
    return nn.cond(count == 3, lambda: y + 1, lambda: y - 1)


@CASES.case(ROWS)
def loop_on_data(paddle, x):
    def more(count, y):
        return paddle.abs(y).max() < 20

    def step(count, y):
        return [count + 1, y * 2 + x]

    count, y = paddle.static.nn.while_loop(more, step, [paddle.full([1], 0, "int32"), x])
    return {"count": count, "result": y}


@CASES.case(ROWS)
def loop_over_rows(paddle, x):
    rows = paddle.shape(x)[0]

    def step(i, total, y):
        total = paddle.tanh(total + x[i])
        return [i + 1, total, paddle.static.setitem(y, i, total)]

    start = [paddle.full([], 0, "int64"), paddle.zeros([4]), paddle.zeros_like(x)]
    _, total, y = paddle.static.nn.while_loop(lambda i, *_: i < rows, step, start)
    return {"total": total, "rows": y}


@CASES.case(normal(3), torch.tensor(0))
def long_and_empty_loops(paddle, x, none):
    def repeat(times):
        start = [paddle.full([], 0, "int64"), paddle.assign(x)]
        loop = paddle.static.nn.while_loop
        return loop(lambda i, _: i < times, lambda i, y: [i + 1, y + 0.25], start)[1]

    return {"past the unrolling limit": repeat(70), "never entered": repeat(none)}


@CASES.case(ROWS)
def blocks_that_write_outside(paddle, x):
    nn, ops = paddle.static.nn, paddle._C_ops
    total = paddle.assign(x)

    def add(amount):
        ops.add_(total, amount)
        return paddle.full([], 1, "int64")

    one = nn.cond(x.sum() > 0, lambda: add(x * x), lambda: add(x * 3))
    limit = (x.abs().max() * 2).cast("int64") + 2
    (count,) = nn.while_loop(lambda i: i < limit, lambda i: [i + add(x)], [one])
    return total * count.cast("float32")
