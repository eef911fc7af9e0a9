"""Cases for the rules that make, move, pick and write elements."""

import torch

from graphs.paddle.samples import Catalogue, dynamic_input, integers, normal, weight

CASES = Catalogue("rules")
BATCH = (1, 2, 5)


@CASES.case(dynamic_input(BATCH, (2, 3, 7)))
def creation(paddle, x):
    ops, place = paddle._C_ops, paddle.CPUPlace()
    rows, columns = paddle.shape(x)[0], paddle.shape(x)[1]
    return {
        "full": paddle.full([5, 5], 2.5) + x.sum(),
        "full of a shape": paddle.full([rows, 2], 7, "int32"),
        "full of a value": paddle.full([rows, 2], x.max()),
        "full of a size": paddle.full([2], columns, "float32"),
        "full_like": paddle.full_like(x, -3.7, "int64"),
        "full_like, infinite": paddle.full_like(x, float("-inf")),
        "full_batch_size_like": ops.full_batch_size_like(x, [2, 1], x.dtype, 1.5, 0, 1, place),
        "assign_value": ops.assign_value([2], paddle.float32, [1.5, float("inf")], place) + x.sum(),
        "literal": paddle.to_tensor([[1, -2], [3, 4]]) + rows,
        "arange": paddle.arange(1, columns * 2, 2),
        "arange of floats": paddle.arange(0.5, 2, 0.25) * x.sum(),
        "linspace": paddle.linspace(-1, 2, columns.cast("int32")),
        "eye": paddle.eye(3, 4) * x.sum(),
        "eye of a size": paddle.eye(columns),
        "shape": ops.shape(x),
        "shape64": paddle.shape(x),
        "numel": paddle.numel(x),
    }


