import json

import pytest
import torch
from torch import nn

import poros_py as poros
from poros_py.testing.paddle import PaddleCase, record


def ops(inspection, level):
    return [op for op in inspection.levels[level] if op.place != "boundary"]


def names(inspection, level):
    return [op.name for op in ops(inspection, level)]


def edges(inspection, level):
    listed = inspection.levels[level]
    return {(listed[each].name, op.name) for op in listed for each in op.operands}


def test_the_three_levels_of_a_convolution_block():
    block = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()).eval()
    found = poros.inspect(block, (torch.randn(1, 2, 5, 5),))
    assert [(op.name, op.place) for op in ops(found, "source")] == [
        ("aten.conv2d.default", "engine"),
        ("aten.batch_norm.default", "folded"),
        ("aten.relu.default", "engine"),
    ]
    assert [op.parent for op in ops(found, "aten")] == [1, 3]
    conv, *_, relu = ops(found, "layers")
    assert (conv.name, conv.result, conv.parent) == ("CONVOLUTION", "float32[1, 4, 5, 5]", 1)
    assert dict(conv.shown())["pre_padding"] == "[1, 1]"
    assert conv.parameters["stride_nd"] == "[1, 1]" and "stride_nd" not in dict(conv.shown())
    assert (relu.name, relu.parent) == ("ACTIVATION RELU", 2)
    assert "matches its source" in found.agreement
    assert json.loads(json.dumps(found.to_dict()))["levels"]["layers"][1]["name"] == "CONVOLUTION"


@pytest.mark.parametrize("precision", ["tf32", "fp32", "fp16"])
def test_layers_are_those_of_the_precision_that_is_named(precision):
    found = poros.inspect(nn.Conv2d(2, 4, 3), (torch.randn(1, 2, 5, 5),), precision=precision)
    convolutions = [op for op in ops(found, "layers") if op.name == "CONVOLUTION"]
    assert convolutions[0].result.startswith("float16" if precision == "fp16" else "float32")
    assert (len(ops(found, "layers")) > 5) == (precision == "fp32")
    assert f"Layers are shown for {precision}" in str(found)


def test_the_graph_holds_together_across_a_fallback(opaque):
    found = poros.inspect(lambda x: opaque(x.sin()).cos() + x, (torch.randn(3),))
    assert edges(found, "layers") == {
        ("input", "UNARY SIN"),
        ("UNARY SIN", "poros_tests.opaque.default"),
        ("poros_tests.opaque.default", "UNARY COS"),
        ("UNARY COS", "ELEMENTWISE SUM"),
        ("input", "ELEMENTWISE SUM"),
        ("ELEMENTWISE SUM", "output"),
    }
    assert ops(found, "source")[1].remark == "in PyTorch: it has no converter"
    assert "2 engines, 1 fallback" in str(found)


def test_blocks_that_name_their_nodes_alike_keep_their_own_layers():
    @torch.jit.script
    def branching(x):
        return x * 2.0 if bool(x.sum() > 0) else x * 3.0

    found = poros.inspect(branching, (torch.randn(3),))
    layers, aten = found.levels["layers"], found.levels["aten"]
    products = [op for op in layers if op.name == "ELEMENTWISE PROD"]
    assert [op.parameters["input1"] for op in products] == ["2", "3"]
    assert [aten[op.parent].parameters["other"] for op in products] == ["2", "3"]
    assert {("input", "ELEMENTWISE PROD"), ("ELEMENTWISE PROD", "cond")} <= edges(found, "layers")
    assert names(found, "source").count("aten::mul") == 2


def test_arithmetic_on_sizes_shows_as_a_parameter():
    spec = poros.Input(min=(2, 2, 3), max=(4, 5, 3))
    found = poros.inspect(lambda x: x.reshape(x.shape[0] * x.shape[1], 3), (spec,))
    (shuffle,) = ops(found, "layers")
    assert (shuffle.result, dict(shuffle.shown())) == (
        "float32[?, 3]",
        {"input1": "computed from sizes"},
    )


def test_a_paddle_op_keeps_its_name_over_several_aten_ops():
    def build(paddle, x):
        return paddle.scale(x, 2.0, 1.0)

    found = poros.inspect(record(PaddleCase("inspect-scale", build, (torch.ones(3),))).model)
    assert names(found, "source") == ["pd_op.scale"]
    assert [op.parent for op in ops(found, "aten")] == [1, 1]


def test_a_wrong_converter_is_reported_and_not_mended(scratch_registry):
    poros.converter(torch.ops.aten.relu.default)(lambda net, x: x.abs())
    found = poros.inspect(torch.relu, (torch.randn(16),))
    assert names(found, "layers") == ["UNARY ABS"]
    assert "differs from its source" in found.agreement
