"""LSTM, GRU and plain recurrent layers, as TensorRT loops over any length, and their cells."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from poros_py.network import Activation, Network, Tensor, Unsupported, converter, trt

aten = torch.ops.aten

_SHORTEST_SAFE_ROW = 8
"""TensorRT unrolls a short loop, and then stalls on a shorter row (BUILDER_IS_EXPONENTIAL)."""

Step = Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]]
"""From the input's and the hidden state's shares of the gates, and the state, to the next state."""


def _lstm_step(from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    enter, forget, candidate, leave = _gates(from_input + from_hidden, 4)
    cell = _sigmoid(forget) * state[1] + _sigmoid(enter) * _tanh(candidate)
    return [_sigmoid(leave) * _tanh(cell), cell]


def _gru_step(from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    reset, update, _ = _gates(from_input + from_hidden, 3)
    candidate = _tanh(_gates(from_input, 3)[2] + _sigmoid(reset) * _gates(from_hidden, 3)[2])
    return [(state[0] - candidate) * _sigmoid(update) + candidate]


def _tanh_step(from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    return [_tanh(from_input + from_hidden)]


def _relu_step(from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    return [(from_input + from_hidden).maximum(0.0)]


def _register(layers_op: Any, cell_op: Any, step: Step) -> None:
    @converter(layers_op)
    def layers(
        net: Network,
        x: Tensor,
        hx: Tensor | list[Tensor],
        parameters: list[Tensor],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> list[Tensor]:
        if train and dropout and num_layers > 1:
            raise Unsupported("its dropout draws random numbers; is the model in eval()?")
        directions = 1 + bidirectional
        each = len(parameters) // (num_layers * directions)
        by_direction = [
            parameters[start : start + each] for start in range(0, len(parameters), each)
        ]
        x, finals = x.transpose(0, 1) if batch_first else x, []
        for first in range(0, len(by_direction), directions):
            weights = zip(*by_direction[first : first + directions], strict=True)
            initial = [part.slice(0, first, directions) for part in _listed(hx)]
            x, final = _layer(
                net, step, x, initial, [_stacked(net, w) for w in weights], has_biases
            )
            finals.append(final)
        states = [net.concat(parts, 0) for parts in zip(*finals, strict=True)]
        return [x.transpose(0, 1) if batch_first else x, *states]

    @converter(cell_op)
    def cell(
        net: Network,
        x: Tensor,
        hx: Tensor | list[Tensor],
        w_ih: Tensor,
        w_hh: Tensor,
        b_ih: Tensor | None,
        b_hh: Tensor | None,
    ) -> Tensor | list[Tensor]:
        state = [part.widened() for part in _listed(hx)]
        state = step(_projected(x, w_ih, b_ih), _projected(state[0], w_hh, b_hh), state)
        return state if isinstance(hx, list) else state[0]


_register(aten.lstm.input, aten.lstm_cell.default, _lstm_step)
_register(aten.gru.input, aten.gru_cell.default, _gru_step)
_register(aten.rnn_tanh.input, aten.rnn_tanh_cell.default, _tanh_step)
_register(aten.rnn_relu.input, aten.rnn_relu_cell.default, _relu_step)


def _layer(
    net: Network,
    step: Step,
    x: Tensor,
    initial: list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
) -> tuple[Tensor, list[Tensor]]:
    """One recurrent layer.

    Both directions advance in one loop, side by side on the first axis of weights and states.
    """
    w_ih, w_hh, *rest = weights
    b_ih, b_hh = (
        (rest.pop(0).unsqueeze(1), rest.pop(0).unsqueeze(1)) if has_biases else (None, None)
    )

    def advance(from_input: Tensor, state: list[Tensor]) -> list[Tensor]:
        hidden, *others = step(from_input, _projected(state[0], w_hh, b_hh), state)
        return [_projected(hidden, rest[0], None) if rest else hidden, *others]

    length, batch, _ = x.shape
    if length.is_static and batch.is_always(1) and initial[0].shape[2].max < _SHORTEST_SAFE_ROW:
        x, *initial = (each.expand(each.shape_with(1, 2)) for each in (x, *initial))
        outputs, final = _layer(net, step, x, initial, weights, has_biases)
        return outputs.slice(1, 0, 1), [each.slice(1, 0, 1) for each in final]
    inputs = _projected(x.flatten(0, 1), w_ih, b_ih).reshape([w_ih.shape[0], length, batch, -1])
    states = [part.widened() for part in initial]
    outputs, final = _scan(net, advance, _second_reversed(net, inputs), states)
    return _second_reversed(net, outputs.to(x.dtype)).movedim(0, 2).flatten(2), final


def _scan(
    net: Network,
    advance: Callable[[Tensor, list[Tensor]], list[Tensor]],
    inputs: Tensor,
    initial: list[Tensor],
) -> tuple[Tensor, list[Tensor]]:
    """The first part of the state after each step along axis 1, and the whole of the last state."""
    length = inputs.shape[1]
    trips = net.tensor(length).to(torch.int32).raw
    loop, net.has_loop = net.raw.add_loop(), True
    loop.add_trip_limit(trips, trt.TripLimit.COUNT)

    def like(layer: Any, model: Tensor, shape: Sequence[Any] | None = None) -> Tensor:
        return net.wrap(layer, shape=shape or model.shape, dtype=model.dtype)

    current = like(loop.add_iterator(inputs.raw, 1), inputs, inputs.shape_with(1))
    recurrences = [loop.add_recurrence(part.raw) for part in initial]
    state = list(map(like, recurrences, initial))
    following = advance(current, state)
    for recurrence, part in zip(recurrences, following, strict=True):
        recurrence.set_input(1, part.raw)
    history = loop.add_loop_output(following[0].raw, trt.LoopOutput.CONCATENATE, 1)
    history.set_input(1, trips)
    final = [
        like(loop.add_loop_output(part.raw, trt.LoopOutput.LAST_VALUE), part) for part in state
    ]
    return like(history, state[0], [state[0].shape[0], length, *state[0].shape[1:]]), final


def _second_reversed(net: Network, x: Tensor) -> Tensor:
    """The tensor with time, on axis 1, reversed in the second direction if there is one."""
    if x.shape[0] == 1:
        return x
    length = x.shape[1]
    return net.concat([x.slice(0, 0, 1), x.slice(0, 1, 1).slice(1, length - 1, length, -1)], 0)


def _stacked(net: Network, parts: Sequence[Tensor]) -> Tensor:
    values = [part.value for part in parts if part.value is not None]
    if len(values) == len(parts):
        return net.constant(torch.stack(values))
    return net.concat([part.unsqueeze(0) for part in parts], 0)


def _projected(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer with a float32 result, as the state is, so that rounding does not pile up."""
    product = x.net.matmul(x.to(weight.dtype), weight, transpose_b=True).widened()
    return product if bias is None else product + bias


def _listed(state: Tensor | list[Tensor]) -> list[Tensor]:
    return state if isinstance(state, list) else [state]


def _gates(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[-1] // count
    return [x.slice(-1, gate * width, width) for gate in range(count)]


def _sigmoid(x: Tensor) -> Tensor:
    return x.net.activation(x, Activation.SIGMOID)


def _tanh(x: Tensor) -> Tensor:
    return x.net.activation(x, Activation.TANH)
