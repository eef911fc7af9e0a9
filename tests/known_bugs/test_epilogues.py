"""The workarounds for the faults of a matmul's epilogue."""

import pytest
import torch

from poros_py import Input
from poros_py.testing import check
from tests.known_bugs.epilogue import ENDINGS, Epilogue, quarters


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_an_epilogue(ending, precision):
    check(Epilogue(ending), (quarters(60, 64),), precision=precision)


@pytest.mark.parametrize(("ending", "precision"), [("scaled", "fp16"), ("scaled relu", "tf32")])
def test_a_float_epilogue_pays_for_no_barrier(ending, precision, built):
    check(Epilogue(ending), (quarters(60, 64),), precision=precision)
    assert built.layers("UNARY") == 2
    assert not built.layers("SELECT")


def test_an_mlp_keeps_its_bare_layers(built):
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU(), torch.nn.Linear(16, 8))
    check(model.eval(), (torch.randn(60, 16),), precision="fp16")
    assert built.layers("ACTIVATION") == 1
    assert not built.layers("UNARY")


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_a_scaled_batch_of_dot_products(precision):
    check(lambda x: x @ x.mT * 2, (torch.randn(4, 1, 16),), precision=precision)


@pytest.mark.parametrize("rows", [1, 5])
def test_a_scaled_batch_with_dynamic_rows(rows, built):
    a = Input(min=(4, 1, 64), opt=(4, rows, 64), max=(4, 9, 64))
    check(lambda a, b: a @ b * 2, (a, torch.randn(4, 64, 33)), precision="fp16")
    assert built.layers("SELECT")


def test_attention_of_any_length_pays_for_no_barrier(built):
    x = Input(min=(4, 1, 64), opt=(4, 20, 64), max=(4, 32, 64))
    check(lambda x: (x @ x.mT / 8).softmax(-1) @ x, (x,), precision="fp16")
    assert built and not built.layers("SELECT")
