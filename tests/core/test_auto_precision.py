import io
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poros_py as poros
from poros_py.backend import backend
from poros_py.compiler import Compilation
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.network import Network, Tensor
from poros_py.options import Options
from poros_py.verification.comparison import errors
from poros_py.verification.trial import Trials
from poros_py.verification.verifier import TOLERANCES, Verifier


def error_of(compiled, model, *inputs):
    return errors(compiled(*inputs), model(*inputs))[1]


def raised_lines(compiled):
    return " ".join(each.source for each in compiled.report.kept_in_float32)


class Cancelling(nn.Module):
    """A wide body that is fine in fp16, and a small head whose rounding is magnified."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 8))
        self.lift, self.drop = nn.Linear(8, 8), nn.Linear(8, 8, bias=False)
        nn.init.constant_(self.lift.bias, 100)
        self.drop.weight.data -= self.drop.weight.data.mean(1, keepdim=True)

    def forward(self, x):
        x = self.body(x)
        x = self.lift(x)
        return self.drop(x)


def test_auto_is_fp16_in_one_build_where_that_verifies(builds):
    model, x = Cancelling().body, torch.randn(64, 16)
    compiled = poros.compile(model, (x,), precision="auto")
    assert (compiled.report.precision, len(builds)) == ("fp16", 1)
    assert not compiled.report.kept_in_float32
    assert 3e-5 < error_of(compiled, model, x) < 1e-2


def test_auto_raises_only_the_ops_that_need_it_and_a_file_keeps_them(builds):
    model, x = Cancelling(), torch.randn(64, 16)
    compiled = poros.compile(model, (x,), precision="auto", fallback=False)
    assert (compiled.report.precision, len(builds)) == ("fp16", 2)
    assert "self.drop" in raised_lines(compiled) and "self.body" not in raised_lines(compiled)
    assert error_of(compiled, model, x) < 1e-2
    compiled.save(file := io.BytesIO())
    loaded = poros.load(io.BytesIO(file.getvalue()))
    assert loaded(x).equal(compiled(x))
    assert loaded.report.precision_reason == compiled.report.precision_reason != ""


def test_the_backend_takes_auto_and_a_tolerance(builds):
    model, x = Cancelling(), torch.randn(64, 16)
    fast = torch.compile(model, backend=backend, options={"precision": "auto", "tolerance": 2e-3})
    with torch.no_grad():
        assert 1e-5 < error_of(fast, model, x) < 2e-3
    assert builds[-1].in_float32


def test_a_result_that_underflows_fp16_is_not_excused_as_small():
    weight, x = torch.randn(32, 32), torch.randn(64, 32) * 1e-9

    def model(x):
        return F.linear(x, weight.to(x.device))

    assert error_of(poros.compile(model, (x,), precision="auto"), model, x) < 1e-2


def test_near_ties_are_settled_without_bisection(builds):
    model, x = Cancelling(), torch.randn(64, 16)
    compiled = poros.compile(lambda x: model(x).topk(3), (x,), precision="auto")
    assert len(builds) <= 5 and not any(each.in_torch for each in builds)
    assert (compiled(x)[1] != model(x).topk(3)[1]).float().mean() <= 1e-2


def advised(error):
    return float(re.search(r"(?:tolerance=|one of )([\d.e-]+\d)", str(error.value))[1])


def test_a_tolerance_that_is_too_fine_names_one_that_works():
    model, x = Cancelling().body, torch.randn(64, 16)
    with pytest.raises(poros.PorosError, match="finer than") as error:
        poros.compile(model, (x,), precision="auto", tolerance=1e-9)
    compiled = poros.compile(model, (x,), precision="auto", tolerance=advised(error))
    assert error_of(compiled, model, x) <= advised(error) < 1e-4


class Wavy(nn.Module):
    def forward(self, x):
        return (x * 3e4).sin()


def test_a_model_that_magnifies_its_own_rounding_is_not_bisected(builds, poros_device):
    rest = (nn.Linear(64, 64, bias=False) for _ in range(8))
    model = nn.Sequential(nn.Linear(64, 64), Wavy(), *rest).to(poros_device)
    x = torch.randn(16, 64).to(poros_device)
    with pytest.raises(poros.PorosError, match="magnifies the rounding") as error:
        poros.compile(model, (x,), fallback=False)
    assert len(builds) == 1
    assert not poros.compile(model, (x,), tolerance=advised(error)).report.fallbacks
    builds.clear()
    compiled = poros.compile(model, (x,))
    assert len(builds) == 2 and len(compiled.report.engines[0].ops) >= 8
    assert "magnifies" in compiled.report.fallbacks[0].reason


def test_a_verifier_tries_more_sizes_and_repairs_nothing(scratch_registry):
    @poros.converter(torch.ops.aten.neg.default)
    def neg(net: Network, x: Tensor) -> Tensor:
        return net.where(net.tensor(x.shape[0]).eq(37), x, -x)

    given = CompileInputs.of(torch.neg, (poros.Input(min=(1,), opt=(4,), max=(64,)),), None)
    compilation = Compilation.of(given, Options.of())
    (variant,), (executable,) = compilation.captured.variants, compilation.executables
    verifier = Verifier(compilation.captured, 0, trials := Trials(given, variant), TOLERANCES, {})
    assert verifier.first_mismatch(executable) is None
    more = trials.at([dict.fromkeys(variant.ranges, 37)])
    assert "float32[37]" in str(verifier.first_mismatch(executable, more))
    assert len(verifier.agreement) == 3
