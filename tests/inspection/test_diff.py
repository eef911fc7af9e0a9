import pickle

import pytest
import torch
from torch.nn import functional as F

import poros_py as poros
from poros_py.testing.paddle import PaddleCase, record

IMAGE = torch.arange(25.0).reshape(1, 1, 5, 5)
KERNEL = torch.ones(1, 1, 3, 3)


def changes(diff, level):
    return [
        (row.status, a and a.name, b and b.name, row.differing)
        for row, a, b in diff.pairs(level)
        if not row.is_alike
    ]


def test_a_difference_is_shown_where_it_starts_and_not_where_it_follows():
    diff = poros.diff(
        lambda x: F.conv2d(x, KERNEL, padding=1).relu().sin(),
        lambda x: F.conv2d(x, KERNEL).relu().sin(),
        (IMAGE,),
    )
    convolutions = ("aten.conv2d.default", "aten.conv2d.default")
    assert changes(diff, "source") == [("differs", *convolutions, ())]
    assert changes(diff, "aten") == [("differs", *convolutions, ("padding",))]
    assert changes(diff, "layers") == [
        ("differs", "CONVOLUTION", "CONVOLUTION", ("pre_padding", "post_padding"))
    ]
    assert not diff.matches
    assert diff.outputs[0].difference == "has shape (1, 1, 3, 3), not (1, 1, 5, 5)"


def test_an_extra_op_leaves_the_rest_aligned_and_long_runs_are_cut():
    def chain(x, extra):
        for step in range(12):
            x = x.abs() if extra and step == 9 else x
            x = x.sin().cos()
        return x

    diff = poros.diff(lambda x: chain(x, False), lambda x: chain(x, True), (torch.randn(3),))
    assert changes(diff, "layers") == [("only in B", None, "UNARY ABS", ())]
    assert diff.matches  # A cosine of a sine is positive.
    assert "... 15 more alike" in str(diff)


def test_other_weights_show_in_the_layers_and_the_error():
    diff = poros.diff(lambda x: F.conv2d(x, KERNEL), lambda x: F.conv2d(x, KERNEL * 1.25), (IMAGE,))
    assert changes(diff, "layers") == [("differs", "CONVOLUTION", "CONVOLUTION", ("input1",))]
    assert diff.outputs[0].max_error == pytest.approx(0.25)
    assert diff.outputs[0].relative_l2 == pytest.approx(0.25)


def test_weights_in_another_order_differ_though_their_norms_are_equal():
    weight = torch.arange(25.0).reshape(5, 5)
    diff = poros.diff(lambda x: x * weight, lambda x: x * weight.flip(0), (IMAGE,))
    assert changes(diff, "layers") == [("differs", *["ELEMENTWISE PROD"] * 2, ("input1",))]


def test_paddle_and_pytorch_ops_pair_up_by_their_layers():
    def build(paddle, x):
        functional = paddle.nn.functional
        return functional.leaky_relu(functional.max_pool2d(x, 2), 0.25)

    model = record(PaddleCase("diff-pool", build, (IMAGE - 20,))).model
    diff = poros.diff(model, lambda x: F.leaky_relu(F.max_pool2d(x, 2), 0.5))
    assert [(row.status, a.name, b.name) for row, a, b in diff.pairs("source")][1:-1] == [
        ("same", "pd_op.pool2d", "aten.max_pool2d.default"),
        ("differs", "pd_op.leaky_relu", "aten.leaky_relu.default"),
    ]


def test_both_get_the_same_values_whatever_their_inputs_are_called():
    spec = poros.Input(min=(2, 3), opt=(4, 3), max=(8, 3))
    diff = poros.diff(
        lambda x: {"out": x.reshape(x.shape[0] * 3)},
        lambda y: (y.reshape(y.shape[0] * 3),),
        (spec,),
    )
    assert diff.matches and diff.outputs[0].a == "float32[12]"
    assert changes(diff, "aten") == []


def test_outputs_differ_in_number_dtype_and_integer_values():
    diff = poros.diff(lambda x: (x + 1, x * 2, x * 3), lambda x: (x + 2, x * 2.0), torch.arange(4))
    assert [output.difference[:24] for output in diff.outputs] == [
        "differs in 4 of 4 elemen",
        "has dtype float32, not i",
        "lacks this output",
    ]
    assert diff.outputs[0].max_error == pytest.approx(0.25)


def test_rows_that_differ_in_spelling_alone_are_told_apart():
    diff = poros.diff(
        lambda x: F.leaky_relu(F.silu(x) - 1, 0.1),
        lambda x: F.leaky_relu(x * x.sigmoid() - 1, 0.2),
        (IMAGE / 10,),
    )
    assert [row.status for row in diff.values.rows] == ["spelling", "same", "differs"]
    for level, name in (("source", "aten.leaky_relu.default"), ("layers", "ACTIVATION LEAKY_RELU")):
        assert [b.name for row, _, b in diff.pairs(level) if row.in_value] == [name]
    assert diff.tally("source") == "1 of 6 differ in value, 1 in spelling alone"
    assert pickle.loads(pickle.dumps(diff)) == diff


def test_layers_that_are_read_late_are_those_of_the_model_as_it_was():
    a, b, x = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3), torch.randn(2, 3)
    diff = poros.diff(a, b, (x,))
    b.load_state_dict(a.state_dict())
    x.zero_()
    assert "matches its source" in diff.b.agreement and changes(diff, "layers") != []


def test_a_model_that_writes_to_its_input_spoils_nothing():
    x = torch.ones(3)
    assert poros.diff(lambda x: x.add_(1), lambda x: x + 1, (x,)).matches
    assert x.tolist() == [1, 1, 1]
