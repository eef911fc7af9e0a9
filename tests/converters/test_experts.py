import pytest
import torch

import poros_py as poros
from poros_py.testing import assert_matches, check


def routed(weights):
    """Sorts the rows by the expert that each one asks for."""
    experts = len(weights)

    def model(x, choices):
        choices, order = (choices % experts).sort(stable=True)
        ends = (choices[:, None] <= torch.arange(experts, device=x.device)).sum(0).int()
        return torch._grouped_mm(x[order], weights.to(x.device), offs=ends)

    return model


@pytest.mark.parametrize("experts", [2, 7])
def test_however_the_rows_are_shared_out(experts):
    model = routed(torch.randn(experts, 16, 8, dtype=torch.bfloat16))
    x, choices = torch.randn(30, 16, dtype=torch.bfloat16), torch.randint(experts, (30,))
    inputs = (
        poros.Input(min=(1, 16), max=(30, 16), example=x, names={0: "rows"}),
        poros.Input(min=(1,), max=(30,), example=choices, names={0: "rows"}),
    )
    compiled = check(model, inputs)
    for rows in (1, 3, 8, 15, 29):
        index = torch.arange(rows)
        for choices in (index, index * 0, index * 0 - 1, index**2, index.clamp(max=experts - 1)):
            assert_matches(compiled(x[:rows], choices), model(x[:rows], choices), max_error=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_mixtral_block(precision):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(**sizes, **heads, initializer_range=0.3, vocab_size=9)
    block = transformers.MixtralModel(config).eval().layers[0].mlp
    inputs = (
        poros.Input(min=(1, 1, 16), max=(2, 9, 16)) if precision is None else torch.randn(1, 4, 16)
    )
    check(block, (inputs,), precision=precision)
