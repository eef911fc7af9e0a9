"""Scripted, traced, frozen and saved models: their calls, structures, state and source lines."""
# TorchScript reads these functions as they are written.
# ruff: noqa: UP045

import copy
import enum
from typing import NamedTuple, Optional

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import poros_py as poros
from poros_py.frontends.torchscript import load_script
from poros_py.testing import assert_matches, check

IMAGES = poros.Input(min=(2, 3, 8, 8), opt=(2, 3, 12, 10), max=(4, 3, 16, 17))
X = torch.linspace(-2, 3, 6).reshape(2, 3)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True))
        self.dropout = nn.Dropout()
        nn.init.normal_(self.stem[1].running_mean)

    def forward(self, x):
        y = self.dropout(self.stem(x))
        y += x[:, :1]
        n, c, h, w = y.shape
        y = F.interpolate(y, size=(h * 2, w // 2 + 1), mode="bilinear")
        return y.reshape(n * 2, c // 2, -1).mean(-1) / w


def reloaded(model, folder):
    torch.jit.save(model, folder / "my model.pt")
    return folder / "my model.pt"


def traced(model):
    return torch.jit.trace(model, torch.randn(3, 3, 9, 9), check_trace=False)


FORMS = {
    "scripted": lambda model, _: torch.jit.script(model),
    "traced": lambda model, _: traced(model),
    "frozen": lambda model, _: torch.jit.freeze(torch.jit.script(model)),
    "scripted file": lambda model, folder: reloaded(torch.jit.script(model), folder),
    "frozen traced file": lambda model, folder: reloaded(torch.jit.freeze(traced(model)), folder),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_each_form_becomes_one_engine_for_the_whole_range(form, tmp_path):
    model = Net().eval()
    weights = copy.deepcopy(model.state_dict())
    compiled = check(form(model, tmp_path), (IMAGES,))
    assert len(compiled.report.engines) == 1
    x = torch.randn(3, 3, 11, 15)
    assert_matches(compiled(x), model(x))
    assert_matches(dict(model.state_dict()), dict(weights))


@pytest.mark.parametrize("form", ["scripted", "traced", "scripted file"])
def test_a_fallback_names_the_users_line_and_not_pytorchs(form, tmp_path):
    ops = [torch.ops.aten.upsample_bilinear2d, torch.ops.aten.batch_norm]
    compiled = poros.compile(
        FORMS[form](Net().eval(), tmp_path), (torch.randn(1, 3, 8, 8),), torch_ops=ops
    )
    norm, resize = (fallback.source for fallback in compiled.report.fallbacks)
    assert norm.startswith(__file__) and "self.stem(x)" in norm
    assert resize.startswith(__file__) and "F.interpolate" in resize


def traced_sizes(x):
    n, _, h, w = x.shape
    h += 1
    y = F.interpolate(x, scale_factor=1.5, recompute_scale_factor=True)
    rows = torch.div(h * w, 4, rounding_mode="trunc") % 3 + torch.ceil(w / 2).long()
    return y[:, :, :rows] * n, x.flatten(2) / w**0.5, torch.arange(torch._shape_as_tensor(x)[3])


def test_a_trace_keeps_its_arithmetic_on_sizes_symbolic():
    model = traced(traced_sizes)
    compiled = poros.compile(model, (IMAGES,))
    for shape in ((2, 3, 9, 14), (3, 3, 15, 11)):
        x = torch.randn(shape)
        assert_matches(compiled(x), model(x))
    assert not compiled.report.fallbacks


class Found(NamedTuple):
    scores: Tensor
    more: tuple[Tensor, int]


class Mode(enum.Enum):
    SUM = 1
    PRODUCT = 2


class Scale:
    def __init__(self, factor: float):
        self.factor = factor

    def of(self, x: Tensor) -> Tensor:
        return x * self.factor


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.mode, self.scale = Mode.SUM, Scale(3.0)
        self.offsets = {"low": [torch.ones(3), torch.zeros(3)]}

    def forward(
        self,
        parts: list[Tensor],
        named: dict[str, Tensor],
        pair: tuple[Tensor, int],
        mask: Optional[Tensor] = None,
        gain: float = 2.0,
        how: str = "relu",
    ):
        with torch.no_grad():
            future = torch.jit.fork(F.relu, torch.cat(parts))
        y = torch.jit.wait(future) if how == "relu" else torch.cat(parts)
        if mask is not None and mask.dtype == torch.bool:
            y = y.masked_fill(mask, -1.0)
        if self.mode == Mode.SUM and isinstance(y, Tensor):
            y = self.scale.of(y) + self.offsets["low"][0]
        others = {f"{key}!": Scale(gain).of(value) for key, value in named.items()}
        return Found(y, (pair[0] + pair[1], len(parts))), others, [y[0], y[1]], None


@pytest.mark.parametrize("kwargs", [{}, {"mask": X[0] > 0, "gain": 3, "how": "none"}])
def test_arguments_and_results_keep_their_structure(kwargs):
    model, args = Structured(), ([X, -X], {"a": X + 1, "b": X * 2}, (X, 4))
    found, *rest = check(torch.jit.script(model), args, kwargs=kwargs)(*args, **kwargs)
    expected, *expected_rest = model(*args, **kwargs)
    assert_matches((found.scores, found.more, rest), (*expected, expected_rest))


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        (([X], {}), {}, "pair is missing"),
        (([X], {}, (X, 1), None, 1.0, "", 7), {}, "takes 6 inputs .* but got 7"),
        (([X], {}, (X, 1)), {"gains": 1.0}, "not also gains"),
        ((X, {}, (X, 1)), {}, r"parts .* declared as List\[Tensor\]"),
        (([X], {}, (X, 1.5)), {}, r"pair .* declared as Tuple\[Tensor, int\]"),
    ],
)
def test_arguments_that_do_not_fit_are_named(args, kwargs, message):
    with pytest.raises(poros.PorosError, match=message):
        poros.compile(torch.jit.script(Structured()), args, kwargs=kwargs)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 3))
        self.last = torch.ones(2, 3)

    def forward(self, x):
        before = self.last
        self.total.add_(x)
        if x.sum() > 0:
            self.last = x * 2
        return self.total * 2, before


