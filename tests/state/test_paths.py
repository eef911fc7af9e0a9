"""A trace takes the path that an eager call takes, or the model is refused."""

import contextlib
import graphlib
import inspect
import itertools
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.compiler import is_compiling

import poros_py as poros
from poros_py.graph import torch_private
from poros_py.testing import assert_matches

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "options",
    [
        {"norm": nn.LayerNorm(8)},
        pytest.param({}, marks=slow),
        pytest.param({"mask_check": False}, marks=slow),
        pytest.param({"enable_nested_tensor": False}, marks=slow),
    ],
    ids=lambda options: "".join(options),
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_with_a_padding_mask(options):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1, **options).eval(), torch.randn(2, 4, 8)
    if model.norm:
        nn.init.normal_(model.norm.bias)
    nothing, at_the_end = torch.zeros(2, 4).bool(), torch.arange(4) >= torch.tensor([[3], [2]])
    compiled = poros.compile(model, (x,), kwargs={"src_key_padding_mask": nothing})
    for padded in (nothing, at_the_end, at_the_end.roll(-1, 1)):
        with torch.no_grad():
            expected = model(x, src_key_padding_mask=padded)
        assert_matches(compiled(x, src_key_padding_mask=padded), expected, atol=1e-4)


@slow
def test_a_transformer_whose_mask_may_or_may_not_be_causal():
    model = nn.Transformer(8, 2, 1, 1, 8, batch_first=True).eval()
    x, causal = torch.randn(2, 4, 8), nn.Transformer.generate_square_subsequent_mask(4)
    compiled = poros.compile(model, (x, x), kwargs={"tgt_mask": causal})
    for mask in (causal, causal.T):
        assert_matches(compiled(x, -x, tgt_mask=mask), model(x, -x, tgt_mask=mask), atol=1e-4)


@pytest.mark.parametrize(
    "is_large",
    [
        lambda x: x.sum() > 100,
        lambda x: x.max().item() > 100,
        lambda x: x.numpy().max() > 100,
        lambda x: torch.equal(x, x.clamp(min=100)),
        lambda x: int(x[0]) > 100,
    ],
)
def test_a_branch_on_values_whose_error_is_caught(is_large):
    def model(x):
        with contextlib.suppress(Exception):
            x = x * 0 if is_large(x) else x
        return x + 1

    with pytest.raises(poros.PorosError, match=r"values at .*is_large\(x\).*catches"):
        poros.compile(model, (torch.randn(3),))


def test_an_error_that_an_eager_call_catches_too():
    def model(x):
        try:
            return x.view(2, 2) + 1
        except RuntimeError:
            return x - 1

    assert_matches(poros.compile(model, (x := torch.randn(3),))(x), x - 1)


def test_the_eager_side_of_is_compiling_is_taken():
    def model(x):
        return x + 1 if torch.compiler.is_exporting() or is_compiling() else x.clamp(max=100) + 1

    large = torch.full((3,), 200.0)
    assert_matches(poros.compile(model, (torch.randn(3),))(large), model(large))


def test_the_other_side_is_taken_with_a_warning_if_it_must_be(caplog):
    def model(x):
        if not torch.compiler.is_compiling():
            assert x.isfinite().all()
        return x + 1

    assert_matches(poros.compile(model, (x := torch.randn(3),))(x), x + 1)
    assert "def model(x)" in caplog.text and "is_compiling" in caplog.text


def test_sizes_that_are_equal_only_where_one_is_1():
    def model(new, mask, past):
        seen = torch.cat([past.squeeze(), new] if past.shape[0] > 1 else [past, new])
        if mask.shape[0] == past.shape[0] + new.shape[0]:
            seen = seen * mask
        return seen.cumsum(0)

    ranges = ((2, 2, 4), (2, 7, 90), (1, 5, 80))
    inputs = [poros.Input(min=(low,), opt=(opt,), max=(high,)) for low, opt, high in ranges]
    compiled = poros.compile(model, inputs)
    for new in (2, 3, 4):
        inputs = torch.randn(new), torch.randn(new + 1), torch.randn(1)
        assert_matches(compiled(*inputs), model(*inputs))


@slow
def test_a_llama_step_at_every_length_of_its_cache():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    llama = transformers.LlamaModel(config).eval()

    def step(ids, mask, keys, values):
        (cache := transformers.DynamicCache()).update(keys, values, 0)
        return llama(ids, attention_mask=mask, past_key_values=cache).last_hidden_state

    ids = poros.Input(min=(1, 1), opt=(1, 2), max=(1, 4), dtype=torch.int64)
    mask = poros.Input(min=(1, 2), opt=(1, 7), max=(1, 20), example=torch.ones(1, 20).long())
    past = poros.Input(min=(1, 2, 1, 8), opt=(1, 2, 5, 8), max=(1, 2, 16, 8), names={2: "past"})
    compiled = poros.compile(step, (ids, mask, past, past))
    for old, new in itertools.product(range(1, 17), range(1, 5)):
        inputs = torch.randint(9, (1, new)), torch.ones(1, old + new).long()
        inputs += tuple(torch.randn(2, 1, 2, old, 8))
        assert_matches(compiled(*inputs), step(*inputs), atol=1e-4, rtol=1e-4)


def test_compiling_under_the_callers_autocast():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.randn(2, 8)
    with torch.autocast("cpu", torch.bfloat16):
        compiled = poros.compile(model, (x,), torch_ops=["aten.linear"])
        expected, inside = model(x), compiled(x)
    assert_matches([inside, compiled(x)], [expected, expected], atol=2e-2)


def test_a_failed_capture_says_one_thing(capfd, caplog):
    with (
        caplog.at_level("DEBUG", "poros_py"),
        pytest.raises(poros.PorosError, match=r"x.sum\(\) > 0.*torch.cond") as caught,
    ):
        poros.compile(lambda x: x if x.sum() > 0 else -x, (torch.randn(3),))
    assert "\n" not in str(caught.value)
    assert "symbolic_shapes" not in (printed := capfd.readouterr().err) and "aten" not in printed
    assert "Could not guard on data-dependent expression" in caplog.text


@pytest.mark.parametrize("package", ["capture", "graph"])
def test_no_circle_of_imports(package):
    files = (Path(poros.__file__).parent / package).glob("*.py")
    pattern = rf"from poros_py\.{package}(?:\.| import )(\w+)"
    imports = {file.stem: re.findall(pattern, file.read_text(encoding="utf-8")) for file in files}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == imports.keys()


def test_the_private_names_of_pytorch_are_still_there():
    for name, owner in torch_private.OP_FRAMES.items():
        assert inspect.unwrap(getattr(owner, name)).__code__.co_name == name
    assert callable(getattr(torch.fx.Tracer, torch_private.TRACE_FRAME))
    assert set(torch_private.MODULE_MEMBERS) <= vars(nn.Module()).keys()
    assert set(torch_private.RECURRENT_CACHES) <= vars(nn.GRU(1, 1)).keys()
