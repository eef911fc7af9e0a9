"""Chooses the capacities of a decoding step, and shows that the model is right with them."""

import torch
from torch import Tensor, nn

from poros_py.errors import PorosError
from poros_py.graph.inputs import Input
from poros_py.optimizing.calls import Call, Kind
from poros_py.optimizing.decoding import (
    Decoder,
    DecodingStep,
    cache_keyword,
    keywords_for,
    layers_of,
    windows_of,
)
from poros_py.optimizing.probing import CheckedIndices
from poros_py.optimizing.ranges import Given, max_positions
from poros_py.optimizing.results import differences, summary, values_of
from poros_py.verification.tolerances import TOLERANCES

MIN_CAPACITY, MAX_CAPACITY = 128, 4096
_ROOM_BYTES = 2**28
"""What the buffers may take at the largest batch and capacity, which verification runs."""
_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16"}


def decoding_for(
    module: nn.Module, kind: Kind, inputs: Call, given: Given
) -> tuple[Decoder, DecodingStep, Call]:
    """A decoder, the step that it needs, and the arguments to compile that for.

    `inputs` is the kind's example with ranges in place of its tensors.
    """
    example, others = kind.example.call(), dict(inputs.kwargs)
    keyword, mask_name = str(cache_keyword(others)), keywords_for(others)[1]
    layers, cross = layers_of(others.pop(keyword)) or ([], [])
    real, _ = layers_of(example.kwargs[keyword]) or ([], [])
    first, windows = layers[0].keys, windows_of(real)
    shapes = (first.min, first.opt, first.max) if isinstance(first, Input) else [first.shape] * 3
    batches = [shape[0] for shape in shapes]
    limit = min([max_positions(module), *(window - 1 for window in windows if window)])
    if kind.longest_cache >= limit:
        raise PorosError("its cache outgrows its window")
    token_bytes = sum(x[:1, :, :1].nbytes for each in real for x in (each.keys, each.values))
    smallest = max(MIN_CAPACITY, 1 << kind.longest_cache.bit_length())
    largest = max(2 * smallest, min(_ROOM_BYTES // (token_bytes * batches[2]), MAX_CAPACITY))
    smallest, largest = (int(min(x, limit)) for x in given.get("cache", (smallest, largest)))
    largest = max(largest, kind.longest_cache + 1)
    decoder = Decoder(keyword, mask_name, windows, smallest, largest)
    step = DecodingStep(module, keyword, mask_name, windows)
    for length in sorted({max(largest // 2, 1), largest - 1}):
        _refuse_differences(decoder, step, example, length)
    held = decoder.buffers_for(real)
    capacities = [smallest, decoder.capacity_for(kind.longest_cache), largest]

    def ranged(tensor: Tensor, batch_axis: int, capacity_axis: int) -> Input:
        low, opt, high = (
            [{batch_axis: b, capacity_axis: c}.get(axis, n) for axis, n in enumerate(tensor.shape)]
            for b, c in zip(batches, capacities, strict=True)
        )
        names = {batch_axis: "batch", capacity_axis: "cache"}
        return Input(min=low, opt=opt, max=high, example=tensor, names=names)

    if (mask := others.pop(mask_name, None)) is not None:
        mask = example.kwargs[mask_name]
        mask = ranged(nn.functional.pad(mask, (0, held.capacity - mask.shape[1])), 0, 1)
    position = torch.tensor(min(held.length, smallest - 1), device=held.keys.device)
    buffers = [ranged(each, 1, 3) for each in (held.keys, held.values)]
    pairs = [(each.keys, each.values) for each in cross]
    arguments = inputs.args, list(others.items()), mask, *buffers, position, pairs
    return decoder, step, Call(arguments, {})


def _refuse_differences(decoder: Decoder, step: DecodingStep, example: Call, length: int) -> None:
    """Compares, in PyTorch, a step behind buffers with the model's own on a cache of this length.

    A model may take the buffers' capacity for its length, as GPT-Neo's local attention does, and
    that need not show in a short run.
    """
    theirs = example.copied()
    layers, _ = layers_of(theirs.kwargs[decoder.keyword]) or ([], [])
    for layer in layers:
        rows = torch.arange(length, device=layer.keys.device) % layer.keys.shape[2]
        # Values that drift make it matter which positions are attended to.
        drift = torch.linspace(2, -1, length).to(layer.values)[:, None]
        layer.keys, layer.values = layer.keys[:, :, rows], layer.values[:, :, rows] * drift
        if layer.is_sliding:
            layer.cumulative_length = length
    if (mask := theirs.kwargs.get(decoder.mask_name)) is not None:
        mask = theirs.kwargs[decoder.mask_name] = mask.new_ones(len(mask), length + 1)
        mask[0, : length // 8] = 0
    ours = theirs.copied()
    with CheckedIndices():  # type: ignore[no-untyped-call]
        expected = values_of(step.module.forward(*theirs.args, **theirs.kwargs))
        actual = values_of(decoder(step, *ours))
    coarsest = "tf32" if torch.is_autocast_enabled(layers[0].keys.device.type) else "fp32"
    tolerance = TOLERANCES[_PRECISIONS.get(layers[0].values.dtype, coarsest)]
    if found := differences(actual, expected, tolerance):
        raise PorosError(f"with a static cache, at {length} tokens, {summary(found)}")
