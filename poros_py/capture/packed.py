"""Packed sequences, traced as a padded batch and its lengths.

PyTorch's own form has sizes that depend on data, and cannot be traced through a recurrent layer.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import rnn
from torch.nn.utils.rnn import PackedSequence

from poros_py.capture.replacing import replacing
from poros_py.errors import PorosError
from poros_py.graph.origin import current_location
from poros_py.graph.torch_private import pytree

_SATURATED = 1e4
"""A gate with this added is exactly 1, and with it subtracted exactly 0, in fp16 too."""
_LAYOUT = "poros_layout"


class _Layout:
    """Which steps of a padded batch hold values. Time is the first axis."""

    def __init__(self, lengths: Tensor, steps: Any, is_sorted: bool) -> None:
        self.lengths, self._is_sorted = lengths, is_sorted
        self.times = torch.arange(steps, device=lengths.device)[:, None]
        self.is_valid = self.times < lengths

    @functools.cached_property
    def order(self) -> Tensor | None:
        return None if self._is_sorted else self.lengths.sort(descending=True, stable=True)[1]

    @functools.cached_property
    def inverse(self) -> Tensor | None:
        return None if self.order is None else self.order.argsort()

    @functools.cached_property
    def batch_sizes(self) -> Tensor:
        counts = self.is_valid.sum(1)
        sizes = counts[counts > 0].cpu()
        setattr(sizes, _LAYOUT, self)  # The model may make a new sequence with it.
        return sizes

    def masked(self, padded: Tensor, value: float = 0) -> Tensor:
        return padded.masked_fill(~self.is_valid[(..., *[None] * (padded.ndim - 2))], value)

    def packed(self, padded: Tensor) -> Tensor:
        return _ordered(padded, self.order)[_ordered(self.is_valid, self.order)]

    def padded(self, data: Tensor) -> Tensor:
        is_valid = _ordered(self.is_valid, self.order)
        rows = (is_valid.flatten().cumsum(0) - 1).view(is_valid.shape)
        return _ordered(data[rows], self.inverse)


def _ordered(padded: Tensor, order: Tensor | None) -> Tensor:
    return padded if order is None else padded.index_select(1, order)


class _Packed(PackedSequence):
    """A packed sequence whose fields are computed only if the model reads them."""

    layout: _Layout
    _padded: Tensor

    @classmethod
    def of(cls, padded: Tensor, layout: _Layout) -> Self:
        made = tuple.__new__(cls, [None] * len(cls._fields))
        made._padded, made.layout = padded, layout
        return made

    @property
    def padded(self) -> Tensor:
        """The batch, with anything in its padding. `data` may have been written to."""
        return self.layout.padded(self.data) if "data" in vars(self) else self._padded

    data = functools.cached_property(lambda self: self.layout.packed(self._padded))
    batch_sizes = property(lambda self: self.layout.batch_sizes)
    sorted_indices = property(lambda self: self.layout.order)
    unsorted_indices = property(lambda self: self.layout.inverse)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._fields)

    def __getitem__(self, index: Any) -> Any:
        return getattr(self, self._fields[index]) if type(index) is int else tuple(self)[index]

    def _replace(self, **fields: Any) -> Any:
        own: dict[str, Any] = dict(zip(self._fields, self, strict=True))
        return PackedSequence(**own | fields)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return self.of(self.padded.to(*args, **kwargs), self.layout)


def with_pytorchs_sequences(result: Any) -> Any:
    """The result, with PyTorch's own kind of packed sequence for each of ours."""

    def is_ours(value: Any) -> bool:
        return type(value) is _Packed

    if not any(map(is_ours, pytree.tree_leaves(result, is_ours))):
        return result
    return pytree.tree_map(
        lambda x: PackedSequence(*x) if is_ours(x) else x, result, is_leaf=is_ours
    )


def _unpacked(sequence: PackedSequence) -> tuple[Tensor, _Layout]:
    if isinstance(sequence, _Packed):
        return sequence.padded, sequence.layout
    layout = getattr(sequence.batch_sizes, _LAYOUT, None)
    if layout is None:
        raise PorosError(
            f"the packed sequence at {current_location()} was not packed by the model; "
            "pass the padded batch and its lengths, and call pack_padded_sequence in forward"
        )
    if sequence.sorted_indices is layout.order:
        return layout.padded(sequence.data), layout
    # It has other indices, or none: its data is the batch in sorted order.
    lengths = layout.lengths if layout.order is None else layout.lengths[layout.order]
    layout = _Layout(lengths, layout.times.shape[0], is_sorted=True)
    padded = layout.padded(sequence.data)
    if sequence.unsorted_indices is None:
        return padded, layout
    lengths = layout.lengths[sequence.unsorted_indices]
    return _ordered(padded, sequence.unsorted_indices), _Layout(lengths, padded.shape[0], False)


