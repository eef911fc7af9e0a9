import pytest
import torch
from torch import nn

import poros_py as poros
from poros_py.network import Network, Tensor
from poros_py.testing import assert_matches, check

aten = torch.ops.aten


@pytest.fixture
def wrong_sin(scratch_registry):
    @poros.converter(aten.sin.default)
    def sin(net: Network, x: Tensor) -> Tensor:
        return x - x * x * x / 6


def wavy(x):
    y = (x * 2).tanh() + x
    y = y.sin()
    return y.exp() - 1


def test_a_mismatch_names_the_op_and_its_line(wrong_sin):
    message = r"first op that diverges is aten.sin.default at .*py:\d+: y = y.sin\(\)"
    with pytest.raises(poros.PorosError, match=message):
        poros.compile(wavy, (torch.randn(16),), fallback=False)


def test_with_fallback_the_op_stays_in_pytorch(wrong_sin):
    x = torch.randn(16)
    compiled = poros.compile(wavy, (x,))
    (fallback,) = compiled.report.fallbacks
    assert fallback.op == "aten.sin.default"
    assert "first to diverge" in fallback.reason
    assert_matches(compiled(x), wavy(x))


def test_without_verification_nothing_is_compared(wrong_sin):
    report = poros.compile(wavy, (torch.randn(16),), verify=False).report
    assert (report.fallbacks, report.agreement) == ([], [])


@pytest.mark.parametrize("end", [1, 9])
def test_a_fault_at_one_end_of_the_range_is_found(scratch_registry, end):
    @poros.converter(aten.neg.default)
    def neg(net: Network, x: Tensor) -> Tensor:
        return net.where(net.tensor(x.shape[0]).eq(end), x, -x)

    with pytest.raises(AssertionError, match=rf"float32\[{end}\].*aten.neg"):
        check(torch.neg, (poros.Input(min=(1,), opt=(4,), max=(9,)),))


class Overflowing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.grow, self.shrink = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.grow.weight.data *= 1e4
        self.shrink.weight.data *= 1e-2

    def forward(self, x):
        x = self.first(x) * 100
        x = self.grow(x).relu()
        return self.shrink(x)


def test_an_overflow_names_the_op():
    with pytest.raises(poros.PorosError, match=r"overflows float16 is aten.linear.*self.grow"):
        poros.compile(Overflowing(), (torch.randn(4, 8),), precision="fp16", fallback=False)


def test_an_overflow_is_kept_in_float32():
    model, x = Overflowing(), torch.randn(4, 8)
    compiled = poros.compile(model, (x,), precision="fp16")
    report = compiled.report
    assert (len(report.engines), report.fallbacks) == (1, [])
    assert "overflows float16" in str(report)
    assert not any("self.first" in each.source for each in report.kept_in_float32)
    assert_matches(compiled(x), model(x), max_error=5e-3)


def test_what_a_trace_cannot_see_is_refused():
    counter = iter(range(100))
    with pytest.raises(poros.PorosError, match="a trace cannot see"):
        poros.compile(lambda x: x + next(counter), (torch.randn(3),))


def test_samples_that_the_model_refuses():
    spec = poros.Input(min=(1, 3, 3), max=(2, 3, 3))
    with pytest.raises(poros.PorosError, match=r"itself fails.*example="):
        poros.compile(torch.linalg.cholesky, (spec,))


def test_rounding_errors_that_add_up_move_the_rest_to_float32():
    layers = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(12)))
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    compiled = poros.compile(
        lambda x: (layers(x) * 500).sin(), (torch.randn(8, 32),), precision="fp16"
    )
    assert not compiled.report.fallbacks
    assert "added up" in compiled.report.kept_in_float32[-1].reason
