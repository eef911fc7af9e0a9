"""Each op that a peer converts has a converter, or is shown to convert by another way."""

import pytest
import torch

import poros_py as poros
from graphs.opinfo.peers import LEFT_OUT, PEERS_OPS
from poros_py.network.registry import registered
from poros_py.testing import check

aten = torch.ops.aten

WITHOUT_A_CONVERTER = {
    "_shape_as_tensor": lambda x: aten._shape_as_tensor(x) * x[0, 0],
    "add_": lambda x: x.sin().add_(x),
    "div_": lambda x: x.sin().div_(3),
    "dropout_": lambda x: aten.dropout_(x.sin(), 0.5, False),
    "frobenius_norm": lambda x: aten.frobenius_norm(x, [0, 1]),
    "hardtanh_": lambda x: aten.hardtanh_(x * 2),
    "leaky_relu_": lambda x: aten.leaky_relu_(x * 2),
    "linalg_cross": lambda x: torch.linalg.cross(x, x.cos()),
    "linalg_norm": lambda x: torch.linalg.norm(x, dim=-1),
    "meshgrid": lambda x: torch.meshgrid(x[0], x[:, 1], indexing="ij"),
    "mul_": lambda x: x.sin().mul_(x),
    "relu6_": lambda x: aten.relu6_(x * 9),
    "relu_": lambda x: x.sin().relu_(),
    "resize_": lambda x: x.T.sin().resize_(2),
    "sigmoid_": lambda x: x.sin().sigmoid_(),
    "sub_": lambda x: x.sin().sub_(x),
    "sym_numel": lambda x: x * aten.sym_numel(x),
    "sym_size": lambda x: x * aten.sym_size(x, 0),
    "tanh_": lambda x: x.sin().tanh_(),
    "vstack": lambda x: torch.vstack([x, x[0]]),
}
# Work on TorchScript's lists and numbers, which tests/torchscript/test_ops.py covers.
INTERPRETED = """Int IntImplicit __getitem__ __round_to_zero_floordiv _set_item append floordiv len
    list size tensor"""


def test_every_op_is_accounted_for():
    converted = {op.overloadpacket.__name__ for op in registered() if op.namespace == "aten"}
    assert set(PEERS_OPS) - converted == {*WITHOUT_A_CONVERTER, *INTERPRETED.split(), *LEFT_OUT}


@pytest.mark.parametrize("op", WITHOUT_A_CONVERTER)
def test_it_converts(op):
    fewest = 4 if op == "resize_" else 1  # PyTorch cannot export it with a size that varies.
    check(WITHOUT_A_CONVERTER[op], (poros.Input(min=(fewest, 3), max=(4, 3)),))
