"""A layered layout: data flows down, and an edge that skips a rank keeps a lane of its own."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

BOX_WIDTH, BOX_HEIGHT, RANK_HEIGHT, GAP, LANE_WIDTH = 168, 36, 58, 12, 2

Point = tuple[float, int]
"""The middle of a box or of a lane, and its rank."""


@dataclass(frozen=True)
class Layout:
    boxes: list[Point]
    edges: list[tuple[Point, Point, bool]]
    """Each piece joins one rank to the next, and says whether it ends at a box or goes on."""


def ranks_of(operands: Sequence[Iterable[int]]) -> list[int]:
    """Each node as far down as its operands, which come before it, push it."""
    ranks: list[int] = []
    users = defaultdict(list)
    for node, taken in enumerate(map(list, operands)):
        ranks.append(max((ranks[each] + 1 for each in taken), default=0))
        for each in taken:
            users[each].append(node)
    # A side branch with one user sinks to just above it, so that it needs no long lane.
    for node in reversed(range(len(ranks))):
        if len(users[node]) == 1 and not list(operands[node]):
            ranks[node] = ranks[users[node][0]] - 1
    return ranks


def lay_out(operands: Sequence[Sequence[int]], ranks: Sequence[int]) -> Layout:
    members, last_use = defaultdict(list), dict(enumerate(ranks))
    for node, rank in enumerate(ranks):
        members[rank].append(node)
        for each in operands[node]:
            last_use[each] = max(last_use[each], rank)
    boxes: list[Point] = [(0.0, 0)] * len(ranks)
    edges = []
    above: dict[int, float] = {}  # Where each value that is still needed leaves the rank above.
    for rank in range(max(ranks, default=-1) + 1):
        lanes = {node: x for node, x in above.items() if last_use[node] > rank}
        wishes = {n: fmean([above[each] for each in operands[n]] or [0]) for n in members[rank]}
        placed = _place(wishes, lanes)
        for node in members[rank]:
            boxes[node] = placed[node], rank
            edges += [((above[each], rank - 1), boxes[node], True) for each in operands[node]]
        edges += [((x, rank - 1), (placed[node], rank), False) for node, x in lanes.items()]
        above = {node: x for node, x in placed.items() if last_use[node] > rank}
    return Layout(boxes, edges)


def _place(wishes: dict[int, float], lanes: dict[int, float]) -> dict[int, float]:
    """Packs one rank in the order of where each item comes from, with the boxes centred on 0."""
    wanted = wishes | lanes
    placed, edge = {}, 0.0
    for node in sorted(wanted, key=wanted.__getitem__):
        width = (LANE_WIDTH if node in lanes else BOX_WIDTH) + GAP
        placed[node], edge = edge + width / 2, edge + width
    if not wishes:
        return lanes  # The other model has a box on this rank, and this one has none.
    middle = fmean(placed[node] for node in wishes)
    return {node: x - middle for node, x in placed.items()}
