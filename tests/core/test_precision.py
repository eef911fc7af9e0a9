import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import poros_py as poros
from poros_py.frontends.torchscript import load_script
from poros_py.graph.torch_private import without_traced_tf32
from poros_py.testing import assert_matches, check


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 8))


@pytest.mark.parametrize(
    ("precision", "low", "high"),
    [
        (None, 0, 3e-6),
        ("fp32", 0, 3e-6),
        ("tf32", 3e-5, 3e-3),
        ("fp16", 3e-5, 3e-3),
        ("bf16", 1e-3, 3e-2),
    ],
)
def test_each_precision_has_its_own_error_and_keeps_the_dtypes(precision, low, high):
    model, x = mlp(), torch.randn(64, 64)
    compiled = check(model, (x,), precision=precision)
    assert compiled(x).dtype == torch.float32
    assert low <= compiled.report.agreement[0].relative_l2 <= high


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_half_model_stays_half(dtype):
    x = torch.randn(4, 64, dtype=dtype)
    assert check(mlp().to(dtype), (x,))(x).dtype == dtype


def test_fp32_widens_a_half_model():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8)).half(), torch.randn(4, 64).half()
    with torch.no_grad():
        model[0].weight.mul_(200).mul_(1000)
        model[1].weight.mul_(1e-2)
    compiled = poros.compile(model, (x,), precision="fp32", verify=False)
    assert not model(x).isfinite().all()
    assert_matches(compiled(x), model.float()(x.float()).half(), max_error=1e-3)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_norms_softmax_and_reductions_do_not_overflow(precision):
    linear = nn.Linear(512, 512)

    def model(x):
        y = linear(x).abs() + 100  # Fits fp16 or bf16; its squares and its sum do not.
        by_hand = y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)
        return (
            F.layer_norm(y, (512,)),
            F.group_norm(y[:, :, None], 2),
            F.rms_norm(y, (512,)),
            F.normalize(y),
            by_hand,
            (y * y).mean(-1),
            (y / 100).softmax(-1),
            (y / 50).logsumexp(-1),
            y.sum(),
            y.mean(),
            y.var(-1),
            y.norm(dim=-1),
            y.cumsum(-1),
        )

    bound = {"fp16": 2e-2, "bf16": 1e-1}[precision]
    check(model, (torch.randn(4, 512) * 500,), precision=precision, max_error=bound)


def test_masks_and_epsilons_outside_float16_survive():
    linear = nn.Linear(8, 8)

    def model(x, keep):
        scores = linear(x)
        additive = (1.0 - keep.float()) * torch.finfo(torch.float32).min
        zero = scores * 0
        return (
            (scores + additive).softmax(-1),
            scores.masked_fill(~keep, -1e9),
            zero / (zero + 1e-12),
        )

    keep = torch.rand(4, 8) > 0.5
    keep[0] = False
    check(model, (torch.randn(4, 8), keep), precision="fp16")


def test_a_fallback_gets_the_models_dtype(opaque):
    model, x = mlp(), torch.randn(4, 64)
    compiled = poros.compile(lambda x: opaque(model(x)), (x,), precision="fp16")
    assert compiled.report.engines[0].outputs == ("float32[4, 8]",)


@pytest.mark.poros_gpu
def test_a_convolution_that_falls_back_is_float32_too():
    conv, x = nn.Conv2d(64, 64, 3).cuda(), torch.randn(8, 64, 16, 16, device="cuda")
    compiled = poros.compile(conv, (x,), torch_ops=["conv2d"])
    assert_matches(compiled(x).double(), conv.double()(x.double()), max_error=1e-5)
    assert torch.backends.cudnn.allow_tf32


def test_the_oracle_of_a_trace_does_not_use_tf32():
    switches = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._convolution.default:
                switches.append(args[-1])
            return func(*args, **(kwargs or {}))

    x = torch.randn(1, 2, 4, 4)
    reference = load_script(torch.jit.trace(nn.Conv2d(2, 2, 3), x)).reference
    with Spy():
        expected = reference(x)
        with without_traced_tf32():
            assert_matches(reference(x), expected)
    assert switches == [True, False]
