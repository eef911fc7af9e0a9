import torch

import poros_py


def test_every_kind_is_listed_with_its_package(poros):
    ops = poros("ops", "--json")["ops"]
    assert {"op": "aten.conv2d.default", "kind": "converter", "package": "poros_py"} in ops
    assert {"op": "pd_op.conv2d", "kind": "Paddle rule", "package": "poros_py"} in ops
    assert {each["kind"] for each in ops} == {"converter", "decomposition", "Paddle rule"}


def test_every_word_must_be_in_a_line(poros):
    lines = poros("ops", "Paddle", "conv3d").stdout.splitlines()
    assert [line.split()[0] for line in lines[1:-1]] == ["pd_op.conv3d", "pd_op.conv3d_transpose"]
    assert poros("ops", "no_such_op").stdout.startswith("0 listed")


def test_a_users_converter_shows_its_package(poros, scratch_registry):
    def relu(net, x):
        return x

    relu.__module__ = "my_ops.activations"
    poros_py.converter(torch.ops.aten.relu.default)(relu)
    assert poros("ops", "aten::relu.", "--json")["ops"] == [
        {"op": "aten.relu.default", "kind": "converter", "package": "my_ops"}
    ]


def test_part_of_a_kind_or_a_package_is_no_match(poros):
    convolutions = poros("ops", "conv", "--json")["ops"]
    assert convolutions and all("conv" in each["op"] for each in convolutions)
    assert all("rule" not in each["kind"] for each in poros("ops", "converters", "--json")["ops"])
    assert poros("ops", "poros", "relu6", "--json")["ops"] == []
    assert len(poros("ops", "poros_py", "Paddle rule", "relu6", "--json")["ops"]) == 1
