"""Cases for `rnn`, and for cells that a loop steps."""

import torch

from graphs.paddle.samples import Catalogue, dynamic_input, normal

CASES = Catalogue("rnn")
LEGACY = Catalogue("legacy-rnn", is_legacy=True)
STEPPED = Catalogue("cell")
SEQUENCES = dynamic_input((2, 3, 4), (2, 5, 9), 3)
LENGTHS = torch.tensor([5, 1, 3, 0])
MODES = {
    "LSTM": ("LSTM", {}),
    "GRU": ("GRU", {}),
    "tanh": ("SimpleRNN", {"activation": "tanh"}),
    "relu": ("SimpleRNN", {"activation": "relu"}),
}


def _layer(paddle, mode, layers, **settings):
    name, own = MODES[mode]
    layer = getattr(paddle.nn, name)(3, 8, layers, dropout=0.5, **own, **settings)
    layer.eval()
    return layer


def _named(paddle, results):
    return {f"result {i}": each for i, each in enumerate(paddle.utils.flatten(results))}


def _plain(mode):
    def build(paddle, x):
        both_ways = _layer(paddle, mode, 2, direction="bidirect")
        return _named(paddle, [both_ways(x), _layer(paddle, mode, 1, time_major=True)(x)])

    return build


def _with_lengths(mode):
    def build(paddle, x, lengths, hidden, cell):
        state = (hidden, cell) if mode == "LSTM" else hidden + cell
        return _named(paddle, _layer(paddle, mode, 2, direction="bidirect")(x, state, lengths))

    return build


for _mode in MODES:
    CASES.add(_mode, _plain(_mode), SEQUENCES)
    _state = normal(4, 4, 8, seed=1), normal(4, 4, 8, seed=2)
    _steps = dynamic_input(4, (5, 6, 8), 3)
    CASES.add(f"{_mode}-lengths", _with_lengths(_mode), _steps, LENGTHS.int(), *_state)

LEGACY.add("LSTM", _plain("LSTM"), SEQUENCES)


def _cells(paddle, x, lengths):
    both_ways = paddle.nn.BiRNN(paddle.nn.LSTMCell(3, 4), paddle.nn.LSTMCell(3, 4))
    return _named(paddle, both_ways(x, None, lengths))


STEPPED.add("dynamic", _cells, dynamic_input(4, (5, 6, 8), 3), LENGTHS)
STEPPED.add("static", _cells, normal(4, 5, 3), LENGTHS)
