import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import poros_py as poros
from graphs.paddle.samples import dynamic_input, normal
from poros_py.testing.paddle import PaddleCase, assert_matches_paddle, is_replaying, record

TOKENS = normal(2, 5, 8)


def matches(port, recording):
    with torch.no_grad():
        assert_matches_paddle(port.eval(), recording, atol=1e-5)


@pytest.fixture(scope="module")
def encoder():
    def build(paddle, x):
        layer = paddle.nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0)
        layer.eval()
        return layer(x)

    return record(PaddleCase("copy-encoder", build, (dynamic_input((1, 2, 3), (2, 5, 7), 8),)))


def test_square_weights_are_transposed_and_three_projections_joined(encoder):
    port = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    copied = poros.copy_weights(encoder.model, port, (TOKENS,))
    matches(port, encoder)
    assert len(copied.copied["self_attn.in_proj_weight"]) == 3 and len(copied.transposed) == 4
    assert str(copied) == "Copied 12 weights, 4 transposed."
    assert poros.diff(encoder.model, port, (TOKENS,)).first_divergence is None


@pytest.mark.slow
def test_a_saved_model_is_ported_without_paddle(encoder):
    script = """if True:
        import sys
        sys.modules["paddle"] = None
        import torch, poros_py
        port = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, layer_norm_eps=1e-6)
        poros_py.copy_weights(sys.argv[1], port.eval())
        print(poros_py.diff(sys.argv[1], port, (torch.randn(2, 5, 8),)).first_divergence)
    """
    command = [sys.executable, "-c", script, encoder.model]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "in norm1" in printed and "eps is 1e-05 in A and 1e-06 in B" in printed


class Shuffled(nn.Module):
    """Defines and runs its layers in another order, and holds one matrix as Paddle does."""

    def __init__(self):
        super().__init__()
        self.norm2, self.norm1 = nn.LayerNorm(8), nn.LayerNorm(8)
        self.down, self.up, self.v, self.k, self.q = (nn.Linear(8, 8) for _ in range(5))
        self.out, self.out_bias = nn.Parameter(torch.zeros(8, 8)), nn.Parameter(torch.zeros(8))

    def forward(self, x):
        v, k, q = (f(x).unflatten(2, (2, 4)).transpose(1, 2) for f in (self.v, self.k, self.q))
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = self.norm1(mixed @ self.out + self.out_bias + x)
        return self.norm2(self.down(self.up(x).relu()) + x)


@pytest.mark.slow
def test_the_order_of_the_code_does_not_matter(encoder):
    copied = poros.copy_weights(encoder.model, port := Shuffled(), (TOKENS,))
    matches(port, encoder)
    assert "out" not in copied.transposed and "q.weight" in copied.transposed


@pytest.mark.slow
def test_what_has_no_partner_is_listed_and_left_alone(encoder, caplog):
    port = Shuffled()
    port.k.bias, port.spare = None, nn.Linear(3, 3, bias=False)
    before = port.spare.weight.clone()
    copied = poros.copy_weights(encoder.model, port)
    assert copied.unset == ["spare.weight"] and copied.unused == ["linear_1.b_0"]
    assert port.spare.weight.equal(before) and "spare.weight" in caplog.text
    matches(port, encoder)  # A softmax does not see the key's bias.


def named_port():
    layers = {"conv": nn.Conv1d(5, 5, 1), "bn": nn.BatchNorm1d(5), "fc": nn.Linear(8, 8)}
    port = nn.Sequential()
    for name, layer in layers.items():
        port.add_module(name, layer)
    return port.eval()


def test_a_pdparams_file_is_paired_by_name_without_paddle(tmp_path):
    shapes = {"conv.weight": (5, 5, 1), "conv.bias": (5,), "fc.weight": (8, 8), "fc.bias": (7,)}
    shapes |= {f"bn.{name}": (5,) for name in ("weight", "bias", "_mean", "_variance")}
    rng = np.random.default_rng(0)
    state = {name: rng.random(shape, "float32") for name, shape in shapes.items()}
    file = tmp_path / "model.pdparams"
    file.write_bytes(pickle.dumps(state | {"StructuredToParameterName@@": {}}, protocol=2))
    copied = poros.copy_weights(file, port := named_port())
    assert copied.unset == copied.unused == ["fc.bias"] and copied.transposed == ["fc.weight"]
    for ours, theirs in ((port.fc.weight.T, "fc.weight"), (port.bn.running_var, "bn._variance")):
        assert ours.tolist() == state[theirs].tolist()


def test_a_pickle_of_anything_but_arrays_is_refused(tmp_path):
    file = tmp_path / "model.pdparams"
    for content in (pickle.dumps({"fc.weight": os.getcwd}), b"", b"text"):
        file.write_bytes(content)
        with pytest.raises(poros.PorosError, match="no state dict of arrays"):
            poros.copy_weights(file, named_port())


def test_a_port_that_cannot_take_weights_is_refused(encoder):
    with pytest.raises(poros.PorosError, match="Paddle model first"):
        poros.copy_weights(named_port(), encoder.model)
    with pytest.raises(poros.PorosError, match="no weights"):
        poros.copy_weights(encoder.model, nn.ReLU())


@pytest.mark.slow
@pytest.mark.skipif(is_replaying(), reason="needs Paddle itself")
@pytest.mark.parametrize("way", ["by name", "from a file", "by order"])
def test_a_live_layer(way, tmp_path):
    paddle = pytest.importorskip("paddle")
    layer = paddle.nn.Sequential(
        ("conv", paddle.nn.Conv1D(5, 5, 1)),
        ("bn", paddle.nn.BatchNorm1D(5)),
        ("fc", paddle.nn.Linear(8, 8)),
    )
    layer(paddle.to_tensor(TOKENS.numpy()) * 3 + 1)  # It moves the statistics.
    layer.eval()
    port = nn.Sequential(*named_port()).eval() if way == "by order" else named_port()
    paddle.save(layer.state_dict(), str(file := tmp_path / "model.pdparams"))
    inputs = (TOKENS,) if way == "by order" else None
    copied = poros.copy_weights(file if way == "from a file" else layer, port, inputs)
    assert copied.unset == copied.unused == [] and ["bn._mean"] in copied.copied.values()
    diff = poros.diff(layer, port, (TOKENS,))
    assert diff.matches and diff.first_divergence is None
