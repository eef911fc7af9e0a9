"""Greedy suppression of overlapping boxes, a block of candidates at a time."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

Overlap = Callable[[Tensor, Tensor], Tensor]
"""From boxes `[..., n, 4]` and `[..., m, 4]` to a measure for each pair, `[..., n, m]`."""

MAX_PAIRS = 2**24
"""Compared at once, which bounds the memory."""
_BLOCK_LIMITS = (256, 2048)
_FIRST_ROUNDS = 4


def paired(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The boxes with their coordinates first, shaped to broadcast to `[4, ..., n, m]`."""
    return a.movedim(-1, 0).contiguous()[..., None], b.movedim(-1, 0).contiguous()[..., None, :]


def intersection(a: Tensor, b: Tensor) -> Tensor:
    """The width and height that `paired` boxes share, negative where they are apart."""
    return torch.minimum(a[2:], b[2:]).sub_(torch.maximum(a[:2], b[:2]))


def area(boxes: Tensor, normalized: bool) -> Tensor:
    """Unless `normalized`, both edges are pixels of the box. An inverted box has no area."""
    sides = boxes[..., 2:] - boxes[..., :2]
    return (sides if normalized else sides + 1).prod(-1).masked_fill((sides < 0).any(-1), 0)


def iou(a: Tensor, b: Tensor, normalized: bool) -> Tensor:
    """Paddle's `JaccardOverlap`. It is NaN for boxes that touch and have no area."""
    first, second = paired(a, b)
    sides = intersection(first, second)
    is_apart = ((second[:2] > first[2:]) | (second[2:] < first[:2])).any(0)
    if not normalized:
        sides += 1
    shared = sides[0] * sides[1]
    total = area(a, normalized)[..., None] + area(b, normalized)[..., None, :]
    return shared.div_(total.sub_(shared)).masked_fill_(is_apart, 0)


def ranked(scores: Tensor, limit: int = -1) -> tuple[Tensor, Tensor]:
    """The highest scores of each row and their positions. Equal ones keep their order."""
    values, order = scores.sort(dim=-1, descending=True, stable=True)
    return (values, order) if limit < 0 else (values[..., :limit], order[..., :limit])


def rows_of(boxes: Tensor, order: Tensor) -> Tensor:
    return boxes.gather(1, order[..., None].expand(-1, -1, boxes.shape[-1]))


def thresholds(first: float, eta: float, count: int) -> list[float]:
    """The overlap allowed once 0, 1, 2... boxes of a class are kept. The last one stays."""
    values = [np.float32(first)]
    while eta < 1 and values[-1] > 0.5 and len(values) <= count:
        values.append(values[-1] * np.float32(eta))
    return list(map(float, values))


def survivors(
    boxes: Tensor,
    labels: Tensor,
    is_valid: Tensor,
    overlap: Overlap,
    allowed: list[float],
    limit: int,
) -> Tensor:
    """Which boxes greedy NMS keeps, at most `limit` of each image unless that is negative.

    `boxes` is `[images, count, 4]`, best first, and only those of one label compete. A box's fate
    depends on better ones alone, so the work stops at the block in which every image is full.
    The host is asked a few times for each block, and never for a box or a class.
    """
    images, count = is_valid.shape
    size = int(np.clip(math.isqrt(MAX_PAIRS // max(images, 1)), *_BLOCK_LIMITS))
    keep, most = torch.zeros_like(is_valid), 0
    for start in range(0, count if images else 0, size):
        block = torch.arange(start, min(start + size, count), device=boxes.device)
        is_earlier_kept, earlier = ranked(keep[:, :start].to(torch.uint8), most)
        rivals = torch.cat([earlier, block.expand(images, -1)], 1)
        own = slice(start, start + size)
        competes = labels[:, own, None] == labels.gather(1, rivals)[:, None]
        competes &= rivals[:, None] < block[:, None]
        overlaps = overlap(boxes[:, own], rows_of(boxes, rivals))
        keep[:, own] = _settled(
            overlaps, competes, is_earlier_kept.bool(), is_valid[:, own], allowed
        )
        if start + size < count:
            kept = keep.sum(1)
            is_open = is_valid[:, start + size :].any(1) & ((kept < limit) | (limit < 0))
            most, any_open = torch.stack([kept.max(), is_open.sum()]).tolist()
            if not any_open:
                break
    return keep if limit < 0 else keep & (keep.cumsum(1) <= limit)


def _settled(
    overlaps: Tensor, competes: Tensor, earlier: Tensor, is_valid: Tensor, allowed: list[float]
) -> Tensor:
    """Repeats "keep what no kept box suppresses" until nothing changes.

    Round n is right for the first n boxes at least, so the only fixed point is the greedy result.
    It takes as many rounds as the longest chain of boxes that suppress one another.
    """
    is_fixed = len(allowed) == 1
    suppresses = competes & ~(overlaps <= allowed[0])
    table = None if is_fixed else overlaps.new_tensor(allowed)
    keep, rounds = is_valid, _FIRST_ROUNDS
    while True:
        for _ in range(rounds):
            before, kept = keep, torch.cat([earlier, keep], 1)[:, None]
            if table is not None:
                steps = (competes & kept).sum(2, keepdim=True).clamp(max=len(allowed) - 1)
                suppresses = competes & ~(overlaps <= table[steps])
            keep = is_valid & ~(suppresses & kept).any(2)
        if torch.equal(keep, before):
            return keep
        rounds *= 2
