"""Cases for the rules that work element by element, and for reductions and products."""

import torch

from graphs.paddle.samples import Catalogue, dynamic_input, integers, normal, weight

CASES = Catalogue("rules")
BATCH = (1, 2, 5)
ROWS = dynamic_input(BATCH, 6, names={0: "batch"})


def each(names, apply):
    return {name: apply(name) for name in names.split()}


@CASES.case(ROWS)
def unary(paddle, x):
    wide, inside, positive = x * 3, paddle.tanh(x) * 0.9, paddle.abs(x) + 1.25
    odd = paddle.log(paddle.round(x))  # NaN, minus infinity and finite values.
    return {
        **each(
            "abs asinh atan ceil cos cosh erf exp expm1 floor sign sin sinh square tanh trunc",
            lambda op: getattr(paddle, op)(wide),
        ),
        **each("acos asin atanh tan", lambda op: getattr(paddle, op)(inside)),
        **each(
            "acosh log log10 log1p log2 reciprocal rsqrt sqrt",
            lambda op: getattr(paddle, op)(positive),
        ),
        **each("isnan isinf isfinite", lambda op: getattr(paddle, op)(odd)),
        "round halves": paddle.round(paddle.floor(wide) + 0.5),
        "round decimals": paddle.round(wide, 1),
        "pow": paddle.pow(positive, -1.5),
        "scale": paddle.scale(x, 1.5, 0.25),
        "scale, bias first": paddle.scale(x, 1.5, 0.25, bias_after_scale=False),
        "scale by a tensor": paddle.scale(x, x.max().reshape([1]), 0.25),
        "clip": paddle.clip(x, -0.5, 0.75),
        "clip below": paddle.clip(x, min=0.0),
        "clip by tensors": paddle.clip(x, x.min() / 2, x.max() / 2 + 2),
        **each("int32 int64 bool float16", lambda dtype: paddle.cast(wide, dtype)),
    }


@CASES.case(dynamic_input(BATCH, 3, 4, 4))
def activations(paddle, x):
    F, ops = paddle.nn.functional, paddle._C_ops
    x = x * 4
    return {
        **each(
            "hardsigmoid hardswish log_sigmoid mish relu relu6 selu sigmoid silu softplus softsign "
            "swish tanhshrink gelu",
            lambda op: getattr(F, op)(x),
        ),
        "celu": F.celu(x, 0.7),
        "elu": F.elu(x, 0.7),
        "selu with arguments": F.selu(x, 1.5, 0.5),
        "gelu, approximate": F.gelu(x, approximate=True),
        "hardsigmoid with arguments": F.hardsigmoid(x, 0.2, 0.4),
        "hardtanh": F.hardtanh(x, -2.0, 3.0),
        "hardshrink": F.hardshrink(x, 1.5),
        "softshrink": F.softshrink(x, 1.5),
        "leaky_relu": F.leaky_relu(x, 0.3),
        "mish with a threshold": ops.mish(x, 1.0),
        "softplus with arguments": F.softplus(x, 2.0, 1.0),
        "stanh": paddle.stanh(x, 0.5, 2.0),
        "thresholded_relu": F.thresholded_relu(x, 1.5, -2.0),
        "prelu": F.prelu(x, weight(paddle, 1)),
        "prelu by channel": F.prelu(x, weight(paddle, 3)),
        "prelu, channels last": F.prelu(x, weight(paddle, 4), "NHWC"),
        "prelu by element": ops.prelu(x, weight(paddle, 1, 3, 4, 4), "NCHW", "element"),
        "softmax": F.softmax(x, 1),
        "log_softmax": F.log_softmax(x, -1),
        "dropout": ops.dropout(x, None, 0.3, True, "upscale_in_train", 0, False),
        "dropout, downgraded": ops.dropout(x, None, 0.3, True, "downgrade_in_infer", 0, False),
    }


@CASES.case(ROWS, normal(6, seed=1))
def binary(paddle, x, y):
    coarse, other = paddle.round(x), paddle.round(y)
    return {
        **each(
            "add subtract multiply divide maximum minimum remainder floor_divide",
            lambda op: getattr(paddle, op)(x, y),
        ),
        **each(
            "equal not_equal greater_than greater_equal less_than less_equal",
            lambda op: getattr(paddle, op)(coarse, other),
        ),
        **each(
            "logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor",
            lambda op: getattr(paddle, op)(x > 0, y > 0),
        ),
        **each("logical_not bitwise_not", lambda op: getattr(paddle, op)(x > 0)),
        "elementwise_pow": paddle.pow(paddle.abs(x) + 0.5, y),
        "atan2": paddle._C_ops.atan2(x, x + y),
        "add_n": paddle.add_n([x, coarse, x]),
        "where": paddle.where(x > 0, x, coarse),
        "masked_fill": paddle._C_ops.masked_fill(x, y > 0, paddle.full([], 2.5)),
    }


