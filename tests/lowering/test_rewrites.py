"""Each rewrite is made where it should be, and changes no result, in PyTorch or in an engine."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poros_py as poros
from poros_py.compiler import Compilation
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.graph.evaluation import run_graph
from poros_py.lowering import rewrites
from poros_py.lowering.rewrites import barriers, gelu
from poros_py.options import Options
from poros_py.testing import assert_matches, check
from poros_py.verification.trial import trials_for

HALF = torch.float16


class Calls(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def half(*shape):
    return torch.randn(shape).half()


def images(low, high):
    return poros.Input(min=low, max=high, dtype=HALF)


def attend(query, key, value, x, keep):
    def heads(layer):
        return layer(x).view(*x.shape[:2], -1, 16).transpose(1, 2)

    everyone = torch.ones(x.shape[1], 1, dtype=torch.bool, device=x.device)
    mask = (everyone & keep[:, None, None]).expand(-1, 1, x.shape[1], -1)
    return F.scaled_dot_product_attention(
        heads(query), heads(key), heads(value), mask, enable_gqa=True
    )


def attention(key_width=32, bias=True):
    layers = (nn.Linear(32, width, bias) for width in (32, key_width, key_width))
    keep = torch.tensor([[True] * 5 + [False] * 3, [False] * 3 + [True] * 5])
    return Calls(attend, *layers), half(2, 8, 32), keep


def padded(first=0, shift=0):
    """A padding mask as transformers spells it, for a dynamic length."""

    def attend(x):
        queries = (torch.arange(x.shape[2], device=x.device) + shift)[None, None, :, None]
        mask = x.new_ones((), dtype=torch.bool) & (queries >= first) & (x[:, :1, None, :, 0] > 0)
        return F.scaled_dot_product_attention(x, x.flip(1), x, mask)

    return Calls(attend), images((1, 2, 2, 16), (3, 2, 9, 16))


def masked(make_mask, length=8):
    def attend(x):
        positions = torch.arange(length, device=x.device)
        mask = make_mask(positions[:, None] - positions, x)
        y = F.scaled_dot_product_attention(x, x.flip(1), x, mask, scale=0.2)
        return F.scaled_dot_product_attention(y, x, x.flip(1), attn_mask=mask)

    return Calls(attend), half(5, 2, length, 16)


def for_each_text(behind, x):
    """As transformers spells it. At a length of 512, it is too large to fold."""
    return (behind >= 0) & torch.ones(len(x), 1, 1, 1, dtype=torch.bool, device=x.device)


def packed(split, width=96):
    def attend(layer, x):
        return F.scaled_dot_product_attention(*split(layer(x)), enable_gqa=True)

    return Calls(attend, nn.Linear(32, width)), images((1, 2, 32), (3, 9, 32))


def as_heads(*parts):
    return [each.unflatten(2, (-1, 16)).transpose(1, 2) for each in parts]


def keys_first(y):
    key, query, value = y.split([16, 64, 16], -1)
    return as_heads(query, key, value)


def last_block(dim):
    def classify(first, norm, second, x):
        y = x + second(F.gelu(first(norm(x))))
        return norm(y).select(dim, -2)

    return Calls(classify, nn.Linear(16, 32), nn.LayerNorm(16), nn.Linear(32, 16))


def excite(width, *layers):
    middle = (nn.Conv2d(16, width, 1), *layers, nn.Conv2d(width, 16, 1))
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), *middle)


def upscale(factor, bias=True):
    return nn.Sequential(nn.Conv2d(8, 8 * factor**2, 3, 1, 1, bias=bias), nn.PixelShuffle(factor))


def after_linear(function):
    return Calls(lambda layer, x: function(layer(x) * 1), nn.Linear(8, 8)), half(2, 5, 8) * 4


def gelu_by_tanh(x, cubic=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * x**3)))


def large_mean(mean):
    return Calls(lambda conv, x: mean(conv(x).relu()), nn.Conv2d(8, 64, 1))


CASES = {
    "written_out_gelu": [
        lambda: after_linear(lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))),
        lambda: after_linear(gelu_by_tanh),
    ],
    "unused_rows": [
        lambda: (last_block(1), images((1, 2, 16), (3, 9, 16))),
        lambda: (last_block(0), half(3, 4, 16)),
    ],
    "causal_mask": [
        lambda: masked(for_each_text, 512),
        lambda: masked(lambda behind, x: (behind >= 0).to(x.dtype).log()),
    ],
    "narrow_mask": [attention, padded],
    "merged_heads": [lambda: attention(key_width=16, bias=False)],
    "packed_heads": [
        lambda: packed(keys_first),
        lambda: packed(lambda y: y.unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4).unbind()),
    ],
    "gelu_in_product": [
        lambda: (nn.Sequential(nn.Linear(8, 16), nn.GELU()), images((1, 1, 8), (3, 9, 8))),
        lambda: (nn.Sequential(nn.Linear(8, 16, False), nn.GELU("tanh")), half(8) * 9),
    ],
    "patches_as_product": [
        lambda: (nn.Conv2d(3, 8, (4, 5), (4, 5)), images((1, 3, 4, 5), (2, 3, 14, 17))),
        lambda: (
            Calls(lambda f, x: f(x).permute(0, 2, 3, 1), nn.Conv2d(1, 8, 4, 4)),
            half(2, 1, 8, 9),
        ),
    ],
    "taps_as_channels": [
        lambda: (nn.Conv2d(3, 64, 7, 2, 3), images((1, 3, 5, 5), (2, 3, 18, 21))),
        lambda: (nn.Conv2d(4, 64, (2, 3), (1, 3), (1, 0), bias=False), half(1, 4, 9, 11)),
        lambda: (
            nn.Conv3d(3, 64, (3, 5, 7), (1, 2, 2), (1, 2, 3)),
            images((1, 3, 2, 5, 5), (2, 3, 3, 8, 11)),
        ),
    ],
    "padded_channels": [
        lambda: (excite(3, nn.SiLU()), half(2, 16, 3, 3)),
        lambda: (
            nn.Sequential(nn.Conv2d(8, 10, 3, 2, 1), nn.ReLU(), nn.Conv2d(10, 8, 2)),
            half(1, 8, 7, 7),
        ),
        lambda: (
            nn.Sequential(nn.Conv2d(8, 80, 1), nn.ReLU(), nn.Conv2d(80, 8, 3)),
            half(1, 8, 4, 4),
        ),
    ],
    "one_position": [lambda: (excite(8), images((1, 16, 1, 1), (4, 16, 5, 5)))],
    "product_per_tap": [
        lambda: (nn.Sequential(nn.Conv2d(256, 16, 3, 2, 1), nn.ReLU()), half(2, 256, 5, 6)),
        lambda: (nn.Conv2d(352, 8, (2, 3), (1, 2), (0, 2), bias=False), half(1, 352, 4, 5)),
        lambda: (nn.Conv2d(256, 8, 3, padding=(9, 8), dilation=(9, 12)), half(1, 256, 30, 31)),
        lambda: (nn.Conv2d(32, 3, 3, padding=1), half(2, 32, 128, 257)),
    ],
    "product_per_row": [
        lambda: (nn.Sequential(nn.Conv3d(160, 32, 3, 1, 1), nn.ReLU()), half(2, 160, 2, 4, 5)),
        lambda: (nn.Conv2d(704, 32, (3, 2), (1, 2), (2, 0), bias=False), half(1, 704, 20, 21)),
    ],
    "shuffled_weights": [
        lambda: (upscale(3), images((1, 8, 2, 3), (3, 8, 6, 7))),
        lambda: (upscale(2, bias=False), half(2, 8, 4, 5)),
    ],
    "split_k": [
        lambda: (nn.Linear(2048, 24), images((1, 20, 2048), (5, 30, 2048))),
        lambda: (nn.Linear(2080, 8, bias=False), half(49, 2080)),
    ],
    "mean_as_product": [
        lambda: (large_mean(nn.AdaptiveAvgPool2d(1)), images((1, 8, 30, 70), (8, 8, 30, 70))),
        lambda: (large_mean(lambda x: x.mean((-1, 2))), half(1, 8, 128, 128) + 40),
    ],
}
NEAR_MISSES = {
    "written_out_gelu": lambda: after_linear(lambda x: gelu_by_tanh(x, 0.0448)),
    "unused_rows": lambda: (
        Calls(lambda f, x: ((y := f(x))[:, 0], y), nn.Linear(8, 8)),
        half(2, 3, 8),
    ),
    "causal_mask": lambda: masked(lambda behind, _: (behind >= 0) & (behind < 7)),
    "packed_heads": lambda: packed(lambda y: as_heads(*y.chunk(4, -1)[1:]), 128),
    "patches_as_product": lambda: (nn.Conv2d(3, 8, 4, 4, 1), half(1, 3, 8, 8)),
    "taps_as_channels": lambda: (nn.Conv2d(3, 64, 3, dilation=2), half(1, 3, 8, 8)),
    "one_position": lambda: (nn.Conv2d(8, 8, 1, padding=1), half(1, 8, 1, 1)),
    "product_per_tap": lambda: (nn.Conv2d(512, 16, 3, groups=2), half(1, 512, 4, 4)),
    "product_per_row": lambda: (nn.Conv3d(160, 32, 3, 2, 1), half(1, 160, 4, 4, 4)),
    "shuffled_weights": lambda: (
        Calls(lambda f, x: (F.pixel_shuffle(y := f(x), 2), y), nn.Conv2d(8, 32, 1)),
        half(1, 8, 3, 3),
    ),
    "split_k": lambda: (nn.Linear(2048, 8), half(1, 2048)),
}


def lowered(model, *inputs, precision=None, torch_ops=frozenset()):
    request = CompileInputs.of(model, inputs, None)
    return Compilation.of(
        request, Options.of(precision=precision, torch_ops=torch_ops, executor="simulator")
    )


def test_every_rewrite_has_a_case():
    assert {each.__name__ for each in rewrites.BEFORE_PRECISION + rewrites.AFTER_PRECISION} == set(
        CASES
    )


@pytest.mark.parametrize(("name", "index"), [(n, i) for n in CASES for i in range(len(CASES[n]))])
def test_a_rewrite_is_made_and_changes_nothing(name, index):
    model, *inputs = CASES[name][index]()
    compilation = lowered(model.half(), *inputs)
    for variant, executable in zip(
        compilation.captured.variants, compilation.executables, strict=True
    ):
        for trial in trials_for(compilation.given, variant):
            (result,) = run_graph(
                executable.program.graph, trial.inputs, trial.sizes, lambda *_: None
            )
            assert_matches(result, trial.expected, max_error=3e-3)
    assert name in check(model, inputs).report.rewrites


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    model, *inputs = NEAR_MISSES[name]()
    assert name not in lowered(model.half(), *inputs).executables[0].program.rewrites


@pytest.mark.parametrize("hiding", [{"first": 1}, {"shift": -1}])
def test_a_mask_that_hides_a_query_is_not_narrowed(hiding):
    model, x = padded(**hiding)
    assert "narrow_mask" not in check(model, (x,)).report.rewrites


@pytest.mark.parametrize(
    "name", ["taps_as_channels", "padded_channels", "product_per_tap", "product_per_row"]
)
def test_a_nan_reaches_no_further(name):
    model, x = CASES[name][1]()
    x[0, 1, 2, 3] = math.nan
    model = (
        model if name != "padded_channels" else nn.Sequential(model[0], nn.SiLU(), model[2])
    ).half()
    assert 0 < model(x).isnan().sum() < model(x).numel()
    assert name in check(model, (x,)).report.rewrites


@pytest.mark.parametrize(
    ("name", "index"),
    [("taps_as_channels", 2), ("shuffled_weights", 0), ("split_k", 0), ("mean_as_product", 0)],
)
def test_the_batch_ladder_sees_through_a_rewrite(name, index):
    model, x = CASES[name][index]()
    low, opt, high = ((batch, *x.max[1:]) for batch in (1, 8, 16))
    x = poros.Input(min=low, opt=opt, max=high, dtype=HALF)
    report = poros.compile(model.half(), (x,), executor="simulator", verify=False).report
    assert name in report.rewrites
    assert report.engines[0].padded, report.profile_notes


@pytest.mark.poros_gpu
def test_a_mean_of_many_like_values_is_not_summed_in_fp16():
    model = Calls(lambda conv, x: conv(x).relu().mean((2, 3)), nn.Conv2d(8, 2048, 1)).half().cuda()
    x = 1 + half(4, 8, 64, 64).cuda() / 10
    compiled = poros.compile(model, (x,), verify=False)
    assert "mean_as_product" in compiled.report.rewrites
    assert_matches(compiled(x), model(x), max_error=5e-3)


def test_rewrites_follow_the_precision_and_spare_what_stays_in_pytorch():
    model, x = nn.Conv2d(3, 8, 4, 4), torch.randn(1, 3, 8, 8)
    assert lowered(model, x).executables[0].program.rewrites == []
    assert lowered(model, x, precision="bf16").executables[0].program.rewrites == [
        "patches_as_product"
    ]
    for op in ("aten.conv2d", "aten.linear"):
        assert (
            not lowered(model, x, precision="fp16", torch_ops={op}).executables[0].program.rewrites
        )


@pytest.mark.parametrize("kind", gelu.POLYNOMIALS)
def test_the_polynomials_are_gelu(kind):
    x = torch.cat([torch.linspace(-12, 12, 100_001), torch.tensor([-65504.0, 65504.0])])[:, None]
    ours = gelu._fused(x, torch.ones(1, 1), None, kind)
    assert_matches(ours, F.gelu(x, approximate=kind), atol=5e-6)


def test_wide_pointwise_convolutions_are_kept_apart(monkeypatch):
    monkeypatch.setattr(barriers, "MERGES_POINTWISE_CONVOLUTIONS", SimpleNamespace(is_present=True))
    model = nn.Sequential(nn.Conv2d(8, 256, 1), nn.Conv2d(256, 256, 1)).half()
    assert "aten.isnan.default" in check(model, (half(1, 8, 3, 3),)).report.engines[0].ops


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
@pytest.mark.parametrize(
    ("combine", "is_kept_apart"),
    [(lambda y, x: F.silu(y) + x, True), (torch.mul, True), (lambda y, x: (y + x).relu(), False)],
)
def test_a_dynamic_convolution_combined_with_another_tensor(combine, is_kept_apart, precision):
    def block(stem, inner, x):
        first, second = F.silu(stem(x)).chunk(2, 1)
        return torch.cat([first, second, combine(inner(second), second)], 1)

    model = Calls(block, nn.Conv2d(8, 64, 3, 2, 1), nn.Conv2d(32, 32, 3, padding=1))
    dynamic = poros.Input(min=(1, 8, 16, 16), opt=(2, 8, 24, 32), max=(4, 8, 40, 40))
    ops = check(model, (dynamic,), precision=precision).report.engines[0].ops
    assert ("aten.isnan.default" in ops) == is_kept_apart


@pytest.mark.parametrize("layer", [nn.Conv2d(16, 16, 1), nn.Linear(16, 16)], ids=["conv", "linear"])
def test_a_product_is_kept_apart_from_its_own_input(layer):
    model = Calls(lambda layer, x: (y := x.tanh()) + F.silu(layer(y)), layer).half()
    assert "aten.isnan.default" in check(model, (half(2, 16, 5, 16),)).report.engines[0].ops


def scaled(conv, norm, x):
    by_channel = torch.arange(1.0, 5.0, device=x.device).reshape(4, 1, 1)
    return (norm(0.5 * conv(x) + 1) - by_channel) / by_channel


@pytest.mark.parametrize(
    ("function", "precision", "ops"),
    [
        (scaled, "tf32", 1),
        (scaled, None, 6),
        (lambda conv, _, x: 2 - conv(x), "tf32", 2),
        (lambda conv, _, x: conv(x) * torch.arange(4.0, device=x.device), "tf32", 2),
        (lambda conv, _, x: (y := conv(x)) * 2 + y, "tf32", 3),
        (lambda conv, _, x: conv(x * 1e3) * 1e-4, "fp16", 5),
    ],
)
def test_scales_and_shifts_of_channels_fold_into_a_convolution(function, precision, ops):
    norm = nn.BatchNorm2d(4).eval()
    for statistic in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(statistic, 0.5, 2)
    model = Calls(function, nn.Conv2d(4, 4, 3), norm)
    assert (
        len(check(model, (torch.randn(1, 4, 6, 6),), precision=precision).report.engines[0].ops)
        == ops
    )
