"""A model's file is known by what it holds, whatever it is called."""

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import poros_py as poros
from poros_py.frontends.load import load_source

X = torch.tensor([[1.0, -2, 3]])


@pytest.mark.parametrize("name", ["a.pth", "a.ts", "a.torchscript", "a.PT", "a.pt2", "a.bin", "a"])
def test_torchscript_under_any_name(name, tmp_path):
    torch.jit.script(model := nn.Linear(3, 3)).save(str(tmp_path / name))
    assert_close(load_source(tmp_path / name).traceable(X), model(X))


def test_other_kinds_under_other_names(tmp_path):
    torch.export.save(torch.export.export(nn.ReLU(), (X,)), tmp_path / "exported.pt2")
    (tmp_path / "exported.pt2").rename(tmp_path / "exported.pt")
    (tmp_path / "graph.txt").write_text(f"# A ReLU\n{torch.jit.trace(nn.ReLU(), X).graph}")
    for name in ("exported.pt", "graph.txt"):
        assert_close(poros.compile(tmp_path / name, (X,))(X), X.relu())


WEIGHTS = "state dict.*weights but no model; load it into its nn.Module"


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda model, path: torch.save(model.state_dict(), path), WEIGHTS),
        (lambda model, path: torch.save({"epoch": 3, "model": model.state_dict()}, path), WEIGHTS),
        (lambda model, path: safetensors.torch.save_file(model.state_dict(), path), WEIGHTS),
        (torch.save, "a pickled module.*torch.load"),
        (lambda model, path: torch.save({}, path, _use_new_zipfile_serialization=False), "pickled"),
    ],
)
def test_a_file_without_a_graph_is_told_for_what_it_is(save, message, tmp_path):
    save(nn.Linear(3, 3), tmp_path / "model.pth")
    with pytest.raises(poros.PorosError, match=message):
        poros.compile(tmp_path / "model.pth", (X,))


def test_a_state_dict_in_place_of_the_model():
    with pytest.raises(poros.PorosError, match=WEIGHTS):
        poros.compile(nn.Linear(3, 3).state_dict(), (X,))
