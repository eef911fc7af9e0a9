import torch
import torch.nn.functional as F

from poros_py.network.binding import trt

X = torch.arange(24).view(2, 3, 4) + 2**53


def gather(rig, mode, x, indices, **settings):
    mode = getattr(trt.GatherMode, mode)
    return rig.add("gather_v2", rig.input(x), rig.input(indices), mode, **settings)


def scatter(rig, mode, x, indices, updates, **settings):
    fed = map(rig.input, (x, indices, updates))
    return rig.add("scatter", *fed, getattr(trt.ScatterMode, mode), **settings)


def test_gather(rig):
    indices = torch.tensor([[2, 0], [1, 1]])
    for axis, expected in {1: X[:, indices], 2: X[..., indices]}.items():
        rig.expect(f"axis {axis}", gather(rig, "DEFAULT", X, indices, axis=axis), expected)
    rig.expect("scalar", gather(rig, "DEFAULT", X, 1, axis=0), X[1])
    batched = gather(rig, "DEFAULT", X, indices, axis=2, num_elementwise_dims=1)
    rig.expect("batched", batched, torch.stack([X[0][:, [2, 0]], X[1][:, [1, 1]]]))
    elements = torch.randint(3, (2, 5, 4))
    rig.expect("element", gather(rig, "ELEMENT", X, elements, axis=1), X.gather(1, elements))
    rig.expect("nd", gather(rig, "ND", X, [[1, 2], [0, 1]]), X[[1, 0], [2, 1]])
    batched = gather(rig, "ND", X, indices, num_elementwise_dims=1)
    rig.expect("batched nd", batched, X[[0, 1], [2, 1], [0, 1]])
    rig.check()


def test_gather_at_the_edges(rig):
    x = torch.tensor([1.0, 2, 3])
    for mode in ("DEFAULT", "ELEMENT", "ND"):
        shape = (-1, 1) if mode == "ND" else (-1,)
        negative, outside = torch.tensor([-1, -3]).view(shape), torch.tensor([3, 1, -4]).view(shape)
        rig.expect(f"negative {mode}", gather(rig, mode, x, negative), [3.0, 1])
        rig.expect(f"out of range {mode}", gather(rig, mode, x, outside), [0.0, 2, 0])
    fewer = torch.tensor([[[3], [0]]])
    rig.expect("fewer indices", gather(rig, "ELEMENT", X, fewer, axis=2), X.gather(2, fewer))
    rig.check()


def test_scatter(rig):
    x, updates = rig.random(3, 4), rig.random(2, 4)
    indices = torch.tensor([[0, 1, 2, 0], [2, 0, 1, 1]])
    result = scatter(rig, "ELEMENT", x, indices, updates, axis=0)
    rig.expect("element", result, x.scatter(0, indices, updates))
    expected = torch.stack([updates[1], x[1], updates[0]])
    rig.expect("nd", scatter(rig, "ND", x, [[2], [0]], updates), expected)
    rig.expect("negative nd", scatter(rig, "ND", x, [[-1], [0]], updates), expected)
    twice = scatter(rig, "ELEMENT", [1, 2, 3], [1, 1], [2**53 + 1] * 2, axis=0)
    rig.expect("one value twice", twice, [1, 2**53 + 1, 3])
    rig.check()


def test_one_hot_and_reverse_sequence(rig):
    indices, values = rig.input(torch.tensor([0, 2, -1, 5]).int()), rig.input([-1.0, 2])
    expected = F.one_hot(torch.tensor([0, 2, 2, 3]))[:, :3] * 3.0 - 1
    depth = rig.constant(torch.tensor(3).int())
    rig.expect("last axis", rig.add("one_hot", indices, values, depth, -1), expected)
    rig.expect("first axis", rig.add("one_hot", indices, values, depth, 0), expected.T)
    x, lengths = rig.input([[1.0, 2, 3], [4, 5, 6]]), rig.input(torch.tensor([3, 2]).int())
    result = rig.add("reverse_sequence", x, lengths, batch_axis=0, sequence_axis=1)
    rig.expect("reversed", result, [[3.0, 2, 1], [5, 4, 6]])
    rig.check()


def test_non_zero(rig):
    result = rig.add("non_zero", rig.input([[0.0, 2], [3, 4]]))
    rig.expect("positions", result, torch.tensor([[0, 1, 1], [1, 0, 1]]).int())
    rig.check(build=False)  # TensorRT-RTX 1.6 cannot build this layer.
