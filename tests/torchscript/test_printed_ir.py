"""IR text as PyTorch prints it, and as people wrote it for older versions."""

import typing

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poros_py as poros
from poros_py.frontends.torchscript import load_ir
from poros_py.testing import check

X = torch.arange(-3.0, 5).reshape(1, 2, 2, 2)
FORMS = {
    "scripted": torch.jit.script,
    "traced": lambda model: torch.jit.trace(model, X),
    "frozen": lambda model: torch.jit.freeze(torch.jit.script(model)),
}


def graph(inputs, *lines):
    declared = ", ".join(f"{name} : Tensor" for name in inputs.split())
    return "\n  ".join([f"graph({declared}):", *lines, "return (%y)"])


def both(text, *args, **kwargs):
    """What is captured, and what the oracle gives."""
    source = load_ir(text)
    return [source.traceable(*args, **kwargs), source.reference(*args, **kwargs)]


def test_inputs_with_one_base_name_stay_apart():
    lines = "%q : Tensor = aten::div(%x.1, %x.2)", "%y : Tensor = aten::pow(%q, %x_1)"
    text, (a, b, c) = graph("%x.1 %x.2 %x_1", *lines), torch.tensor([[6.0], [2], [3]])
    assert check(text, (a, b, c))(a, b, c).item() == pytest.approx(27)
    assert [each.item() for each in both(text, a, x_1=c, x_2=b)] == [27, 27]


@pytest.mark.parametrize("form", FORMS)
def test_a_module_without_weights(form):
    inner = nn.Sequential(nn.Dropout(), nn.Upsample(scale_factor=2))
    model = nn.Sequential(nn.ReLU(), inner, nn.MaxPool2d(2, 1), nn.Flatten()).eval()
    assert_close(check(str(FORMS[form](model).inlined_graph), (X,))(X), model(X))


@pytest.mark.parametrize("form", FORMS)
def test_a_module_with_weights_says_that_they_are_missing(form):
    text = str(FORMS[form](nn.Sequential(nn.Conv2d(2, 2, 1)).eval()).inlined_graph)
    with pytest.raises(poros.PorosError, match=r"IR text:\d+.*weights are missing.*the module"):
        load_ir(text)


def test_compiling_does_not_keep_torchscript_from_inlining():
    class Layer(nn.Module):
        def forward(self, x):
            return nn.functional.relu(x)

    poros.compile(torch.jit.script(Layer()), (X,))
    assert "prim::Call" not in str(torch.jit.script(nn.Sequential(Layer())).inlined_graph)


def test_a_graph_that_was_not_inlined():
    with pytest.raises(poros.PorosError, match=r"IR text:4 .*inlined_graph"):
        load_ir(str(torch.jit.script(nn.Sequential(nn.ReLU())).graph))


class Pair(typing.NamedTuple):
    picked: torch.Tensor
    scaled: torch.Tensor


class Literals(nn.Module):
    def forward(self, x):
        with torch.no_grad():
            picked = x[torch.tensor([[2, 0], [1, -1]])].clamp(max=float("inf"))
        return Pair(
            picked.fmax(x[0] + float("nan")), x * torch.tensor([0.5], dtype=torch.float64)[None]
        )


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("script", [torch.jit.script, lambda m: torch.jit.trace(m, X.flatten())])
def test_literals_and_types_that_only_the_printer_knows(script):
    text, x = str(script(Literals()).inlined_graph), X.flatten()
    assert_close(both(text, x), [tuple(Literals()(x))] * 2)


A, B = X.view(2, 4), X.view(4, 2) / 4
PAIR = "%pair : Tensor[] = prim::ListConstruct(%a, %b)"
SHORT_CALLS = {
    "einsum": (
        (
            PAIR,
            '%how : str = prim::Constant[value="ij,jk"]()',
            "%y : Tensor = aten::einsum(%how, %pair)",
        ),
        A @ B,
    ),
    "gelu": (["%y : Tensor = aten::gelu(%a)"], nn.functional.gelu(A)),
    "max_pool1d": (
        ("%k : int[] = prim::Constant[value=[2]]()", "%y : Tensor = aten::max_pool1d(%a, %k)"),
        torch.max_pool1d(A, 2),
    ),
    "sum": (["%y : Tensor = aten::sum(%b)"], B.sum()),
}


@pytest.mark.parametrize(("lines", "expected"), SHORT_CALLS.values(), ids=SHORT_CALLS)
def test_arguments_that_are_left_out_take_their_defaults(lines, expected):
    assert_close(both(graph("%a %b", *lines), A, B), [expected] * 2)


def test_an_lstm_cell_without_biases():
    cell = "%y : Tensor, %c : Tensor = aten::lstm_cell(%x, %pair, %w, %u)"
    x, a, b, w, u = inputs = (*torch.randn(3, 2, 3), *torch.randn(2, 12, 3))
    compiled = check(graph("%x %a %b %w %u", PAIR, cell), inputs)
    assert_close(compiled(*inputs), torch.lstm_cell(x, (a, b), w, u)[0])


@pytest.mark.parametrize(("declared", "written"), [("int", 2.3), ("float", 2)])
def test_a_scalar_is_the_number_that_is_written(declared, written):
    constant = f"%n : {declared} = prim::Constant[value={written}]()"
    text, x = graph("%x", constant, "%y : Tensor = aten::mul(%x, %n)"), torch.arange(3)
    untouched = torch._C._create_function_from_graph("f", torch._C.parse_ir(text))
    assert_close([check(text, (x,))(x), untouched(x)], [x * written] * 2)