def test_state_carries_over_and_the_model_keeps_its_own():
    model, twin = torch.jit.script(Remembers()), Remembers()
    compiled = poros.compile(model, (X,))
    for x in (X, -X, X + 1, X):
        assert_matches(compiled(x), twin(x))
    assert_matches((model.total, model.last), (torch.zeros(2, 3), torch.ones(2, 3)))


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@torch.jit.ignore
def in_python(x: Tensor) -> Tensor:
    return x + 1


def calls_python(x, training: bool):
    return in_python(x) if training else x.relu()


def test_state_that_is_not_a_tensor_is_refused():
    with pytest.raises(poros.PorosError, match=r"attribute calls at .*self.calls \+= 1"):
        poros.compile(torch.jit.script(Counts()), (X,))


def test_python_is_refused_only_where_it_is_reached():
    model = torch.jit.script(calls_python)
    check(model, (X, False))
    with pytest.raises(poros.PorosError, match=r"in_python\(x\).*calls back into Python"):
        poros.compile(model, (X, True))


def test_hooks_are_refused_rather_than_skipped():
    def doubled(module, inputs: tuple[Tensor], output: Tensor):
        return output * 2

    model = nn.Tanh()
    model.register_forward_hook(doubled)
    with pytest.raises(poros.PorosError, match="forward hooks"):
        load_script(torch.jit.script(model))


def test_a_failing_op_names_its_line():
    with pytest.raises(poros.PorosError, match=r"aten::conv2d at .*self.stem\(x\).* fails"):
        poros.compile(torch.jit.script(Net().eval()), (torch.randn(1, 5, 8, 8),))


def test_files_that_are_not_torchscript_are_told_apart(tmp_path):
    path = reloaded(torch.jit.script(nn.Tanh()), tmp_path)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(poros.PorosError, match="cut short"):
        poros.compile(path, (X,))
    torch.save({"weight": X}, path)
    with pytest.raises(poros.PorosError, match=r"what torch\.save writes"):
        poros.compile(path, (X,))


def test_scripted_attention_avoids_the_fused_kernel():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    check(torch.jit.script(layer), (torch.randn(2, 5, 8),))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["scripted", "traced"])
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small"])
def test_vision_models(name, form):
    model = pytest.importorskip("torchvision").models.get_model(name).eval()
    model = torch.jit.script(model) if form == "scripted" else traced(model)
    compiled = check(model, (poros.Input(min=(1, 3, 64, 64), max=(2, 3, 96, 96)),))
    assert len(compiled.report.engines) == 1
