import pytest
import torch
from torch import nn

import poros_py as poros
from poros_py import Input
from poros_py.testing import check

SEQUENCES = Input(min=(1, 1, 3), opt=(4, 2, 3), max=(9, 5, 3))


class Wrapped(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.eval()

    def forward(self, x):
        return self.layer(x)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(3, 4, 2, bidirectional=True, dropout=0.5),
        nn.LSTM(3, 5, 2, bias=False, batch_first=True, proj_size=2),
        nn.GRU(3, 4, 2, bidirectional=True, batch_first=True),
        nn.RNN(3, 4, bias=False),
        nn.RNN(3, 4, nonlinearity="relu", bidirectional=True),
    ],
    ids=str,
)
def test_one_engine_serves_every_length_and_batch(layer):
    assert len(check(layer.eval(), (SEQUENCES,)).report.engines) == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [torch.jit.script, lambda model: torch.jit.trace(model, torch.randn(4, 2, 3))],
    ids=["scripted", "traced"],
)
def test_torchscript(convert):
    check(convert(Wrapped(nn.LSTM(3, 4, bidirectional=True))), (SEQUENCES,))


def test_a_write_through_a_view_keeps_the_length_varying():
    class Writes(Wrapped):
        def forward(self, x):
            outputs = self.layer(x)[0] * 2
            outputs[..., 0] += 1
            return outputs

    check(Writes(nn.GRU(3, 4)), (SEQUENCES,))


def test_a_given_state_without_a_batch():
    layer = nn.LSTM(3, 4, bidirectional=True, proj_size=2).eval()
    check(layer, (torch.randn(5, 3), (torch.randn(2, 2), torch.randn(2, 4))))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_short_sequence_of_one_small_row(kind):
    check(kind(3, 4).eval(), (torch.randn(8, 1, 3),))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_halves(precision):
    check(nn.LSTM(3, 8, bidirectional=True).eval(), (torch.randn(40, 2, 3),), precision=precision)


def test_cells():
    class Cells(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTMCell(3, 3)
            self.others = nn.ModuleList(
                [nn.GRUCell(3, 3), nn.RNNCell(3, 3, False), nn.RNNCell(3, 3, True, "relu")]
            )

        def forward(self, x):
            state = self.lstm(x, self.lstm(x))
            return state, [cell(x, state[1]) for cell in self.others]

    check(Cells(), (Input(min=(1, 3), max=(4, 3)),))


def test_a_layer_kept_in_pytorch_serves_every_length():
    layer = nn.GRU(3, 4).eval()
    compiled = poros.compile(layer, (SEQUENCES,), torch_ops=["aten.gru"])
    assert [fallback.op for fallback in compiled.report.fallbacks] == ["aten.gru.input"]
    x = torch.randn(7, 3, 3)
    torch.testing.assert_close(compiled(x), layer(x))
