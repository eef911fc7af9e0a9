"""Finds a size that a trace took as a plain number, where it has too many values for that."""

import math
from collections.abc import Sequence

from poros_py.graph.guards import Guard, all_hold, probe_points
from poros_py.graph.symbols import Ranges, Sizes, evaluate

MAX_VARIANTS = 8


class FixedSize(Exception):
    """Each value of the sizes fixed so far takes a trace. `points` has the least sizes for each."""

    def __init__(self, guard: Guard, points: Sequence[Sizes]) -> None:
        self.guard, self.points = guard, points


def fixed_size(guards: Sequence[Guard], ranges: Ranges) -> FixedSize | None:
    """The first guard at which the fixed sizes have more values than there may be variants."""
    fixed = []
    for position, guard in enumerate(guards):
        if guard.fixes and guard.condition.free_symbols <= ranges.keys():
            fixed.append(guard.condition.lhs)
            branches = [each for each in guards[:position] if not each.fixes]
            reached = (each for each in probe_points(ranges) if all_hold(branches, each))
            # A trace at a size of 0 or 1 says little about the others.
            ordered = sorted(reached, key=lambda x: (min(x.values()) < 2, math.prod(x.values())))
            points: dict[tuple[int, ...], Sizes] = {}
            for sizes in ordered:
                points.setdefault(tuple(evaluate(each, sizes) for each in fixed), sizes)
            if len(points) > MAX_VARIANTS:
                return FixedSize(guard, list(points.values()))
    return None