def _pack(
    _: Any, input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    padded = input.transpose(0, 1) if batch_first else input
    if not isinstance(lengths, Tensor):
        lengths = torch.stack([torch.scalar_tensor(n, dtype=torch.int64) for n in lengths])
    if lengths.shape != padded.shape[1:2]:
        raise ValueError(f"{list(lengths.shape)} lengths do not fit a batch of {padded.shape[1]}")
    lengths = lengths.to(input.device, torch.int64)
    return _Packed.of(padded, _Layout(lengths, padded.shape[0], enforce_sorted))


def _pad(
    _: Any,
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: Any = None,
) -> tuple[Tensor, Tensor]:
    padded, layout = _unpacked(sequence)
    padded = layout.masked(padded, padding_value)
    if total_length is None:
        padded = padded[layout.is_valid.any(1)]
    else:
        widths = [0, 0] * (padded.ndim - 1) + [0, total_length - padded.shape[0]]
        padded = F.pad(padded, widths, value=padding_value)
    return padded.transpose(0, 1) if batch_first else padded, layout.lengths.cpu()


def _forward(forward: Callable[..., Any], module: Any, input: Any, hx: Any = None) -> Any:
    """A recurrent module, a layer and a direction at a time, if it is given a packed sequence."""
    if not isinstance(input, PackedSequence):
        return forward(module, input, hx)
    x, layout = _unpacked(input)
    last, directions = layout.lengths - 1, 1 + module.bidirectional
    backwards = torch.where(layout.is_valid, last - layout.times, layout.times)
    starts = _initial_states(module, x) if hx is None else [hx] if torch.is_tensor(hx) else hx
    finals = []
    for layer in range(module.num_layers):
        x = layout.masked(F.dropout(x, module.dropout, module.training and layer > 0))
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            is_reversed = index % directions
            states = [state[index : index + 1] for state in starts]
            inputs = _at(x, backwards) if is_reversed else x
            y, *cell = _run(module, inputs, states, module.all_weights[index], layout)
            finals.append([_at(y, last[None]), *cell])
            outputs.append(_at(y, backwards) if is_reversed else y)
        x = torch.cat(outputs, 2)
    ends = tuple(torch.cat(each) for each in zip(*finals, strict=True))
    return _Packed.of(x, layout), ends if module.mode == "LSTM" else ends[0]


def _at(x: Tensor, times: Tensor) -> Tensor:
    return x.gather(0, times[..., None].expand(-1, -1, x.shape[2]))


def _initial_states(module: Any, x: Tensor) -> list[Tensor]:
    widths = [module.proj_size or module.hidden_size, module.hidden_size]
    count = module.num_layers * (1 + module.bidirectional)
    return [x.new_zeros(count, x.shape[1], n) for n in widths[: 1 + (module.mode == "LSTM")]]


def _run(
    module: Any, x: Tensor, states: list[Tensor], weights: list[Tensor], layout: _Layout
) -> list[Tensor]:
    """One layer's outputs and, for an LSTM, its cell state at each sequence's own end."""
    settings = (module.bias, 1, 0.0, False, False, False)
    if module.mode != "LSTM":
        return [getattr(torch, module.mode.lower())(x, states[0], weights, *settings)[0]]
    # One more input shuts the input gate and opens the forget gate wherever there is padding.
    is_padding = (~layout.is_valid)[..., None].to(x.dtype) * _SATURATED
    gates = [weights[0].new_full((module.hidden_size, 1), sign) for sign in (-1, 1, 0, 0)]
    widened = [torch.cat([weights[0], torch.cat(gates)], 1), *weights[1:]]
    y, _, cell = torch.lstm(torch.cat([x, is_padding], 2), states, widened, *settings)
    return [y, cell]


REPLACEMENTS = (
    replacing(rnn, "pack_padded_sequence", _pack),
    replacing(rnn, "pad_packed_sequence", _pad),
    *(replacing(kind, "forward", _forward) for kind in (nn.LSTM, nn.GRU, nn.RNN)),
)