@CASES.case(dynamic_input(BATCH, 6, dtype=torch.int32), torch.tensor([2, -2, 3, -3, 7, 1]).int())
def integer(paddle, x, y):
    ops = paddle._C_ops
    return {
        **each(
            "add subtract multiply maximum minimum remainder floor_divide",
            lambda op: getattr(ops, op)(x, y),
        ),
        **each("abs sign bitwise_not", lambda op: getattr(ops, op)(x)),
        **each("sum max min prod", lambda op: getattr(paddle, op)(x[:, :3], 1)),
        "mean": paddle.mean(x, 1),
        "cumsum": ops.cumsum(x, 1, False, False, False),
        "pow": ops.pow(x, 2.0),
        "scale": paddle.scale(x, 2.5, -1.5),
        "clip": paddle.clip(x, -3, 4),
        "clip below": paddle.clip(x, min=0),
    }


@CASES.case(integers(-99, 99, 2, 6, dtype=torch.int32), integers(-99, 99, 6, dtype=torch.int32))
def integer_bits(paddle, x, y):
    return each("bitwise_and bitwise_or bitwise_xor", lambda op: getattr(paddle, op)(x, y))


@CASES.case(ROWS)
def in_place(paddle, x):
    """Each result is read through the operand, which the op has overwritten."""
    ops = paddle._C_ops

    def overwritten(op, start, *arguments):
        target = paddle.assign(start)
        result = getattr(ops, f"{op}_")(target, *arguments)
        return paddle.stack([result, target]) if op != "cast" else result

    copy = paddle.assign(x)
    return {
        "abs": overwritten("abs", x),
        "add": overwritten("add", x, x),
        "cast": overwritten("cast", x * 5, paddle.int32),
        "elu": overwritten("elu", x, 0.5),
        "leaky_relu": overwritten("leaky_relu", x, 0.5),
        "logical_not": overwritten("logical_not", x > 0),
        "logical_or": overwritten("logical_or", x > 1, x < 0),
        "remainder": overwritten("remainder", x, paddle.full([1], 0.75)),
        "sqrt": overwritten("sqrt", x * x),
        "greater_equal": ops.greater_equal_(paddle.assign(x), x * x),
        "less_equal": ops.less_equal_(paddle.assign(x), x * x),
        "squeeze": ops.squeeze_(ops.unsqueeze_(paddle.assign(x), [0, 2]), [0]),
        "increment": ops.increment(x.sum().reshape([1]), 2.5),
        "assign_out": ops.assign_out_(x * 2, copy) + copy,
        "share_data": ops.share_data(x * 3) + ops.share_data_(x * 4),
    }


@CASES.case(dynamic_input(BATCH, 4, (2, 3, 6)))
def reductions(paddle, x):
    ops = paddle._C_ops
    outputs = {}
    for axis, keep in ((None, False), (1, True), ([0, -1], False)):
        for op in ("sum", "mean", "max", "min", "amax", "amin", "prod", "logsumexp"):
            outputs[f"{op} {axis}"] = getattr(paddle, op)(x, axis=axis, keepdim=keep)
        outputs[f"all {axis}"] = paddle.all(x > -1, axis, keep)
        outputs[f"any {axis}"] = paddle.any(x > 1, axis, keep)
    for order in (0, 1, 2, 3.5, float("inf"), float("-inf")):
        outputs[f"p_norm {order}"] = ops.p_norm(x, order, 1, 1e-12, order == 2, False)
    for exclusive in (False, True):
        for reverse in (False, True):
            outputs[f"cumsum {exclusive} {reverse}"] = ops.cumsum(x, 2, False, exclusive, reverse)
    return {
        **outputs,
        "p_norm as a vector": ops.p_norm(x, 2, -1, 1e-12, False, True),
        "cumsum, flat": paddle.cumsum(x),
        "sum of bools": paddle.sum(x > 0, 1),
        "sum of a scalar": paddle.sum(x.sum()),
    }


@CASES.case(dynamic_input(BATCH, 4, 5))
def ordering(paddle, x):
    top, where = paddle.topk(x, 2)
    bottom, whence = paddle.topk(x, 3, axis=1, largest=False)
    return {
        "argmax": paddle.argmax(x, 1),
        "argmax of ties": paddle.argmax(paddle.round(x), 2),
        "argmax, flat": paddle.argmax(x),
        "argmax, flat and kept": paddle.argmax(x, keepdim=True),
        "argmin": paddle.argmin(x, -1, keepdim=True, dtype="int32"),
        "topk": top,
        "topk indices": where,
        "smallest": bottom,
        "smallest indices": whence,
        "sort": paddle.sort(x, 1),
        "argsort": paddle.argsort(x, -1, descending=True),
    }


@CASES.case(dynamic_input(BATCH, 3, 4))
def products(paddle, x):
    matrix, vector, bias = weight(paddle, 4, 5), weight(paddle, 4), weight(paddle, 5)
    return {
        "matmul": paddle.matmul(x, matrix),
        "matmul, x transposed": paddle.matmul(x, x, transpose_x=True),
        "matmul, y transposed": paddle.matmul(x, x, transpose_y=True),
        "matmul by a vector": paddle.matmul(x, vector, transpose_y=True),
        "bmm": paddle.bmm(x, x.transpose([0, 2, 1])),
        "linear_v2": paddle._C_ops.linear_v2(x, matrix, bias, False),
        "linear_v2, transposed": paddle._C_ops.linear_v2(x, weight(paddle, 5, 4), bias, True),
        "einsum": paddle.einsum("bij,jk->bki", x, matrix),
        "einsum with an ellipsis": paddle.einsum("...j,...j->...", x, x),
    }
