"""The workaround for ROW_ORDER_MISPLACED."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from poros_py import Input
from poros_py.testing import check
from tests.known_bugs.attended import WIDTH, Attended, blocks

MOVING = {
    "blocks": blocks,
    "einsum": lambda x, w: torch.einsum("ngk,gko->ngo", x.reshape(-1, 4, 32), w.view(4, 32, -1)),
    "scaled": lambda x, w: (x.reshape(-1, 4, 32).transpose(0, 1) * 0.5) @ w.view(4, 32, -1),
    "columns": lambda x, w: w.view(4, -1, 32) @ x.reshape(-1, 4, 32).permute(1, 2, 0),
    "transposed": lambda x, w: w @ x.flatten(0, 1).T,
    "one batch": lambda x, w: w @ x.reshape(1, -1, WIDTH).mT,
    "after a matmul": lambda x, w: (x.flatten(0, 1) @ w).T,
    "as weights": lambda x, w: F.linear(w, x.flatten(0, 1)),
}
KEEPING = {
    "linear": lambda x, w: x @ w,
    "flat": lambda x, w: x.flatten(0, 1) @ w,
    "heads": lambda x, w: x.unflatten(-1, (4, 32)).transpose(1, 2) @ w.view(4, 32, -1),
}


def states(width, is_dynamic):
    ranged = Input(min=(1, 1, width), opt=(2, 24, width), max=(3, 128, width))
    return ranged if is_dynamic else torch.randn(3, 20, width)


@pytest.mark.parametrize("is_dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MOVING)
def test_a_matmul_gets_transposed_rows_in_order(name, is_dynamic, built):
    check(Attended(MOVING[name]), (states(WIDTH, is_dynamic),), precision="fp16", relative_l2=1e-2)
    assert built.layers("SELECT")


@pytest.mark.parametrize("name", KEEPING)
def test_rows_that_stay_first_pay_for_no_barrier(name, built):
    check(Attended(KEEPING[name]), (states(WIDTH, False),), precision="fp16", relative_l2=1e-2)
    assert built and not built.layers("SELECT")


def test_rows_without_attention_pay_for_no_barrier(built):
    weight = torch.randn(WIDTH, WIDTH)
    check(lambda x: blocks(x, weight), (states(WIDTH, False),), precision="fp16", relative_l2=1e-2)
    assert built and not built.layers("SELECT")


@pytest.mark.slow
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_split_matmul_gets_its_rows_in_order(is_dynamic):
    config = transformers.BertConfig(num_hidden_layers=2, vocab_size=100)
    encoder = transformers.BertModel(config).encoder.eval()
    report = check(encoder, (states(768, is_dynamic),), precision="fp16", relative_l2=1e-2).report
    assert "split_k" in report.rewrites
