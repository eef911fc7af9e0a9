import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.testing import assert_close

import poros_py as poros
from poros_py.testing import check

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

BATCHES = (poros.Input(min=(1, 8), opt=(2, 8), max=(4, 8)),)


def trained(version):
    """A model after quantization-aware training. Version 1 has the fused quantizers."""
    layers = quantization.QuantStub(), nn.Linear(8, 4), nn.ReLU(), quantization.DeQuantStub()
    model = nn.Sequential(*layers)
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    quantization.prepare_qat(model, inplace=True)(torch.randn(32, 8))
    return model.eval()


@pytest.mark.parametrize("version", [0, 1])
def test_quantization_aware_training(version):
    model = trained(version).apply(quantization.disable_observer)
    assert len(check(model, BATCHES, atol=1e-6).report.engines) == 1
    check(model.apply(quantization.disable_fake_quant), (torch.randn(2, 8),))


def test_a_quantizer_that_still_observes():
    x = torch.randn(2, 8) * 3
    with pytest.raises(poros.PorosError, match="disable_observer"):
        poros.compile(trained(0), (x,))
    fused = trained(1)
    compiled = poros.compile(copy.deepcopy(fused), (x,))
    for _ in range(2):
        assert_close(compiled(x), fused(x))


def test_packed_weights_are_refused():
    with pytest.raises(poros.PorosError, match=r"packed.*before convert"):
        poros.compile(quantization.convert(trained(1)), (torch.randn(2, 8),))


def test_quantized_tensors():
    def model(x):
        scales, zeros = torch.linspace(0.01, 0.1, 8).double(), torch.arange(8)
        a = torch.quantize_per_tensor(x, 0.01, 130, torch.quint8)
        b = torch.quantize_per_channel(x, scales.to(x.device), zeros.to(x.device), 1, torch.qint8)
        return a.dequantize(), a.int_repr(), torch.dequantize(b), b.int_repr()

    check(model, BATCHES, atol=1e-6)


@pytest.mark.parametrize("use", [torch.relu, lambda q: q.relu()], ids=["function", "method"])
def test_a_quantized_kernel_is_refused(use):
    def model(x):
        return use(torch.quantize_per_tensor(x, 0.1, 3, torch.quint8)).dequantize()

    with pytest.raises(poros.PorosError, match=r"relu o. a quantized tensor.*before convert"):
        poros.compile(model, (torch.randn(3),))
