"""Each expression is run on a `torch.Tensor` and on the network's `Tensor`, and must agree."""

import re
from pathlib import Path

import pytest
import torch

import poros_py as poros
from poros_py.network import Network, Size, Tensor
from poros_py.testing import check

pytestmark = pytest.mark.usefixtures("scratch_registry")

FUNCTIONS = "tanh sigmoid erf sin cos atan expm1 relu sign ceil round trunc square exp isfinite"
OF_POSITIVES = "rsqrt reciprocal log1p log2 sqrt log"
EXPRESSIONS = {
    "any dtype": [
        *(f"x.{name}()" for name in FUNCTIONS.split()),
        *(f"(abs(x) + 1).{name}()" for name in OF_POSITIVES.split()),
        *("(x / 16).tan()", "x ** 2", "x.pow(3)", "1.5 ** x", "(abs(x) + 1) ** 0.3", "x % 3"),
        *("x.clamp(-1, 2)", "x.clamp(max=0.5)", "x.masked_fill(x > 0, -7)", "x.float()"),
        *("x == 1", "x != x[0]", "x * (x != 0)", "True & (x > 0)", "x.cumsum(-1)"),
        *("x.argmax(1)", "x.argmin()", "x.argmax(-1, True)", "(x > 1).any(0)", "x.all(dim=-1)"),
        *("x.amax(dim=(0, -1))", "x.amin(1, keepdim=True)"),
    ],
    "floats": [
        *("x.softmax(0)", "x.softmax(dim=-1)", "x.sum(dim=-1, keepdim=True)", "x.mean(dim=1)"),
        *("x.prod(-1)", "x @ x.transpose(-1, -2)", "x @ x[0, 0]", "x[0, :, 0] @ x"),
    ],
    "shapes": [
        *("x[0]", "x[-1, 1]", "x[..., :2]", "x[..., -2:]", "x[:, None, 1:, ::2]", "x[..., None]"),
        *("x[-9:99]", "x[:1]", "x[:, :, x.shape[2] // 2 :]", "x[x.shape[0] - 1]"),
        *("x.chunk(2, -1)[1]", "x.chunk(2, 1)[1]", "x.select(-1, -2)", "x.flip([0, -1])"),
        "x.index_select(-1, torch.tensor([2, 0, 2]))",
        *("x.reshape(-1, 4)", "x.reshape(-1)", "x.permute(2, 0, 1)", "x[:, :1].expand(-1, 5, -1)"),
    ],
}


def evaluated(x, group):
    return [eval(expression, {"x": x, "torch": torch}) for expression in EXPRESSIONS[group]]


@torch.library.custom_op("poros_tests::expressions", mutates_args=())
def expressions(x: torch.Tensor, group: str) -> list[torch.Tensor]:
    return [each.clone(memory_format=torch.contiguous_format) for each in evaluated(x, group)]


expressions.register_fake(lambda x, group: [y.new_empty(y.shape) for y in evaluated(x, group)])


@pytest.mark.parametrize(
    ("group", "dtype"),
    [
        ("any dtype", torch.float32),
        pytest.param("any dtype", torch.float16, marks=pytest.mark.slow),
        pytest.param("any dtype", torch.int64, marks=pytest.mark.slow),
        ("floats", torch.float32),
        ("shapes", torch.float32),
    ],
    ids=str,
)
def test_methods_do_what_pytorchs_do(group, dtype):
    @poros.converter(torch.ops.poros_tests.expressions.default)
    def convert(net: Network, x: Tensor, group: str) -> list[Tensor]:
        return evaluated(x, group)

    example = (torch.arange(24).reshape(2, 3, 4) * 7 % 11 - 5) * (
        1 if dtype == torch.int64 else 0.5
    )
    rows = poros.Input(min=(1, 3, 4), max=(3, 3, 4), example=example.to(dtype))
    check(lambda x: expressions(x, group), (rows,))


@pytest.fixture
def x():
    return Network({}, exact_float32=False, checked=True).constant(torch.ones(2, 3))


def test_equality_as_a_bool_is_identity(x):
    assert x == x and x != x + 0 and x != 1 and x != None  # noqa: E711
    assert x in [None, 1, x] and {x: 1}[x] == 1


@pytest.mark.parametrize(
    ("index", "error"),
    [
        (2, IndexError),
        ((0, -4), IndexError),
        ((0, 0, 0), IndexError),
        ([0, 1], TypeError),
        (True, TypeError),
        (slice(None, None, -1), ValueError),
        (slice(2, 1), poros.Unsupported),
    ],
    ids=str,
)
def test_a_subscript_that_has_no_layer(x, index, error):
    with pytest.raises(error):
        x[index]


@pytest.mark.parametrize("kind", [Tensor, Size, Network])
def test_the_docs_list_every_method(kind):
    text = (Path(__file__).parents[2] / "docs/converters.md").read_text(encoding="utf-8")
    section = text.partition(f"### `{kind.__name__}`\n")[2].partition("\n#")[0]
    listed = set(re.findall(r"`(?:net\.|Size\.)?(\w+)[`(]", section))
    plumbing = {"input", "output", "describe", "constant_layer", "number", "weight"}
    assert {name for name in dir(kind) if not name.startswith("_")} - plumbing <= listed
