import pytest
import torch
from torch import nn

import poros_py as poros
from poros_py.compiler import Compilation
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.options import Options
from poros_py.testing import assert_matches
from poros_py.tuning import tuned

X = torch.randn(1, 3, 8, 8).half()


def network():
    layers = nn.Conv2d(3, 8, 4, 4), nn.Flatten(), nn.Linear(32, 16), nn.GELU()
    return nn.Sequential(*layers).half().requires_grad_(False)


@pytest.mark.parametrize(
    ("costs", "kept"),
    [
        ({"gelu_in_product": 0.2, "patches_as_product": -0.2}, ["patches_as_product"]),
        ({"gelu_in_product": 0.001, "patches_as_product": 0.2}, ["gelu_in_product"]),
    ],
)
def test_a_rewrite_goes_only_if_that_is_clearly_faster(costs, kept):
    options = Options.of(executor="simulator")
    compilation = Compilation.of(CompileInputs.of(network(), (X,), None), options)
    (nodes,), (first,) = compilation.captured.nodes, compilation.executables
    search = tuned(nodes, first, options, lambda x: 1 + sum(map(costs.get, x.program.rewrites)))
    compilation._settle("tune", [search])
    assert compilation.executables[0].program.rewrites == kept


def test_the_simulator_is_never_timed():
    with pytest.raises(poros.PorosError, match="needs a GPU"):
        poros.compile(network(), (X,), executor="simulator", tune=True)


@pytest.mark.poros_gpu
def test_a_tuned_model_is_verified_and_saves_its_choice(tmp_path):
    model = network()
    compiled = poros.compile(model, (X,), tune=True)
    compiled.save(tmp_path / "model.poros")
    assert compiled.report.agreement
    assert poros.load(tmp_path / "model.poros").report == compiled.report
    assert_matches(compiled(X), model(X), max_error=5e-3)
