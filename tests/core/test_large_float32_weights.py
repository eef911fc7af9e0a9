"""In true float32, the parts of a large weight are inputs of the engine and not in its plan."""

import pytest
import torch
from torch import nn

import poros_py as poros
from poros_py.network import definition
from poros_py.testing import assert_matches, check

LEFT = torch.randn(5, 7)
LAYERS = {
    "linear": lambda: (nn.Linear(900, 6), (2, 900)),
    "on the left": lambda: (lambda x: LEFT.to(x.device) @ x, (7, 3)),
    "convolution": lambda: (nn.Conv2d(300, 4, 3), (1, 300, 4, 4)),
    "short sums": lambda: (nn.Conv1d(4, 6, 3), (2, 4, 5)),
    "groups": lambda: (nn.Conv2d(8, 8, 3, groups=4), (2, 8, 5, 5)),
    "transposed": lambda: (nn.ConvTranspose2d(4, 3, 3, 2), (2, 4, 5, 5)),
    "in a loop": lambda: (nn.GRU(6, 5).eval(), (4, 3, 6)),
}


@pytest.fixture(autouse=True)
def every_weight_is_large(monkeypatch):
    monkeypatch.setattr(definition, "MIN_BOUND", 1)


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer(name):
    layer, shape = LAYERS[name]()
    (engine,) = check(layer, (torch.randn(shape),))._engines
    assert engine.spec.bound


def test_saving_new_weights_inspecting_and_exporting(tmp_path):
    model = nn.Sequential(nn.Linear(300, 300), nn.Tanh()).requires_grad_(False)
    size, x = model[0].weight.nbytes, torch.randn(3, 300)
    compiled = poros.compile(model, (poros.Input(min=(1, 300), max=(4, 300)),), ladder=False)
    assert compiled.report.engines[0].inputs == ("float32[size(input, 0), 300]",)

    model[0].weight.neg_()
    compiled.load_weights(model.state_dict())
    compiled.save(tmp_path / "model.poros")
    assert_matches(poros.load(tmp_path / "model.poros")(x), model(x))

    description = compiled.export_plan(tmp_path / "model.plan")
    assert len(description["inputs"]) == 1
    assert (tmp_path / "model.plan").stat().st_size > compiled.report.engines[
        0
    ].plan_bytes + 2 * size
    assert "matches its source" in str(poros.inspect(model, (x,), precision="fp32"))


def test_a_vector_that_is_a_row_of_the_other_operand():
    check(lambda x: x @ x.flatten(0, 1)[:1].T, (torch.randn(2, 2, 16),))
