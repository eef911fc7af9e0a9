import numpy as np
import torch
import torch.nn.functional as F

from poros_py.network.binding import trt

LINSPACE = trt.FillOperation.LINSPACE


def test_rearranging(rig):
    x = rig.random(2, 3, 4)
    fed = rig.input(x, dynamic=[0])
    steps = {
        "first_transpose": (0, 2, 1),
        "reshape_dims": (0, 2, -1),
        "second_transpose": (2, 0, 1),
    }
    rig.expect("shuffle", rig.add("shuffle", fed, **steps), x.mT.reshape(2, 2, 6).permute(2, 0, 1))
    sized = rig.add("shuffle", fed, inputs={1: rig.input([-1, 6])})
    rig.expect("sized by a tensor", sized, x.view(4, 6))
    rig.expect("to a scalar", rig.add("shuffle", rig.input([[2.0]]), reshape_dims=()), 2.0)
    rig.expect("shape", rig.add("shape", fed), [2, 3, 4])
    wider = rig.add("unsqueeze", fed, rig.constant([-1, 1]))
    rig.expect("squeeze", rig.add("squeeze", wider, rig.constant([1])), x[..., None])
    rig.expect("unsqueeze", wider, x[:, None, ..., None])
    rig.expect("concatenation", rig.add("concatenation", [fed, fed], axis=2), x.repeat(1, 1, 2))
    padded = rig.add("padding_nd", rig.input(x[None]), (1, -1), (0, 2))
    rig.expect("padding", padded, F.pad(x[None], (-1, 2, 1, 0)))
    rig.check()


def test_slice(rig):
    x = rig.random(3, 4)
    fed = rig.input(x)
    rig.expect("strided", rig.add("slice", fed, (1, 0), (2, 2), (1, 3)), x[1:, ::3])
    repeated = x[1].flip(0).repeat(5, 1)
    rig.expect("repeated backwards", rig.add("slice", fed, (1, 3), (5, 4), (0, -1)), repeated)
    modes = {"WRAP": "wrap", "CLAMP": "edge", "REFLECT": "reflect", "FILL": "constant"}
    for mode, numpy_mode in modes.items():
        result = rig.add("slice", fed, (-1, -7), (6, 19), (1, 1), mode=mode)
        rig.expect(mode, result, np.pad(x.numpy(), ((1, 2), (7, 8)), numpy_mode))
    filled = rig.add("slice", fed, (0, -1), (3, 6), (1, 1), mode="FILL", inputs={4: rig.input(2.5)})
    rig.expect("fill value", filled, F.pad(x, (1, 1), value=2.5))
    window = {1: rig.input([1]), 2: rig.input([2]), 3: rig.input([2]), 5: rig.constant([-1])}
    rig.expect("tensors", rig.add("slice", fed, (), (), (), inputs=window), x[:, 1::2])
    rig.expect("axes", rig.add("slice", fed, (1,), (2,), (1,), axes=(1,)), x[:, 1:3])
    rig.check()


def test_fill(rig):
    static = rig.add("fill", (4,), LINSPACE, trt.float32, alpha=1.5, beta=-0.5)
    rig.expect("static", static, [1.5, 1, 0.5, 0])
    inputs = {0: rig.input([2, 3]), 1: rig.input(2**53 + 1), 2: rig.input([10, 1])}
    expected = torch.tensor([[0, 1, 2], [10, 11, 12]]) + 2**53 + 1
    rig.expect("tensors", rig.add("fill", (), LINSPACE, trt.int64, inputs=inputs), expected)
    rig.check()


def test_empty_tensors(rig):
    x = rig.random(2, 3)
    empty, fed = rig.input(x[:0], dynamic=[0]), rig.input(x)
    rig.expect("elementwise", rig.binary("SUM", empty, rig.input(x[:1])), x[:0])
    rig.expect("concatenation", rig.add("concatenation", [empty, fed], axis=0), x)
    rig.expect("slice", rig.add("slice", fed, (2, 0), (0, 3), (1, 1)), x[:0])
    flipped = rig.add("shuffle", empty, first_transpose=(1, 0))
    rig.expect("shuffle", flipped, x[:0].T)
    none = rig.input(torch.zeros(0, dtype=torch.int64), dynamic=[0])
    rig.expect("gather", rig.add("gather", fed, none, 0), x[:0])
    for op, neutral in {"SUM": 0.0, "PROD": 1.0, "MAX": -torch.inf, "AVG": torch.nan}.items():
        result = rig.add("reduce", empty, getattr(trt.ReduceOperation, op), 1, False)
        rig.expect(op, result, [neutral] * 3)
    plain = trt.MatrixOperation.NONE
    product = rig.add("matrix_multiply", flipped, plain, empty, plain)
    rig.expect("matrix multiply", product, torch.zeros(3, 3))
    rig.check()