@CASES.case(dynamic_input(BATCH, 4, (3, 4, 7), (2, 6, 9)))
def shape_arithmetic(paddle, x):
    """Every shape here must fold, or the graph would get sizes that depend on data."""
    shape = paddle.shape(x)
    n, c, h, w = (shape[axis] for axis in range(4))
    real = w.cast("float32")
    edited = paddle.static.setitem(paddle.static.setitem(paddle.shape(x), 1, 1), 2, h + 1)

    def filled(sizes):
        return paddle.full(sizes, 2.0)

    def of(size):
        return filled([size.cast("int64") + 2])

    return {
        "product": x.reshape([n * c, h * w]),
        "concat": x.reshape(paddle.concat([shape[:2], paddle.prod(shape[2:], keepdim=True)])),
        "reversed": filled(shape[::-1]),
        "gather": filled(paddle.gather(shape, paddle.to_tensor([1, 0, 3, 2]))),
        "split": filled(paddle.concat(paddle.split(shape, 2)[::-1])),
        "unbind": filled(paddle.unbind(shape)[::-1]),
        "set_value": filled(edited),
        "squeeze": of(shape[3:].unsqueeze(0).squeeze().reshape([1]).squeeze(0)),
        "floor_divide": of((w + 1) // 2),
        "remainder": of((4 - w % 4) % 4),
        "maximum": of(paddle.maximum(h, w) - paddle.minimum(h, w)),
        "divide": of(w / 3),
        "truncated below zero": of(((h - w) / 2).cast("int64") + 9),
        "ceil": of(paddle.ceil(real / 4) * 4 - real),
        "floor": of(paddle.floor(real * 1.5 + 0.5)),
        "ratio": of(real * 8 / h.cast("float32")),
        "as data": x * (real / 3),
        "compared": paddle.where(h > w, x, -x),
    }


@CASES.case(dynamic_input(BATCH, 4, 1, (2, 3, 6)))
def rearranging(paddle, x):
    first, rest, last = paddle.split(x, [1, -1, 1], 1)
    rows, columns = paddle.meshgrid(x[0, :, 0, 0], x[0, 0, 0])
    return {
        "reshape": x.reshape([0, 2, -1]),
        "flatten": x.flatten(1, 2),
        "flatten a scalar": x.sum().flatten(),
        "squeeze": x.squeeze([2, 1]),
        "squeeze all": x[0, :, :, :1].squeeze(),
        "unsqueeze": x.unsqueeze([0, -1, 2]),
        "transpose": x.transpose([3, 0, 2, 1]),
        "expand": x.expand([2, -1, 4, 3, -1]),
        "expand_as": paddle.expand_as(x[:, :1], x),
        "tile": paddle.tile(x, [2, 3]),
        "tile to a higher rank": paddle.tile(x, [2, 1, 1, 2, 1]),
        "repeat_interleave": paddle.repeat_interleave(x, 2, 1),
        "concat": paddle.concat([last, rest, first], -3),
        "stack": paddle.stack([first, last], -1),
        "split_with_num": paddle.split(x, 2, 1)[1],
        "unbind": paddle.unbind(x, 1)[2],
        "unstack": paddle.unstack(x, -3)[3],
        "meshgrid": rows - columns * 2,
        "flip": paddle.flip(x, [1, -1]),
        "roll": paddle.roll(x, [1, -1], [1, 3]),
        "roll, flat": paddle.roll(x, 3),
        "tril": paddle.tril(x[:, :, 0], -1),
        "triu": paddle.triu(x[:, :, 0], 1),
    }


@CASES.case(normal(4, 8, 4, 6), dynamic_input(BATCH, 2, 3, (3, 4, 6), 4))
def images(paddle, x, volume):
    F, ops = paddle.nn.functional, paddle._C_ops
    last = x.transpose([0, 2, 3, 1])
    padded = {
        f"pad3d {mode} {layout}": ops.pad3d(volume, [1, 2, 0, 2, 1, 0], mode, 1.5, layout)
        for mode in ("constant", "reflect", "replicate", "circular")
        for layout in ("NCDHW", "NDHWC")
    }
    return {
        **padded,
        "pad": ops.pad(x, [0, 1, 0, 0, 2, 1, 1, 0], -1.5),
        "shuffle_channel": ops.shuffle_channel(x, 2),
        "channel_shuffle": F.channel_shuffle(last, 4, "NHWC"),
        "pixel_shuffle": F.pixel_shuffle(x, 2),
        "pixel_shuffle, channels last": F.pixel_shuffle(last, 2, "NHWC"),
        "pixel_unshuffle": F.pixel_unshuffle(x, 2),
        "pixel_unshuffle, channels last": F.pixel_unshuffle(last, 2, "NHWC"),
        "temporal_shift": F.temporal_shift(x, 2, 0.25),
        "temporal_shift, channels last": F.temporal_shift(last, 2, 0.2, data_format="NHWC"),
    }


@CASES.case(dynamic_input(BATCH, 5, (4, 6, 9)), torch.tensor(-2))
def slices(paddle, x, position):
    width = paddle.shape(x)[2]
    return {
        "range": x[:, 1:4, :-1],
        "index": x[-1, 2],
        "to a size": x[:, :, : width // 2],
        "at a size": x[:, :, width - 2],
        "at a position": x[:, position],
        "at the last position": x[:, position + 1],
        "strided": x[:, ::2, 1::3],
        "reversed": x[:, ::-1, -2:0:-2],
        "strided and indexed": x[0, ::2],
    }


@CASES.case(dynamic_input((2, 3, 5), 5, (5, 6, 9)), torch.tensor(-2))
def writes(paddle, x, position):
    def written(index, value):
        return paddle.static.setitem(paddle.assign(x), index, value)

    every = slice(None)
    ops = paddle._C_ops
    return {
        "copy": ops.set_value(x, [1], [3], [1], [1], [], [], [2, 1], [7.0, -7.0]),
        "copy with a tensor": ops.set_value_with_tensor(x, x[:, :2], [2], [4], [1], [1], [], []),
        "range": written((every, slice(1, 4)), 1.5),
        "index": written((-1, 2), -3),
        "strided": written((every, slice(None, None, 2), slice(1, None, 3)), 0),
        "reversed": written((every, slice(None, None, -2)), x[:, :3]),
        "broadcast": written((every, slice(1, 3)), x[0, 0]),
        "new axis": written((every, None, 1), x[:, 3:4]),
        "leading ones": written((0, 1), x[:1, 3:4]),
        "at a position": written((every, position), x[:, 0]),
    }


@CASES.case(dynamic_input((3, 4, 6), 5, 3), torch.tensor([2, 0, -1, 2]), integers(0, 3, 2, 2, 2))
def gathers(paddle, x, index, pairs):
    F, ops = paddle.nn.functional, paddle._C_ops
    table, ids = weight(paddle, 3, 4), pairs.cast("int32")
    return {
        "gather": paddle.gather(x, index, 1),
        "gather by a column": paddle.gather(x, index.reshape([-1, 1]), 0),
        "gather by a scalar": paddle.gather(x, index[0], 2),
        "index_select": paddle.index_select(x, index.cast("int32"), -2),
        "gather_nd": paddle.gather_nd(x, pairs - 1),
        "gather_nd of elements": paddle.gather_nd(x[0], ids),
        "take_along_axis": ops.take_along_axis(x, pairs - 1, 1),
        "index_sample": paddle.index_sample(x[:2, 0], ids[0]),
        "embedding": F.embedding(pairs, table),
        "embedding with padding": F.embedding(ids, table, padding_idx=1),
        "one_hot": F.one_hot(pairs, 4),
    }


@CASES.case(
    dynamic_input((3, 4, 6), 5), torch.tensor([2, 0, 1]), torch.tensor([2, 0, 2]), normal(3, 5)
)
def scatters(paddle, x, distinct, repeated, rows):
    return {
        "index_put": paddle.index_put(x, (distinct, repeated - 3), rows[:, 0]),
        "index_put of rows": paddle.index_put(x, (distinct.cast("int32"),), rows),
        "index_put by a mask": paddle.index_put(x, (x > 0,), paddle.full([], 9.0)),
        "scatter": paddle.scatter(x, distinct, rows),
    }


@CASES.case(normal(4, 5), torch.tensor([2, 0, 2]), normal(3, 5, seed=1))
def accumulating(paddle, x, repeated, rows):
    return {
        "index_put": paddle.index_put(x, (repeated,), rows, accumulate=True),
        "scatter": paddle.scatter(x, repeated, rows, overwrite=False),
        "scatter_nd_add": paddle.scatter_nd_add(x, repeated.reshape([-1, 1]), rows),
    }


@CASES.case(dynamic_input(BATCH, 6), torch.tensor([3, -1]))
def sized_by_data(paddle, x, sizes):
    return {
        "nonzero": paddle.nonzero(x > 0),
        "masked_select": paddle.masked_select(x, x > 0),
        "arange": paddle.arange(sizes[1], sizes[0]),
        "slice": x[:, : sizes[0]],
    }
