"""Packed sequences run in engines, whatever their lengths."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import poros_py as poros

torch.manual_seed(0)
LSTM = nn.LSTM(4, 3, batch_first=True).requires_grad_(False)
INPUTS = (
    poros.Input(min=(2, 3, 4), opt=(2, 4, 4), max=(4, 6, 4), names={0: "batch"}),
    poros.Input(min=(2,), max=(4,), example=torch.tensor([2, 3]), names={0: "batch"}),
)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def pack(x, lengths):
    return pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)


def assert_agrees(compiled, model):
    for lengths in ([1, 4, 2], [5, 1, 5]):
        x = torch.randn(3, 5, 4)
        x[1, -1] = torch.nan  # Padding may hold anything.
        assert_close(compiled(x, torch.tensor(lengths)), model(x, torch.tensor(lengths)))


@pytest.mark.parametrize(
    "layer",
    [
        slow(nn.LSTM(4, 3, bidirectional=True)),
        slow(nn.LSTM(4, 5, 2, proj_size=3, bidirectional=True, dropout=0.5).eval()),
        slow(nn.GRU(4, 3, 2, bidirectional=True, bias=False)),
        slow(nn.RNN(4, 3, nonlinearity="relu")),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_layer_is_one_engine(layer):
    def model(x, lengths):
        outputs, states = layer(pack(x, lengths))
        return pad_packed_sequence(outputs, True, -1.0, total_length=x.shape[1]), states

    compiled = poros.compile(model, INPUTS, fallback=False)
    assert len(compiled.report.engines) == 1
    assert_agrees(compiled, model)


def test_the_states_are_those_at_each_sequences_own_end():
    def model(x, lengths):
        return LSTM(pack(x, lengths))[1]

    inputs = torch.randn(3, 5, 4), torch.tensor([2, 3, 1])
    assert_agrees(poros.compile(model, inputs, fallback=False), model)


def cut_to_the_longest(x, lengths):
    start = x[None, :, 0, :3], x[None, :, 0, 1:]
    packed = nn.utils.rnn.pack_padded_sequence(x, lengths.tolist(), True, enforce_sorted=False)
    return pad_packed_sequence(LSTM(packed, start)[0])[0].tanh().sum(2) * 2


def with_new_data(x, lengths):
    data, *rest = packed = pack(x, lengths)
    first = LSTM(PackedSequence(data.sin(), *rest))[1][0]
    in_sorted_order = LSTM(PackedSequence(data.cos(), packed.batch_sizes))[1][1]
    return first, in_sorted_order, LSTM(packed._replace(data=packed[0] * 2))[0].data


@pytest.mark.slow
@pytest.mark.parametrize("model", [cut_to_the_longest, with_new_data])
def test_its_fields_and_its_own_length(model):
    compiled = poros.compile(model, (torch.randn(3, 5, 4), torch.tensor([2, 3, 1])))
    assert {each.op for each in compiled.report.fallbacks} == {"aten.index.Tensor"}
    assert_agrees(compiled, model)


def test_a_sequence_that_comes_packed_is_refused():
    with pytest.raises(poros.PorosError, match="call pack_padded_sequence in forward"):
        poros.compile(LSTM, (pack(torch.randn(2, 3, 4), [3, 1]),))
