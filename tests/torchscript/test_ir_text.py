import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import poros_py as poros
from poros_py.frontends.torchscript import ir_text, load_ir
from poros_py.testing import assert_matches, check, ir_for

aten = torch.ops.aten

TEXT = """\
graph(%x : Float(2, 3),
      %n : int):
  %true : bool = prim::Constant[value=1]()
  %two : float = prim::Constant[value=2]()  # Written as an int.
  %y : Tensor = prim::Loop(%n, %true, %x)
    block0(%i : int, %before : Tensor):
      %first : bool = aten::Bool(%i)
      %after : Tensor = prim::If(%first)
        block0():
          %doubled : Tensor = aten::mul(%before, %two)
          -> (%doubled)
        block1():
          %sine : Tensor = aten::sin(%before)
          -> (%sine)
      -> (%true, %after)
  return (%y, %two)
"""
X = torch.arange(6.0).reshape(2, 3)
EXPECTED = (X.sin() * 4, 2.0)

SPELLINGS = {
    "as printed": TEXT,
    "flush left": re.sub(r"(?m)^ +", "", TEXT),
    "in a docstring": "\n" + re.sub(r"(?m)^", " " * 12, TEXT),
    "tabs": TEXT.replace("  ", "\t"),
    "ragged": "\n".join(" " * (i * 7 % 5) + s.strip() for i, s in enumerate(TEXT.splitlines())),
    "from Windows": "\ufeff" + TEXT.replace("\n", " \r\n\r\n"),
    "with a title": "# Doubles (twice\n" + TEXT.rstrip(),
}


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_layout_makes_no_difference(text):
    source = load_ir(text)
    assert_matches(source.traceable(X, 3), EXPECTED)
    assert_matches(source.reference(X, n=3), EXPECTED)


def test_a_file_as_windows_saves_it(tmp_path):
    path = tmp_path / "my graph.ir"
    path.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert_matches(check(path, (X, 3))(X, 3), EXPECTED)


def graph(*lines, inputs="%x : Tensor", result="%y"):
    return "\n".join([f"graph({inputs}):", *lines, f"return ({result})"])


def test_declared_shapes_stand_in_for_examples():
    compiled = check(graph("%y : Tensor = aten::relu(%x)", inputs="%x : Float(2, 3)"))
    assert_matches(compiled(X - 2), (X - 2).relu())


def test_a_printed_trace_can_be_read_back():
    traced = torch.jit.trace(lambda x: (x * 0.5).view(x.size(0) * 3, -1) - 2, X)
    assert_matches(load_ir(str(traced.graph)).traceable(X), traced(X))


def test_a_fallback_names_its_line():
    text = graph("", "%a : Tensor = aten::relu(%x)", "%y : Tensor = aten::sin(%a)")
    [fallback] = poros.compile(text, (X,), torch_ops=[aten.sin.default]).report.fallbacks
    assert fallback.source == "IR text:4"


MALFORMED = [
    ("", "is empty"),
    ("def forward(x):\n  return x", "IR text:1 should start with"),
    ("graph(%x : Tensor):\n%y : Tensor = aten::relu(%x)", "not valid TorchScript IR"),
    (graph("%y : Tensor = aten::relu(%x"), "IR text:3 is not valid"),
    (graph("%y : Tensor = aten::relu(%z)"), "IR text:2 .*variable with name 'z'"),
    (graph("%y : Tensor = aten::relu(%x))"), "IR text:2 closes what"),
    (graph("%y : Tensor = aten::rellu(%x)"), "IR text:2: aten::rellu is not an op.*aten::relu"),
    (graph("%y : Tensor = mine::fused(%x)"), "IR text:2: mine::fused is not an op"),
    (graph("%y : Tensor = aten::relu(%x, %x)"), r"IR text:2: .* not take \(Tensor, Tensor\)"),
    (graph("%y : Tensor = aten::softmax(%x)"), "IR text:2: .*every argument.*int dim"),
    (graph("%y : Tensor, %z : Tensor = aten::relu(%x)"), "IR text:2"),
    (graph("%y : int = prim::Constant[value=1.5]()"), "IR text:2: the constant is not"),
    (graph("%y : Tensor = prim::Constant[value=<Tensor>]()"), "IR text:2 stands for a tensor"),
    (graph("%y : int[] = prim::ListConstruct(%x)"), "IR text:2: .*does not fit"),
    (graph("%y : Tensor = prim::If(%x)"), "IR text:2: the blocks"),
    (graph('%y : Tensor = prim::GetAttr[name="w"](%x)'), "IR text:2: .*needs a module"),
    (graph(result="%x") + "\nreturn (%x)", "IR text:3 comes after"),
    (graph(result=""), "returns nothing"),
    (graph("%y : " + "(" * 5000), "IR text:2 nests over"),
    (graph(*["block0():"] * 5000), "nests over"),
    (" " * (ir_text.MAX_CHARACTERS + 1), "the limit is"),
]


@pytest.mark.parametrize(("text", "message"), MALFORMED, ids=range(len(MALFORMED)))
def test_malformed_text_is_refused_with_its_line(text, message):
    with pytest.raises(poros.PorosError, match=message) as refusal:
        load_ir(text)
    assert "\n" not in str(refusal.value)


TOKENS = re.findall(r"%\w+|\w+|\s+|.", TEXT)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.integers(0, len(TOKENS) - 1), st.sampled_from(["", *TOKENS]), max_size=2))
def test_a_typing_slip_gives_a_clear_error_or_what_torchscript_gives(slips):
    try:
        source = load_ir("".join(slips.get(index, token) for index, token in enumerate(TOKENS)))
        result = source.traceable(X, 3)
    except poros.PorosError:
        assert any(TOKENS[index] != token for index, token in slips.items())
        return
    assert_matches(result, source.reference(X, 3))


CALLS = [
    (aten.add.Tensor, (X, X + 1), {"alpha": 2.5}),
    (aten.sum.dim_IntList, (X, []), {"dtype": torch.float64}),
    (aten.cat.default, ([X, X * 2], -1), {}),
    (aten.index.Tensor, (X, [None, torch.tensor([2, 0])]), {}),
    (aten.gelu.default, (X,), {"approximate": "tanh"}),
    (aten.clamp.default, (X, -float("inf"), 1e-7), {}),
    (aten.max_pool2d.default, (X[None], 2), {}),
    (aten.topk.default, (X, 2), {"largest": False}),
    (aten.split.Tensor, (X, 2, 1), {}),
    (aten.full.default, ([2], 1.5), {"device": torch.device("cpu")}),
    (aten.clone.default, (X,), {"memory_format": torch.contiguous_format}),
]


@pytest.mark.parametrize(("op", "args", "kwargs"), CALLS, ids=[str(call[0]) for call in CALLS])
def test_generated_text_makes_the_call(op, args, kwargs):
    flat = [each for arg in args for each in (arg if isinstance(arg, list) else [arg])]
    tensors = [each for each in flat if isinstance(each, torch.Tensor)]
    source = load_ir(ir_for(op, *args, **kwargs))
    assert_matches(source.reference(*tensors), op(*args, **kwargs))
    assert_matches(source.traceable(*tensors), op(*args, **kwargs))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ((aten.relu, X), "not one overload"),
        ((aten.relu.default, X, X), "do not fit"),
        ((aten.softmax.int, X), "dim is missing"),
        ((aten.softmax.int, X, 0.5), "declared as int"),
    ],
)
def test_the_builder_refuses_arguments_that_do_not_fit(call, message):
    with pytest.raises(poros.PorosError, match=message):
        ir_for(*call)
