"""The grouped matmul of a mixture of experts: each run of rows has a matrix of its own."""

from typing import Any

import torch

from poros_py.converters.cumulative import running_sum
from poros_py.converters.matmul import matmul
from poros_py.network import Network, Size, Tensor, Unsupported, converter
from poros_py.network.registry import library_converter

aten = torch.ops.aten

MAX_DENSE_EXPERTS = 4
"""With this few, every expert takes every row, which costs less than copying their weights."""


@converter(aten._grouped_mm.default)
@library_converter("transformers.grouped_mm_fallback.default")
def grouped_mm(
    net: Network, x: Tensor, weights: Tensor, ends: Tensor | None, bias: None = None, *_: Any
) -> Tensor:
    """Rows past the last group, which PyTorch leaves unset, are 0."""
    if weights.ndim != 3 or bias is not None:
        raise Unsupported("an engine groups the rows of a matmul, not its columns or its sums")
    if ends is None:
        return matmul(net, x, weights)
    rows, experts = x.shape[0], int(weights.shape[0])
    ends, row = ends.to(torch.int32), net.arange(rows, torch.int32)
    group = _run_of(row, ends)
    if experts <= MAX_DENSE_EXPERTS:
        products, place = matmul(net, x, weights), group * rows + row
    else:
        products, place = _in_blocks(x, weights, ends, group)
    picked = net.gather(products.flatten(0, 1), 0, place)
    return net.where((row < ends[-1]).unsqueeze(1), picked, 0)


def _in_blocks(x: Tensor, weights: Tensor, ends: Tensor, group: Tensor) -> tuple[Tensor, Tensor]:
    """The products of equal blocks of rows that each have one expert, and each row's place there.

    A block is as long as the mean group. So however the rows are shared out, twice as many blocks
    as experts hold them, and the work is at most about twice the least.
    """
    net, rows, experts = x.net, x.shape[0], int(weights.shape[0])
    length: Size = (rows + experts - 1) // experts
    starts = net.pad(ends, [1], [-1], fill=0)
    blocks = (ends - starts + (length - 1)) // length
    block_ends = running_sum(blocks, 0)
    shifts = (block_ends - blocks) * length - starts  # From a row to its place in the blocks.

    block = net.arange(rows.at_most(2 * experts), torch.int32)
    expert = _run_of(block, block_ends)
    first = block * length - net.gather(shifts, 0, expert)
    taken = (first.unsqueeze(1) + net.arange(length, torch.int32)).clamp(0, rows - 1)
    products = matmul(net, net.gather(x, 0, taken), net.gather(weights, 0, expert))  # type: ignore[arg-type]
    place = net.arange(rows, torch.int32) + net.gather(shifts, 0, group)
    return products, place.clamp(0, Size.product(taken.shape) - 1)


def _run_of(positions: Tensor, ends: Tensor) -> Tensor:
    """The run that each position lies in, or the last run for one past them all."""
    passed = (positions.unsqueeze(1) >= ends).to(torch.int32).sum(1)
    return passed.minimum(ends.shape[0] - 1)
