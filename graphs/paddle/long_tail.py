"""Cases for ops that few models have. The sweep of `functions` has the rest, at static shapes."""

from graphs.paddle.samples import Catalogue, dynamic_input, integers, normal

CASES = Catalogue("tail")


@CASES.case(dynamic_input((1, 2, 3), 2, (4, 6, 8), (4, 6, 10)), normal(2, 2, 3))
def patches(paddle, x, theta):
    F, shape = paddle.nn.functional, paddle.shape(x)
    pooled, indices = F.max_pool2d(x, 2, return_mask=True)
    return {
        "unfold": F.unfold(x, [3, 2], [2, 1], [1, 0, 2, 1], [1, 2]),
        "unpool": paddle._C_ops.unpool(pooled, indices, [2, 2], [2, 2], [0, 0], shape[2:], "NCHW"),
        "affine_grid": F.affine_grid(theta, [2, 1, 3, 4], False),
        "frobenius_norm": paddle.linalg.norm(x, "fro", [1, 3], True),
    }


@CASES.case(dynamic_input((3, 4, 6), 4, 5), integers(-3, 3, 2, 1), integers(-5, 5, 3, seed=1))
def several_indices(paddle, x, rows, columns):
    filled = paddle.static.setitem(paddle.empty(paddle.shape(x)), ..., x)
    best = x.argmax(1, keepdim=True)
    return {
        "empty_like": paddle.static.setitem(
            paddle._C_ops.empty_like(x, x.dtype, paddle.CPUPlace()), ..., x
        ),
        "apart": x[rows, :, columns],
        "side by side": x[1:, rows, columns],
        "set": paddle.static.setitem(filled, (rows, slice(None), columns), 7.0),
        "put_along_axis": paddle._C_ops.put_along_axis(x, best, x[:, :1], 1, "assign", True),
        "put_along_axis, adding": paddle._C_ops.put_along_axis(x, best, x[:, :1], 1, "add", True),
    }
