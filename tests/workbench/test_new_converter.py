import ast
import json
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from poros_py.cli import app
from poros_py.graph.torch_private import operator_names
from poros_py.network import registry
from poros_py.testing import stubs

aten = torch.ops.aten

CUSTOM = """
import torch

library = torch.library.Library("poros_stubs", "FRAGMENT")
if not hasattr(torch.ops.poros_stubs, "mix"):
    library.define(
        'mix(Tensor self, Tensor[] others, Tensor? net, float lambda, int dim, *, '
        'bool torch=False, str mode="a\\\\"\\\\nb") -> (Tensor, Tensor)'
    )
    library.impl(
        "mix",
        lambda x, others, net, factor, dim, **_: (x * factor, others[-1].flip(dim)),
        "CompositeExplicitAutograd",
    )
    library.define("nested(Tensor x) -> (Tensor, Tensor[])")
    library.impl("nested", lambda x: (x + 1, [x + 2]), "CompositeExplicitAutograd")
    torch.poros_stubs = library
"""


@pytest.fixture(autouse=True)
def _in_a_users_folder(tmp_path, monkeypatch, scratch_registry):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("stub_ops.py").write_text(CUSTOM)
    yield
    for name in [name for name in sys.modules if name.startswith(("convert_", "stub_ops"))]:
        del sys.modules[name]


def new_converter(*words, exits=0):
    result = CliRunner().invoke(app, ["new-converter", *words, "--json"], catch_exceptions=False)
    assert result.exit_code == exits, result.output
    return json.loads(result.stdout)


def generated_tests(written):
    sys.modules.pop(Path(written["converter"]).stem, None)
    sys.path_importer_cache.clear()
    names = runpy.run_path(written["tests"])
    return [test for name, test in names.items() if name.startswith("test_")]


def fill_in(written, body):
    stub = Path(written["converter"])
    stub.write_text(stub.read_text().partition("    raise NotImplementedError")[0] + body)


def test_a_custom_op_with_awkward_arguments(monkeypatch):
    written = new_converter("poros_stubs::mix", "--import", "stub_ops")
    function = ast.parse(Path(written["converter"]).read_text()).body[-1]
    assert ast.unparse(function.args) == (
        "net: Network, x: Tensor, others: list[Tensor], net_: Tensor | None, lambda_: float, "
        "dim: int, *, torch_: bool, mode: str"
    )
    assert ast.unparse(function.returns) == "tuple[Tensor, Tensor]"
    monkeypatch.setattr("poros_py.testing.converter_checks.GROUPS", {})  # The example is enough.
    (test,) = generated_tests(written)
    with pytest.raises(AssertionError, match=r"convert_mix(?s:.*)NotImplementedError"):
        test()
    fill_in(written, "    return x * lambda_, others[-1].flip(dim)\n")
    (test,) = generated_tests(written)
    test()


@pytest.mark.slow
def test_an_op_with_opinfo_samples():
    written = new_converter("torch.ops.aten.log_sigmoid")
    assert written["opinfo"] == "nn.functional.logsigmoid"
    for test in generated_tests(written):
        with pytest.raises(AssertionError, match="NotImplementedError"):
            test()
    fill_in(written, "    return x.float().minimum(0) - (-x.float().abs()).exp().log1p()\n")
    assert [test() for test in generated_tests(written)] == [None, None]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("aten.relu_", "holds aten.relu.default instead"),
        ("aten::add.out", "holds aten.add.Tensor instead"),
        ("aten.add.int", "only TorchScript has it"),
        ("item", "only tensors"),
        ("rand_like", "random numbers"),
        ("aten.sum.nonesuch", "name one of aten.sum.dim_IntList, aten.sum.default"),
        ("bessel_j0", "Did you mean aten.special_bessel_j0"),
        ("poros_stubs.nested --import stub_ops", "a list among other results"),
        ("acme::unknown", "--import"),
        ("pd_op.relu", "needs a rule"),
        ("../evil", "not an op's name"),
        pytest.param("aten.view", "holds aten.reshape.default instead", marks=pytest.mark.slow),
        pytest.param("nonzero", "depends on a tensor's values", marks=pytest.mark.slow),
    ],
)
def test_an_op_that_no_converter_would_get(word, message):
    assert message in new_converter(*word.split(), exits=2)["error"]
    assert set(os.listdir()) - {"__pycache__"} == {"stub_ops.py"}


@pytest.mark.parametrize("name", ["convert_mix.py", "test_convert_mix.py"])
@pytest.mark.parametrize("is_link", [False, True])
def test_no_file_is_replaced(name, is_link):
    Path(name).symlink_to("elsewhere.py") if is_link else Path(name).write_text("mine")
    assert "exists" in new_converter("poros_stubs.mix", "--import", "stub_ops.py", exits=2)["error"]
    assert set(os.listdir()) - {"__pycache__"} == {"stub_ops.py", name}
    assert is_link or Path(name).read_text() == "mine"


@pytest.mark.parametrize("step", [25, pytest.param(1, marks=pytest.mark.slow)])
def test_the_stub_of_any_schema_takes_its_arguments(step, monkeypatch):
    monkeypatch.setattr(registry, "_claims", {})  # Else a coverage report would list them all.
    names = sorted(name[6:] for name in operator_names() if name.startswith("aten::"))
    packets = [getattr(aten, name, None) for name in names[::step]]
    ops = [getattr(p, name) for p in packets if hasattr(p, "overloads") for name in p.overloads()]
    for op in (op for op in ops if op._schema.returns and not op._schema.is_mutable):
        names = {"__name__": "stub"}
        exec(stubs.converter_source(op, []), names)
        assert registry.converter_for(op) is names[stubs.function_name(op)]
        arguments = dict.fromkeys(each.name for each in op._schema.arguments)
        with pytest.raises(NotImplementedError):
            registry.call_converter(registry.converter_for(op), None, op, arguments)
