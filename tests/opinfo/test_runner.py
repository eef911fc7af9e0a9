"""The suite itself: it tells right from wrong, and takes a converter author's op."""

import json

import pytest
import torch
import typer

import poros_py as poros
from graphs.opinfo.expected import EXPECTED
from graphs.opinfo.page import PAGE, RESULTS, record, render
from poros_py.network import Network, Tensor
from poros_py.testing import check_opinfo
from poros_py.testing.opinfo.__main__ import main
from poros_py.testing.opinfo.cases import entry_names


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64])
def test_a_wrong_converter_is_found(dtype, dynamic, scratch_registry):
    @poros.converter(torch.ops.aten.abs.default)
    def unchanged(net: Network, x: Tensor) -> Tensor:
        return x

    with pytest.raises(AssertionError, match="abs: wrong"):
        check_opinfo("abs", dtype, dynamic=dynamic)


def test_an_op_of_ones_own(opaque, scratch_registry):
    from torch.testing._internal.common_dtype import floating_types
    from torch.testing._internal.opinfo.core import OpInfo, SampleInput

    def samples(entry, device, dtype, requires_grad, **_):
        return [SampleInput(torch.randn(s, device=device, dtype=dtype)) for s in [(), (3, 4)]]

    entry = OpInfo("opaque", op=opaque, dtypes=floating_types(), sample_inputs_func=samples)
    with pytest.raises(AssertionError, match="no converter"):
        check_opinfo(entry)

    @poros.converter(opaque)
    def convert(net: Network, x: Tensor) -> Tensor:
        return x * 3 + 1

    check_opinfo(entry, dynamic=True)


def test_the_command_writes_what_the_page_is_made_from(tmp_path, capsys):
    results = tmp_path / "my results.jsonl"
    with pytest.raises(typer.Exit) as ended:
        main(["abs", "float_power"], samples=2, results=results)
    assert not ended.value.exit_code
    assert "float32: 1 converts, 1 falls back" in capsys.readouterr().out
    assert json.loads(results.read_text().splitlines()[0])["entry"] == "abs"
    assert "back: TensorRT does not compute in float64 | `float_power` |" in render([results])


def test_the_page_is_generated_whole():
    assert PAGE.read_text("utf-8") == render([RESULTS]), "run `python -m graphs.opinfo`"


def test_a_partial_run_is_not_recorded(tmp_path):
    partial, kept = tmp_path / "partial.jsonl", tmp_path / "kept.jsonl"
    partial.write_text(RESULTS.read_text("utf-8").splitlines()[0])
    with pytest.raises(ValueError, match="lacks 422 entries"):
        record([partial], kept)
    assert not kept.exists()


def test_the_page_lists_the_entries_that_are_expected_to_convert():
    section = PAGE.read_text("utf-8").split("## Entries that convert")[1].split("\n## ")[0]
    differing = set(section.split("`")[1::2]) ^ (set(entry_names()) - set(EXPECTED))
    assert differing <= {"combinations"}  # It depends on PyTorch's version.


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_error_is_not_blamed_on_pytorch_where_it_exports(dynamic, monkeypatch):
    def refuse(*_):
        raise poros.PorosError("no")

    monkeypatch.setattr("poros_py.testing.opinfo.running.Compilation.of", refuse)
    with pytest.raises(AssertionError, match="add: raises"):
        check_opinfo("add", dynamic=dynamic, samples=2)
