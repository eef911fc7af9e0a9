"""Programs of Paddle 2, whose translations hold ops that Paddle 3 no longer writes."""

from unittest import mock

import torch

from graphs.paddle.samples import Catalogue, dynamic_input, weight

CASES = Catalogue("legacy", is_legacy=True)
BATCH = (2, 3, 4)


def raw_op(paddle, op, inputs, results=("Out",), **attributes):
    """Appends an op as it is, past the checks and casts of Paddle's Python API."""
    helper = paddle.base.layer_helper.LayerHelper(op)
    dtype = next(iter(inputs.values())).dtype
    outputs = {name: helper.create_variable_for_type_inference(dtype) for name in results}
    helper.append_op(type=op, inputs=inputs, outputs=outputs, attrs=attributes)
    return outputs[results[0]] if len(results) == 1 else list(outputs.values())


@CASES.case(dynamic_input(BATCH, 4, (2, 3, 5), (4, 6, 7)))
def translated(paddle, x):
    F, shape = paddle.nn.functional, paddle.shape(x)
    halved = raw_op(paddle, "elementwise_div", {"X": shape[3], "Y": paddle.full([], 2, "int32")})
    anchors, variances = raw_op(
        paddle,
        "anchor_generator",
        {"Input": x},
        ("Anchors", "Variances"),
        anchor_sizes=[32.0, 48.0],
        aspect_ratios=[0.5, 1.0, 2.0],
        variances=[0.1, 0.1, 0.2, 0.2],
        stride=[16.0, 8.0],
        offset=0.5,
    )
    return {
        "broadcast by axis": raw_op(
            paddle, "elementwise_add", {"X": x, "Y": weight(paddle, 4)}, axis=1
        ),
        "reshape": x.reshape([0, -1, shape[3]]),
        "split": paddle.split(x, [1, 3], 1)[1],
        "resize": F.interpolate(x, [shape[2] * 2, halved], mode="bilinear", align_corners=True),
        "resize by a scale": F.interpolate(x, scale_factor=2),
        "mean": paddle.mean(x, [2, 3]),
        "sum": raw_op(paddle, "reduce_sum", {"X": x}, reduce_all=True),
        "max": raw_op(paddle, "reduce_max", {"X": x}, dim=[1], reduce_all=True, keep_dim=True),
        "softmax": F.softmax(paddle.flatten(paddle.transpose(x, [0, 2, 3, 1]), 1, 2)),
        "anchors": anchors,
        "variances": variances,
    }


@CASES.case(
    dynamic_input(BATCH, 4, dtype=torch.int32), torch.tensor([2, -2, 3, -7], dtype=torch.int32)
)
def integer_division(paddle, x, y):
    return raw_op(paddle, "elementwise_div", {"X": x, "Y": y})


@CASES.case(torch.tensor([[1.0, -3, 2], [0, 1, 1]]))
def branches(paddle, x):
    def choose(limit):
        return paddle.static.nn.cond(paddle.mean(x) > limit, lambda: x * 2, lambda: x + 1)

    # Paddle 3.3.1's own `logical_not`, which `cond` calls, no longer takes a legacy variable.
    with mock.patch.object(
        paddle, "logical_not", lambda y: raw_op(paddle, "logical_not", {"X": y})
    ):
        return {"taken": choose(0), "not taken": choose(1)}


@CASES.case(dynamic_input(BATCH, 4))
def loop(paddle, x):
    nn = paddle.static.nn
    start = [paddle.full([1], 0, "int64"), paddle.assign(x)]
    limit = paddle.cast(paddle.mean(x * x) * 3, "int64") + 1
    _, y = nn.while_loop(lambda i, _: i < limit, lambda i, y: [i + 1, y * 0.5 + x], start)
    return y
