import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poros_py as poros
from poros_py.network.binding import IS_RTX
from poros_py.simulator.layers.common import EVALUATORS
from poros_py.verification.comparison import errors


@pytest.fixture
def fp16_sums(monkeypatch):
    """Has the simulator round an fp16 matmul's sum after every 16 terms, as tensor cores do."""
    exact = EVALUATORS["MATRIX_MULTIPLY"]

    def rounding(layer, a, b):
        if a.dtype != torch.float16:
            return exact(layer, a, b)
        pieces = a.split(16, -1), b.split(16, -1 if layer["op1"] == "TRANSPOSE" else -2)
        return [sum(exact(layer, *pair)[0] for pair in zip(*pieces, strict=True))]

    monkeypatch.setitem(EVALUATORS, "MATRIX_MULTIPLY", rounding)


def error_of(compiled, model, *inputs):
    return errors(compiled(*inputs), model(*inputs))[1]


def long_sum():
    """In fp16 throughout: next to casts from and to float32, TensorRT adds in float32 unasked."""
    return nn.Linear(4096, 256, bias=False).half(), torch.randn(256, 4096).half()


def test_the_option_brings_a_long_sum_to_the_error_of_its_operands(fp16_sums):
    model, x = long_sum()
    compiled = poros.compile(model, (x,), precision="fp16", accumulate_fp32=True)
    assert error_of(compiled, model, x) < 4e-4
    assert error_of(poros.compile(model, (x,), precision="fp16"), model, x) > 6e-4


def test_it_is_the_first_repair(fp16_sums):
    model, x = long_sum()
    compiled = poros.compile(model, (x,), precision="auto", tolerance=5e-4)
    assert (compiled.report.precision, compiled.report.kept_in_float32) == ("fp16", [])
    assert "accumulate in float32" in compiled.report.precision_reason
    assert error_of(compiled, model, x) < 4e-4


def test_every_kind_of_matmul_builds_with_it():
    lstm, w = nn.LSTM(16, 16).eval(), torch.randn(16, 16)

    def model(x):
        y = lstm(x)[0]
        return y @ w[0], torch.einsum("abc,abd->acd", y, x), torch.addmm(w[0], y[0], w)

    rows = poros.Input(min=(1, 1, 16), max=(5, 3, 16))
    compiled = poros.compile(model, (rows,), precision="fp16", accumulate_fp32=True, ladder=False)
    assert (compiled.report.fallbacks, compiled.report.kept_in_float32) == ([], [])


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(128, 2048, bias=False), nn.Linear(128, 2048, bias=False)

    def forward(self, x):
        x = F.scaled_dot_product_attention(x, x, x).transpose(1, 2).flatten(2)
        return F.silu(self.gate(x)) * self.up(x)


@pytest.mark.skipif(not IS_RTX, reason="It reads the text in TensorRT-RTX's plans.")
def test_weights_stay_in_fp16_and_attention_stays_one_kernel(tmp_path):
    model, x, plans = Decoder().half(), torch.randn(1, 2, 32, 64).half(), {}
    for accumulates in (False, True):
        poros.compile(model, (x,), accumulate_fp32=accumulates).export_plan(tmp_path / "plan")
        plans[accumulates] = (tmp_path / "plan").read_bytes()
    assert len(plans[True]) < len(plans[False]) + model.up.weight.nbytes / 2
    assert b"_gemm_mha" in plans[True]
    assert plans[True].count(b"hmma_fp32_traits") > plans[False].count(b"hmma_fp32_traits")
