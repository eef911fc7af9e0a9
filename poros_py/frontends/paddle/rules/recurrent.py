"""LSTM, GRU and plain recurrent layers."""

import torch
from torch import Tensor
from torch.nn import functional as F

from poros_py.frontends.paddle.registry import paddle_rule

_SATURATING = 2.0**14
"""Drives a sigmoid to exactly 0 or 1, and fits in fp16."""


@paddle_rule("rnn")
def rnn(
    x: Tensor,
    state: list[Tensor],
    weights: list[Tensor],
    lengths: Tensor | None,
    dropout_state: object = None,
    *,
    dropout_prob: float,
    is_bidirec: bool,
    num_layers: int,
    mode: str,
    is_test: bool,
) -> tuple[Tensor, None, list[Tensor]]:
    if dropout_prob and num_layers > 1 and not is_test:
        raise ValueError("it is in training mode; call eval() on the model before saving it")
    directions = 1 + is_bidirec
    # Paddle lists every cell's two matrices, and then every cell's two biases.
    matrices, biases = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    if len(matrices) != 2 * num_layers * directions:
        raise ValueError("it has no biases, which Paddle's kernel needs too")
    cells = [[*matrices[i : i + 2], *biases[i : i + 2]] for i in range(0, len(matrices), 2)]
    if lengths is None:
        flat = [weight for cell in cells for weight in cell]
        y, *final = _layers(mode, x, state, flat, num_layers, is_bidirec)
        return y, None, final

    time = torch.arange(x.shape[0], device=x.device)[:, None]
    lengths = lengths.long().reshape(-1).clamp(max=x.shape[0])
    is_padding = (time >= lengths)[..., None]
    mirrored = torch.where(time < lengths, lengths - 1 - time, time)
    finals = []
    for first in range(0, len(cells), directions):
        outputs = []
        for cell in range(first, first + directions):
            ordered = x if cell == first else _at_steps(x, mirrored)
            start = [part[cell : cell + 1] for part in state]
            y, final = _padded(mode, ordered, start, cells[cell], lengths, is_padding)
            outputs.append(y if cell == first else _at_steps(y, mirrored))
            finals.append(final)
        x = torch.cat(outputs, 2)
    return x, None, [torch.cat(parts) for parts in zip(*finals, strict=True)]


def _layers(
    mode: str, x: Tensor, state: list[Tensor], weights: list[Tensor], count: int, both_ways: bool
) -> tuple[Tensor, ...]:
    hx = [part.contiguous() for part in state] if mode == "LSTM" else state[0].contiguous()
    function = {
        "LSTM": torch.lstm,
        "GRU": torch.gru,
        "RNN_TANH": torch.rnn_tanh,
        "RNN_RELU": torch.rnn_relu,
    }[mode]
    return tuple(function(x, hx, weights, True, count, 0.0, False, both_ways, False))  # type: ignore[operator]


def _at_steps(x: Tensor, steps: Tensor) -> Tensor:
    return x.gather(0, steps[..., None].expand(-1, -1, x.shape[2]))


def _padded(
    mode: str,
    x: Tensor,
    state: list[Tensor],
    weights: list[Tensor],
    lengths: Tensor,
    is_padding: Tensor,
) -> tuple[Tensor, list[Tensor]]:
    """One layer, forwards. Past a sequence's end its outputs are zero and its state stays."""
    x = x.masked_fill(is_padding, 0)
    if mode == "LSTM":
        # The outputs do not show the cell state. One more input shuts the input gate and opens
        # the forget gate on padding, which carries that state to the end unchanged.
        hidden = weights[1].shape[1]
        shut = F.pad(x.new_ones(hidden), (0, 3 * hidden))
        column = shut.roll(hidden) - shut
        weights = [torch.cat([weights[0], column[:, None]], 1), *weights[1:]]
        x = torch.cat([x, is_padding.to(x.dtype) * _SATURATING], 2)
    y, _, *others = _layers(mode, x, state, weights, 1, False)
    last = _at_steps(torch.cat([state[0], y]), lengths[None].clamp(min=0))
    return y.masked_fill(is_padding, 0), [last, *others]


@paddle_rule("sequence_mask")
def sequence_mask(lengths: Tensor, longest: int, *, out_dtype: torch.dtype) -> Tensor:
    if type(longest) is int and longest < 0:
        longest = lengths.max().long().item()  # type: ignore[assignment]
    torch._check(longest >= 0)
    return (torch.arange(longest, device=lengths.device) < lengths[..., None]).to(out_dtype)
